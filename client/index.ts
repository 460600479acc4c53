export type { Device, HistoryEntry, Host, Token } from "../schemas/entities/fleet.ts";
export type { PowerCommand, PowerState } from "../schemas/entities/power.ts";
export type { Profile } from "../schemas/entities/profile.ts";
export type {
  Attempt,
  FailureCause,
  InputFile,
  OutputFile,
  Task,
  TaskState,
  Waiting,
} from "../schemas/entities/task.ts";
export { ConnectionRefused, type ErrorCode, MusterError } from "../schemas/errors.ts";
export type { LineStep, PortStatus, SerialSettings } from "../schemas/protocol/stream.ts";
export { BREAK_PULSE, ESP32_BOOTLOADER, RESET_PULSE } from "../schemas/protocol/stream-constants.ts";
export type { ForwardOptions, LocalPort, ServeOptions } from "./console/local-port.ts";
export type { ConsoleOptions, Notice, SerialConsole } from "./console/serial-console.ts";
export { type Controller, connect } from "./controller.ts";
export type { FileOptions } from "./files/task-files.ts";
export type { LogOptions, Output } from "./tasks/logs.ts";
export type { Reservation, ReservationInfo, ReservationTerms, ReserveOptions } from "./tasks/reservation.ts";
export type { Job, RunOptions } from "./tasks/run.ts";
export type { FleetEvent, WatchOptions } from "./tasks/watch.ts";
export type { ControllerOperation, Request, Result } from "./transport/controller-api.ts";
export { WrongServer } from "./transport/pinning.ts";
export type { RetryOptions } from "./transport/retry.ts";
