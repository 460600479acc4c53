import { type Db, MongoServerError } from "mongodb";
import { DocumentSequence } from "mongodb/lib/cmap/commands.js";

/**
 * `insertMany` for documents that are BSON already. The driver's public methods take only objects, and decoding and
 * encoding them would be most of a restore's time. One call is one command, so at most 100,000 documents and 48 MB.
 */
export async function insertEncoded(db: Db, collection: string, encoded: Uint8Array[]): Promise<void> {
  const documents = new DocumentSequence("documents");
  for (const bson of encoded) documents.push({}, bson);
  // A bare command gets no write concern from its client, and reports a refusal as a success.
  const writeConcern = { w: db.writeConcern?.w, j: db.writeConcern?.journal };
  const { n, writeErrors, writeConcernError } = await db.command({ insert: collection, documents, writeConcern });
  const refusal = writeErrors?.[0] ?? writeConcernError;
  if (refusal) throw new MongoServerError(refusal);
  if (n !== encoded.length) throw new Error(`MongoDB stored ${n} of ${encoded.length} documents in ${collection}.`);
}
