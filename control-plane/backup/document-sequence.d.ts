declare module "mongodb/lib/cmap/commands.js" {
  /** As a field of a command, documents that the driver sends as they are. */
  export class DocumentSequence {
    constructor(field: string);
    push(document: object, bson: Uint8Array): number;
  }
}
