import type { Terminal } from "@xterm/xterm";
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

export interface TerminalProps {
  taskId: string;
  /** False once the reservation has ended. The screen stays, to be read and copied. */
  held: boolean;
  /** Whether to take the keyboard on opening. */
  focus: boolean;
}

/** The console of a reservation that this session's key holds. */
export function ConsoleTerminal({ taskId, held, focus }: TerminalProps): VNode {
  const hint = useRef<HTMLParagraphElement>(null);
  const xterm = useRef<Terminal | undefined>(undefined);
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
    xterm.current = terminal;
    setStatus(undefined);
    // Tab and Escape belong to the board, so the ways out are Shift+Tab, and Ctrl+] as in `muster console`.
    terminal.attachCustomKeyEventHandler((event) => {
      const leaving = event.ctrlKey && event.key === "]";
      if (leaving) hint.current?.focus();
      return !(leaving || terminal.options.disableStdin || (event.shiftKey && event.key === "Tab"));
    });
    const busyElsewhere = document.activeElement?.closest("input, select, dialog");
    if (focus && !busyElsewhere) terminal.focus();
    terminal.onData((keys) => opened.send(new TextEncoder().encode(keys)));
    return () => {
      opened.close();
      close();
    };
  }, [taskId, port]);
  useEffect(() => {
    if (xterm.current) xterm.current.options.disableStdin = !held;
  }, [held, port]);

  const drive = (...steps: LineStep[]): void => connection.current?.send({ type: "lines", steps });
  const baud = status?.settings.baud;
  return (
    <>
      <div class="console-bar">
        <fieldset disabled={!held || !status}>
          <select
            aria-label="Baud rate"
            value={baud ?? ""}
            onChange={({ currentTarget }) => {
              connection.current?.send({ type: "configure", settings: { baud: Number(currentTarget.value) } });
              // The menu shows only what the host has confirmed.
              currentTarget.value = `${baud}`;
            }}
          >
            {baud === undefined && <option value="">Baud rate</option>}
            {[...new Set([...BAUD_RATES, baud ?? []].flat())]
              .sort((one, other) => one - other)
              .map((rate) => (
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
        </fieldset>
        <input
          disabled={!held}
          aria-label="Port"
          placeholder="Port: default"
          onChange={({ currentTarget }) => setPort(currentTarget.value.trim())}
        />
        <span role="status">{held && escapeControls(state)}</span>
      </div>
      <div class="console-screen">
        <div ref={screen} />
      </div>
      <p ref={hint} class="console-hint" tabIndex={-1}>
        {held ? "Keys go to the board. Shift+Tab or Ctrl+] leaves the terminal." : "The console has ended."}
      </p>
    </>
  );
}
