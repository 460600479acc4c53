import type { OutputFile, UploadProgress } from "../../schemas/task.ts";
import type { Change } from "../storage/entity.ts";
import { fromNow } from "./changes.ts";
import { type AttemptRecord, type TaskRecord, uploadInProgress } from "./record.ts";

const HOST_SILENT = "The host went silent before it had sent all of the log and files. They follow if it returns.";

/** What a `result` says about the log and files, which may follow the verdict. */
export interface UploadReport {
  uploading?: UploadProgress | undefined;
  upload_error?: string | undefined;
  files?: OutputFile[] | undefined;
}

function withFiles(attempt: AttemptRecord, files: OutputFile[] | undefined): AttemptRecord {
  return attempt.late ? { ...attempt, late: { ...attempt.late, files } } : { ...attempt, files };
}

/** Records how far an attempt's host has got. Each report with `uploading` renews the time that it has. */
export function reportUpload(task: TaskRecord, index: number, report: UploadReport): Change<TaskRecord> {
  const { uploading, upload_error, files } = report;
  const attempt = task.attempts[index] as AttemptRecord;
  const listed = uploading && !files ? attempt : withFiles(attempt, files);
  const attempts = task.attempts.with(index, { ...listed, uploading, upload_error });
  if (uploading) return { attempts, upload_expires_at: fromNow(task.lease_ms) };
  return attempts.some(uploadInProgress) ? { attempts } : { attempts, upload_expires_at: undefined };
}

/** Lets those who wait for a silent host's uploads go. */
export function abandonUploads(task: TaskRecord): Change<TaskRecord> | undefined {
  const abandon = (attempt: AttemptRecord): AttemptRecord =>
    uploadInProgress(attempt) ? { ...withFiles(attempt, undefined), upload_error: HOST_SILENT } : attempt;
  return task.upload_expires_at && { attempts: task.attempts.map(abandon), upload_expires_at: undefined };
}

export function cancelUploads(task: TaskRecord): Change<TaskRecord> | undefined {
  return task.upload_expires_at && !task.uploads_cancelled ? { uploads_cancelled: true } : undefined;
}
