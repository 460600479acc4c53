import { statecharts } from "../../control-plane/monitoring/statecharts.ts";
import { mermaidOf } from "../../schemas/api-docs/diagram.ts";

/** A page with the diagram under each of the headings Host, Device, Task and Reservation drawn afresh from its machine. */
export function withCurrentDiagrams(page) {
  return statecharts.reduce((text, chart) => {
    const block = new RegExp(`(^## ${chart.kind}\\n\\n\`\`\`mermaid\\n)[^\`]*`, "im");
    if (!block.test(text)) throw new Error(`There is no diagram of a ${chart.kind}.`);
    return text.replace(block, (_, opening) => `${opening}${mermaidOf(chart)}\n`);
  }, page);
}
