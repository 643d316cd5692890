// Starts the console.

import { options, render } from "preact";
import { App } from "./app";
import { printable } from "./text";
import "@xterm/xterm/css/xterm.css";
import "./style/base.css";
import "./style/frame.css";
import "./style/parts.css";
import "./style/sandbox.css";

const spelt = (child: unknown): unknown =>
  typeof child === "string" ? printable(child) : Array.isArray(child) ? child.map(spelt) : child;

// All text passes here, so no page can forget that a character may reorder what stands around it.
options.vnode = (vnode) => {
  const props: { children?: unknown } = vnode.props;
  if (typeof vnode.type === "string" && props.children) props.children = spelt(props.children);
};

render(<App />, document.body);
