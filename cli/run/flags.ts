import type { Labels } from "../../schemas/fields.ts";
import type { RemoteFlags } from "../remote/flags.ts";

export interface RunFlags extends RemoteFlags {
  on?: string;
  device?: string;
  reservation?: string;
  as?: string;
  param?: Labels;
  file?: Labels;
  label?: Labels;
  out?: string;
  priority?: number;
  attempts?: number;
  timeout?: number;
  startWithin?: number;
  lease?: number;
  key?: string;
  wait?: boolean;
  detach?: boolean;
  all?: boolean;
  parallel?: number;
  maxFailures?: number;
}
