import {
  MongoBatchReExecutionError,
  MongoClientBulkWriteError,
  MongoCursorInUseError,
  MongoError,
  MongoInvalidArgumentError,
  MongoServerError,
} from "mongodb";
import { isAbort, reportBug } from "../../system/bugs.ts";

/** MongoDB's codes for a command that is wrong in itself, so that repeating it cannot help. */
const FAULTY_COMMAND = new Set<unknown>([
  2, // BadValue
  9, // FailedToParse
  14, // TypeMismatch
  28, // PathNotViable
  40, // ConflictingUpdateOperators
  52, // DollarPrefixedFieldName
  66, // ImmutableField
  72, // InvalidOptions
  121, // DocumentValidationFailure
  168, // InvalidPipelineOperator
  241, // ConversionFailure
  10334, // BSONObjectTooLarge
  11000, // DuplicateKey
  28664, // $concatArrays was given something else
  40324, // An unknown stage
]);
const DRIVER_MISUSE = [MongoInvalidArgumentError, MongoCursorInUseError, MongoBatchReExecutionError];
const NETWORK_CALL = /^(connect|read|write|getaddrinfo|query[A-Z]\w+)$/;

/** The driver wraps the failure of a whole bulk write. */
function unwrapped(error: unknown): unknown {
  return (error instanceof MongoClientBulkWriteError && error.cause) || error;
}

/** Whether the database failed, as opposed to this code. A driver's error of an unknown kind counts as an outage. */
export function isOutage(failure: unknown): boolean {
  const error = unwrapped(failure);
  if (error instanceof MongoServerError) return !FAULTY_COMMAND.has(error.code);
  if (error instanceof MongoError) return !DRIVER_MISUSE.some((kind) => error instanceof kind);
  return isAbort(error) || NETWORK_CALL.test(`${(error as NodeJS.ErrnoException | undefined)?.syscall}`);
}

/** Reports any other error as a bug, without MongoDB's own message, which can quote stored values. */
export function reportUnlessOutage(failure: unknown): undefined {
  if (isOutage(failure)) return;
  const error = unwrapped(failure);
  if (error instanceof MongoServerError) {
    const frames = error.stack?.match(/^\s+at .*/gm) ?? [];
    const name = `MongoServerError ${error.code}`;
    const stack = [`${name}: MongoDB refused a command`, ...frames].join("\n");
    reportBug(Object.assign(new Error(), { name, stack }));
  } else reportBug(error);
}
