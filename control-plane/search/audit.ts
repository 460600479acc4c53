import type { AuditConditions } from "../access/audit.ts";
import type { Names } from "./names.ts";
import { inSubmission } from "./tasks.ts";
import { inFields, inIds, withIds, wordsOf } from "./words.ts";

/** What every submission's entry says, though no field of its task does. */
const SAID_OF_SUBMISSIONS = "tasks/submit ok";

export async function auditConditions(search: string | undefined, names: Names): Promise<AuditConditions> {
  const conditions: AuditConditions = { actions: [], submissions: [] };
  for (const word of wordsOf(search)) {
    const { hosts, devices, keys } = await names.findAll(word);
    const tokens = await names.tokensOf(word, hosts);
    conditions.actions.push({
      $or: [
        ...inFields(word, "operation", "details", "outcome", "address"),
        ...inIds(word, "target", "by"),
        ...withIds([...hosts, ...devices, ...keys, ...tokens], "target"),
        ...withIds(keys, "by"),
      ],
    });
    if (!SAID_OF_SUBMISSIONS.includes(word.toLowerCase())) {
      conditions.submissions.push({ $or: inSubmission(word, devices, keys) });
    }
  }
  return conditions;
}
