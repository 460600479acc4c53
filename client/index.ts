export type { Device, HistoryEntry, Host, Token } from "../schemas/entities.ts";
export { ConnectionRefused, type ErrorCode, MusterError } from "../schemas/errors.ts";
export type { Profile } from "../schemas/profile.ts";
export {
  type Controller,
  type ControllerOperation,
  connect,
  type Request,
  type RequestOptions,
  type Result,
} from "./controller.ts";
export { WrongServer } from "./pinning.ts";
export type { FleetEvent, WatchOptions } from "./watch.ts";
