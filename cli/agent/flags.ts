import type { Labels } from "../../schemas/fields.ts";

export interface AgentFlags {
  stateDir: string;
  join?: string;
  config?: string;
  name?: string;
  label?: Labels;
  simulated?: boolean;
  sameHost?: boolean;
}

export type DoctorFlags = Pick<AgentFlags, "stateDir" | "join" | "config"> & { json?: boolean };

export type InstallFlags = Pick<AgentFlags, "join" | "name" | "label" | "simulated"> & {
  joinFile?: string;
  root?: string;
  print?: boolean;
};

export interface UpgradeFlags {
  stateDir?: string;
  config?: string;
  trialTime: number;
  requested?: boolean;
}
