import type { OutputFile } from "../../schemas/entities/task.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { Change } from "../storage/entity.ts";
import { type AttemptRecord, uploadInProgress, type WorkRecord } from "./work.ts";
import { fromNow } from "./work-changes.ts";

const HOST_SILENT = "The host went silent before it had sent all of the log and files. They follow if it returns.";

/** What a `result` says about the log and files, which may arrive after the outcome. */
type UploadReport = Pick<ValidRequest<"host", "result">, "uploading" | "upload_error" | "files">;

function withFiles(attempt: AttemptRecord, files: OutputFile[] | undefined): AttemptRecord {
  return attempt.late ? { ...attempt, late: { ...attempt.late, files } } : { ...attempt, files };
}

/** Records an attempt's upload progress. Each report with `uploading` extends the upload deadline. */
export function reportUpload(task: WorkRecord, index: number, report: UploadReport): Change<WorkRecord> {
  const { uploading, upload_error, files } = report;
  const attempt = task.attempts[index] as AttemptRecord;
  const listed = uploading && !files ? attempt : withFiles(attempt, files);
  const attempts = task.attempts.with(index, { ...listed, uploading, upload_error });
  if (uploading) return { attempts, upload_expires_at: fromNow(task.lease_ms) };
  return attempts.some(uploadInProgress) ? { attempts } : { attempts, upload_expires_at: undefined };
}

/** Gives up on the uploads of a host that has gone silent, so that clients stop waiting for them. */
export function abandonUploads(task: WorkRecord): Change<WorkRecord> | undefined {
  const abandon = (attempt: AttemptRecord): AttemptRecord =>
    uploadInProgress(attempt) ? { ...withFiles(attempt, undefined), upload_error: HOST_SILENT } : attempt;
  return task.upload_expires_at && { attempts: task.attempts.map(abandon), upload_expires_at: undefined };
}

export function cancelUploads(task: WorkRecord): Change<WorkRecord> | undefined {
  return task.upload_expires_at && !task.uploads_cancelled ? { uploads_cancelled: true } : undefined;
}
