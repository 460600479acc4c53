import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { withoutStaleQueries } from "../../schemas/protocol/replayed-terminal-queries.ts";
import type { LineStep, PortStatus } from "../../schemas/protocol/stream.ts";
import { BREAK_PULSE, ESP32_BOOTLOADER, RESET_PULSE } from "../../schemas/protocol/stream-constants.ts";
import { escapeControls } from "../../schemas/text.ts";
import { notify } from "../data/toasts.ts";
import { ConsoleConnection } from "./connection.ts";
import { openScreen } from "./screen.ts";

const BAUD_RATES = [9600, 19_200, 38_400, 57_600, 74_880, 115_200, 230_400, 460_800, 921_600, 1_500_000];
const PULSES = { Break: BREAK_PULSE, Reset: RESET_PULSE, "ESP32 bootloader": ESP32_BOOTLOADER };

/** The console of a reservation that this session's key holds. */
export function ConsoleTerminal({ taskId }: { taskId: string }): VNode {
  const screen = useRef<HTMLDivElement>(null);
  const connection = useRef<ConsoleConnection | undefined>(undefined);
  const [port, setPort] = useState("");
  const [state, setState] = useState("Connecting.");
  const [status, setStatus] = useState<PortStatus | undefined>(undefined);

  useEffect(() => {
    const { terminal, close } = openScreen(screen.current as HTMLElement);
    const filter = withoutStaleQueries();
    const opened = new ConsoleConnection(taskId, port || undefined, {
      output: (data, replayed) => terminal.write(filter(data, replayed)),
      loss: (text) => terminal.write(`\r\n\x1b[7m ${escapeControls(text)} \x1b[27m\r\n`),
      failure: (text) => notify(text, "bad"),
      state: setState,
      status: setStatus,
    });
    connection.current = opened;
    terminal.onData((keys) => opened.send(new TextEncoder().encode(keys)));
    return () => {
      opened.close();
      close();
    };
  }, [taskId, port]);

  const drive = (...steps: LineStep[]): void => connection.current?.send({ type: "lines", steps });
  const baud = status?.settings.baud;
  return (
    <>
      <div class="console-bar">
        <select
          aria-label="Baud rate"
          value={baud}
          onChange={({ currentTarget }) =>
            connection.current?.send({ type: "configure", settings: { baud: Number(currentTarget.value) } })
          }
        >
          {[...new Set([...BAUD_RATES, baud ?? []].flat())].map((rate) => (
            <option key={rate} value={rate}>
              {rate} baud
            </option>
          ))}
        </select>
        {(["dtr", "rts"] as const).map((line) => (
          <button
            key={line}
            type="button"
            aria-pressed={status?.lines[line]}
            onClick={() => drive({ [line]: !status?.lines[line] })}
          >
            {line.toUpperCase()}
          </button>
        ))}
        {Object.entries(PULSES).map(([name, steps]) => (
          <button key={name} type="button" onClick={() => drive(...steps)}>
            {name}
          </button>
        ))}
        <input
          aria-label="Port"
          placeholder="Port: default"
          onChange={({ currentTarget }) => setPort(currentTarget.value.trim())}
        />
        <span role="status">{escapeControls(state)}</span>
      </div>
      <div class="console-screen">
        <div ref={screen} />
      </div>
    </>
  );
}
