import { options, render } from "preact";
import { inertLines } from "../schemas/text.ts";
import { App } from "./app.tsx";
import { startSession } from "./data/session.ts";

// Every piece of text passes through here on its way to the page, so no component can forget to make it inert.
const next = options.vnode;
options.vnode = (vnode) => {
  const node = vnode as { props: string | { title?: unknown } };
  if (typeof node.props === "string") node.props = inertLines(node.props);
  else if (typeof node.props?.title === "string") node.props.title = inertLines(node.props.title);
  next?.(vnode);
};

startSession();
render(<App />, document.getElementById("app") as HTMLElement);
