// The scripts in this folder are joined, in the order that render.py lists them, into one module.

const byId = (id) => document.getElementById(id);
const number = new Intl.NumberFormat("en-US").format;
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// The only way that results reach the page: strings become text nodes, and falsy children are dropped.
function el(tag, attributes = {}, ...children) {
  const svg = tag === "svg" || tag === "path";
  const node = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

// A case id, which wraps between its fields and not within a word.
const caseId = (id) =>
  el(
    "code",
    {},
    id.split(/(?<=[,+])/).map((part) => [part, el("wbr")]),
  );
const listed = (nodes, separator = ", ") => nodes.map((node, i) => [i > 0 && separator, node]);

// Copies the text of `source`. Where the clipboard is closed to pages, selects it instead.
function copyButton(label, source) {
  const button = el("button", { type: "button", class: "copy", "aria-live": "polite", click: copy }, label);
  async function copy() {
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
    } catch {
      source.closest("details")?.setAttribute("open", "");
      getSelection().selectAllChildren(source);
      button.textContent = "Selected: now copy";
    }
    setTimeout(() => (button.textContent = label), 2000);
  }
  return button;
}

function linkButton() {
  const button = el("button", { type: "button", "aria-live": "polite", click: copy }, "Copy link");
  async function copy() {
    try {
      await navigator.clipboard.writeText(location.href);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Copy it from the address bar";
    }
    setTimeout(() => (button.textContent = "Copy link"), 2000);
  }
  return button;
}
