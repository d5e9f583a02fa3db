// Shows a reply's text. Only markdown-it's output is ever parsed as HTML, and it escapes any HTML in the text.

import markdownit from "./vendor/markdown-it.js";

const hues = new Map(Object.entries({ model: 140, suffix: 210, recycle: 35 }));
const MORE_HUES = [300, 0, 180, 90];

const markdown = markdownit({ html: false, breaks: true }).disable("image");
// The page's policy allows no inline styles, which is how a table's columns are aligned.
markdown.renderer.rules.th_open = () => "<th>";
markdown.renderer.rules.td_open = () => "<td>";

// Models write 2*3*4 and __init__ far more often as they stand than for emphasis.
markdown.inline.ruler.before("emphasis", "literal", (state, isSilent) => {
  const literal = /(?<=\d)\*+(?=\d)|(?<!\w)__[a-z][a-z\d_]*__(?!\w)/y;
  literal.lastIndex = state.pos;
  const [text] = literal.exec(state.src) ?? [];
  if (!text || state.pos + text.length > state.posMax) return false;
  if (!isSilent) state.pending += text;
  state.pos += text.length;
  return true;
});

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function guess(text, source) {
  if (!hues.has(source)) hues.set(source, MORE_HUES[hues.size % MORE_HUES.length]);
  const span = element("span", "guess", text);
  span.style.setProperty("--hue", hues.get(source));
  span.title = `Guessed by ${source}`;
  return span;
}

// A run is a text, and the drafter that guessed it or null.
export const textOf = (runs) => runs.map(([text]) => text).join("");

export function showPlain(target, runs) {
  showBlocks(target, runs.map(([text, source]) => (source ? guess(text, source) : element("span", "", text))));
}

export function showMarkdown(target, runs) {
  const template = element("template");
  template.innerHTML = markdown.render(textOf(runs));
  colour(template.content, runs);
  for (const link of template.content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of template.content.querySelectorAll("pre")) {
    const frame = element("div", "code");
    code.replaceWith(frame);
    frame.append(element("button", "copy", "Copy"), code);
  }
  showBlocks(target, [...template.content.children]);
}

// Finds each line of the rendered text in the reply, to learn who guessed its characters.
function colour(root, runs) {
  const whole = textOf(runs);
  const sources = runs.flatMap(([text, source]) => Array(text.length).fill(source));
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) if (walker.currentNode.data.trim()) nodes.push(walker.currentNode);
  let from = 0;
  for (const node of nodes) {
    const parts = [];
    for (const line of node.data.split(/(\n)/)) {
      const at = line.trim() ? whole.indexOf(line, from) : -1;
      if (at < 0) {
        parts.push(line); // a line end, or text with an escape
        continue;
      }
      from = at + line.length;
      for (let start = at, end = at; start < from; start = end) {
        while (end < from && sources[end] === sources[start]) end++;
        parts.push(sources[start] ? guess(whole.slice(start, end), sources[start]) : whole.slice(start, end));
      }
    }
    node.replaceWith(...parts);
  }
}

// Changes only what differs, so that a selection, the focus and a scrolled block survive while the reply grows.
function showBlocks(target, blocks) {
  blocks.forEach((block, at) => {
    const old = target.childNodes[at];
    if (!old) target.append(block);
    else if (old.isEqualNode(block) || old.className === "copy") return;
    else if (!old.cloneNode().isEqualNode(block.cloneNode()) && !(old.data && block.data)) old.replaceWith(block);
    else if (old.data === undefined) showBlocks(old, [...block.childNodes]);
    else if (block.data.startsWith(old.data)) old.appendData(block.data.slice(old.length));
    else old.data = block.data;
  });
  while (target.childNodes.length > blocks.length) target.lastChild.remove();
}

// The clipboard is open only to secure pages. Elsewhere what is `shown` is selected, for the user to copy.
export async function copy(button, text, shown) {
  button.dataset.label ??= button.textContent;
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(shown);
    button.textContent = "Selected. Copy it with your keyboard";
  }
  setTimeout(() => (button.textContent = button.dataset.label), 3000);
}
