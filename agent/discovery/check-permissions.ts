import { scanOnce } from "./scan-once.ts";

/** Whether this user may use each attached device. An unplugged one is no failure. Rejects if the config is bad. */
export async function checkPorts(configFile?: string): Promise<{ ok: boolean; message: string }[]> {
  const resolvedDevices = [...(await scanOnce(configFile)).resolvedDevices.values()];
  if (resolvedDevices.length === 0) return [{ ok: true, message: "No device is attached or configured." }];
  return resolvedDevices.map(({ spec: { name }, parts, present, fault }) => {
    if (fault) return { ok: false, message: `${name}: ${fault}` };
    if (!present) return { ok: true, message: `${name} is not attached, so its ports were not checked.` };
    if (parts.some(({ ports }) => ports.some(({ url }) => url)))
      return { ok: true, message: `${name} is on a terminal server, which was not contacted.` };
    const paths = parts.flatMap(({ ports }) => ports.flatMap(({ path }) => path ?? []));
    return { ok: true, message: `${name} is usable${paths.length > 0 ? ` at ${paths.join(", ")}` : ""}.` };
  });
}
