import type { SerialSettings } from "../../schemas/protocol/stream.ts";

/** What holds where the config says nothing. */
export const DEFAULT_UART: SerialSettings = {
  baud: 115_200,
  data_bits: 8,
  parity: "none",
  stop_bits: 1,
  flow_control: "none",
};
