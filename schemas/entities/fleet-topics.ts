import type { Device, Host } from "./fleet.ts";
import type { Task } from "./task.ts";

/** What each fleet topic carries. */
export interface FleetEntities {
  hosts: Host;
  devices: Device;
  tasks: Task;
}
