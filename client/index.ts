export type { Device, HistoryEntry, Host, Token } from "../schemas/entities.ts";
export { ConnectionRefused, type ErrorCode, MusterError } from "../schemas/errors.ts";
export type { Profile } from "../schemas/profile.ts";
export type { LineStep, PortStatus, SerialSettings } from "../schemas/stream.ts";
export { BREAK_PULSE, ESP32_BOOTLOADER, RESET_PULSE } from "../schemas/stream-constants.ts";
export type { Attempt, FailureCause, InputFile, OutputFile, Task, TaskState, Waiting } from "../schemas/task.ts";
export type { ConsoleOptions, Notice, SerialConsole } from "./console.ts";
export {
  type Controller,
  type ControllerOperation,
  connect,
  type Request,
  type Result,
} from "./controller.ts";
export type { ForwardOptions, LocalPort, ServeOptions } from "./local-port.ts";
export type { LogOptions, Output } from "./logs.ts";
export { WrongServer } from "./pinning.ts";
export type { Reservation, ReservationInfo, ReservationTerms, ReserveOptions } from "./reservation.ts";
export type { RetryOptions } from "./retry.ts";
export type { Job, RunOptions } from "./run.ts";
export type { FileOptions } from "./task-files.ts";
export type { FleetEvent, WatchOptions } from "./watch.ts";
