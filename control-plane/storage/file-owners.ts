// An input's owner is its key. An output's is the task's key and the host together, so that neither can learn of or
// alter what the other has from elsewhere. Outputs from format 1 belong to the host alone.

export function outputOwner(keyId: string, hostId: string): string {
  return `${keyId}+${hostId}`;
}

/** Whose share the owner's files count against. */
export function payerOf(owner: string): string {
  return owner.split("+")[0] as string;
}

/** The owner, and for outputs also the name that format 1 stored them under. */
export function namesOf(owner: string): string[] {
  return [owner, ...owner.split("+").slice(1)];
}
