// What the checker reads: the clients' history, the actions' action logs, and the database.
import { readActionLogs } from "./actions.ts";

export const granted = (history, ...operations) =>
  history.filter(({ op, code }) => code === "ok" && operations.includes(op));
export const byId = (records) => new Map(records.map((record) => [record._id, record]));

/** The database is read last, so it has whatever a client had been told. */
export async function evidenceOf({ db, folder }, history) {
  const [seenSoFar, actionLogs] = [[...history], readActionLogs(folder)];
  const [hosts, devices, tasks] = await Promise.all(
    ["hosts", "devices", "tasks"].map((name) => db.collection(name).find().toArray()),
  );
  return { history: seenSoFar, actionLogs, stored: { hosts, devices, tasks } };
}
