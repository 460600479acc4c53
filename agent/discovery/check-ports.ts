import { Problem } from "../../schemas/errors.ts";
import { scanOnce } from "./scan-once.ts";

/** Whether the config reads, and this user may use each attached device. An unplugged device is no failure. */
export async function checkPorts(configFile?: string): Promise<{ ok: boolean; message: string }[]> {
  try {
    const resolvedDevices = [...(await scanOnce(configFile)).resolvedDevices.values()];
    if (resolvedDevices.length === 0) return [{ ok: true, message: "No device is attached or configured." }];
    return resolvedDevices.map(({ spec: { name }, parts, present, fault }) => {
      if (fault) return { ok: false, message: `${name}: ${fault}` };
      if (!present) return { ok: true, message: `${name} is not attached, so its ports were not checked.` };
      const paths = parts.flatMap(({ ports }) => ports.flatMap(({ path }) => path ?? []));
      return { ok: true, message: `${name} is usable${paths.length > 0 ? ` at ${paths.join(", ")}` : ""}.` };
    });
  } catch (error) {
    if (error instanceof Problem) return [{ ok: false, message: error.message }];
    throw error;
  }
}
