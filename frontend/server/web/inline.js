// The Markdown within a paragraph: code, emphasis and links. HTML and images stay as they were
// written, since an image's address could carry the conversation to whoever chose it.

import { element } from "./dom.js";

const MAX_OPEN_MARKS = 16;

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`+)(?<code>[^`]|[^`].*?[^`])\k<ticks>(?!`)/,
    /(?<bang>!?)\[(?<label>(?:[^[\]]|\[[^[\]]*\])*)\]\((?<url>(?:[^\s()]|\([^\s()]*\))*)(?: +"[^"]*")?\)/,
    /(?<marks>\*+|_+|~+)/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

const isSpace = (char) => /\s/.test(char);
const isPunctuation = (char) => /[\p{P}\p{S}]/u.test(char);

/** Whether marks between these characters may start emphasis. With the two exchanged, end it. */
function flanks(marks, outside, inside) {
  const isAtEdge = isSpace(outside) || isPunctuation(outside);
  return !isSpace(inside) && (isAtEdge || (marks[0] !== "_" && !isPunctuation(inside)));
}

/** Marks that may start emphasis wait in `open`, as text nodes that are also among `nodes`. Those
 * that end it take what came since into an element. Marks that find no partner stay text. */
function addMarks(nodes, open, marks, before = " ", after = " ") {
  const run = new Text(marks);
  const isValid = marks[0] === "~" ? marks.length === 2 : marks.length <= 3;
  while (isValid && run.length && flanks(marks, after, before)) {
    const at = open.findLastIndex((opener) => opener.data[0] === marks[0]);
    if (at < 0) break;
    const opener = open[at];
    const count = Math.min(2, opener.length, run.length);
    const tag = marks[0] === "~" ? "del" : count === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, nodes.splice(nodes.lastIndexOf(opener) + 1)));
    opener.deleteData(0, count);
    run.deleteData(0, count);
    open.length = opener.length ? at + 1 : at;
  }
  nodes.push(run);
  if (isValid && run.length && flanks(marks, before, after) && open.length < MAX_OPEN_MARKS)
    open.push(run);
}

function renderToken(source, { escaped, code, bang, label, url }) {
  if (escaped) return "()[]".includes(escaped) ? source : escaped; // \( and \[ start LaTeX
  if (code) return element("code", {}, code.replace(/^ (.+) $/s, "$1"));
  if (bang || !/^(https?:\/\/|mailto:)/i.test(url)) return source;
  const properties = { href: url, title: url, target: "_blank", rel: "noreferrer" };
  return element("a", properties, label ? renderInline(label) : url);
}

/** A list of nodes and strings. */
export function renderInline(text) {
  const nodes = [];
  const open = [];
  let at = 0;
  for (const { 0: source, index, groups } of text.matchAll(TOKEN)) {
    nodes.push(text.slice(at, index));
    at = index + source.length;
    if (groups.marks) addMarks(nodes, open, source, text[index - 1], text[at]);
    else nodes.push(renderToken(source, groups));
  }
  nodes.push(text.slice(at));
  return nodes;
}
