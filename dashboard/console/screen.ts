import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";

// xterm.js writes style attributes and style elements, which the page's policy forbids. Here the same is done through
// the CSS object model, so the policy needs no exception.
HTMLSpanElement.prototype.setAttribute = function setAttribute(name, value): void {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
};

/** Runs the work, and returns the sheets that stand in for the style elements which it made. */
function withAdoptedSheets(work: () => void): CSSStyleSheet[] {
  const sheets: CSSStyleSheet[] = [];
  const createElement = document.createElement.bind(document);
  document.createElement = (tag: string): HTMLElement => {
    if (tag !== "style") return createElement(tag);
    const sheet = new CSSStyleSheet();
    sheets.push(sheet);
    document.adoptedStyleSheets.push(sheet);
    return Object.defineProperty(createElement("template"), "textContent", { set: (css) => sheet.replaceSync(css) });
  };
  try {
    work();
    return sheets;
  } finally {
    Reflect.deleteProperty(document, "createElement");
  }
}

/** A terminal that fills an element until it is closed. */
export function openScreen(parent: HTMLElement): { terminal: Terminal; close(): void } {
  const { fontFamily, color } = getComputedStyle(parent);
  const terminal = new Terminal({
    fontFamily,
    fontSize: 13,
    scrollback: 10_000,
    theme: { foreground: color, background: "#17181c" },
    // Links in a board's output are untrusted, so they do nothing.
    linkHandler: { activate() {} },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  const sheets = withAdoptedSheets(() => terminal.open(parent));
  fit.fit();
  const resizing = new ResizeObserver(() => fit.fit());
  resizing.observe(parent);
  return {
    terminal,
    close() {
      resizing.disconnect();
      terminal.dispose();
      document.adoptedStyleSheets = document.adoptedStyleSheets.filter((sheet) => !sheets.includes(sheet));
    },
  };
}
