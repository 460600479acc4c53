import { options, render } from "preact";
import { escapeControlsInLines } from "../schemas/text.ts";
import { App } from "./app.tsx";
import { startSession } from "./data/session.ts";
import { ignoreRepeatedPresses } from "./ui/repeated-presses.ts";

// Every piece of text passes through here on its way to the page, so no component can forget to escape it.
const next = options.vnode;
options.vnode = (vnode) => {
  const node = vnode as { props: string | { title?: unknown } };
  if (typeof node.props === "string") node.props = escapeControlsInLines(node.props);
  else if (typeof node.props?.title === "string") node.props.title = escapeControlsInLines(node.props.title);
  next?.(vnode);
};

ignoreRepeatedPresses();
startSession();
render(<App />, document.getElementById("app") as HTMLElement);
