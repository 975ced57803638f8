// Turns the Markdown that models write into nodes: paragraphs, headings, rules, fenced code, quotes,
// lists and tables. The text may end anywhere, since it is shown as it comes.
//
// Each reader below takes the lines and a position in them. It returns nothing unless its kind of
// block starts there, and else the block's node and the position after it.

import { copyButton, element } from "./dom.js";
import { renderInline } from "./inline.js";

const MAX_DEPTH = 12; // deeper quotes and lists stay text

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ *(?:([-*+])|(\d{1,9})[.)])(?: {1,4}|$)/;
const ALIGNMENT = /^(:?)-+(:?)$/;

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const expandTabs = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));

/** The first position from `at` on whose line fails the test. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function readCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence}+\\s*$`);
  const end = skip(lines, at + 1, (line) => !closing.test(line));
  const text = lines.slice(at + 1, end).map((line) => unindent(line, indent.length)).join("\n");
  const node = element("div", { className: "code" },
    element("div", {}, element("small", {}, language), copyButton(() => text)),
    element("pre", {}, element("code", {}, text)));
  return [node, end + 1];
}

function readHeading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return [element(`h${marks.length}`, {}, renderInline(text.trim())), at + 1];
}

function readRule(lines, at) {
  if (RULE.test(lines[at])) return [element("hr"), at + 1];
}

function readQuote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  if (end === at) return;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, readBlocks(inner, depth + 1)), end];
}

/** An item has the lines that are indented further than its marker. CommonMark wants them as far
 * in as its text, but models often put two spaces under "1. ". */
function readItem(lines, at, depth) {
  const [marker] = ITEM.exec(lines[at]);
  const least = indentOf(marker) + 2;
  const end = skip(lines, at + 1, (line) => isBlank(line) || indentOf(expandTabs(line)) >= least);
  const rest = lines.slice(at + 1, end).map((line) => unindent(expandTabs(line), marker.length));
  return [element("li", {}, readBlocks([lines[at].slice(marker.length), ...rest], depth + 1)), end];
}

function readList(lines, at, depth) {
  const [marker, bullet, number] = ITEM.exec(lines[at]) ?? [];
  if (!marker) return;
  const list = bullet ? element("ul") : element("ol", { start: number });
  const isSibling = (line = "") => ITEM.test(line) && ITEM.exec(line)[1] === bullet && !RULE.test(line);
  do {
    const [item, end] = readItem(lines, at, depth);
    list.append(item);
    at = end;
  } while (isSibling(lines[at]));
  return [list, at];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  return cellsOf(lines[at + 1]).every((cell) => ALIGNMENT.test(cell));
}

function readTable(lines, at) {
  if (!startsTable(lines, at)) return;
  const alignments = cellsOf(lines[at + 1]).map((cell) => {
    const [, left, right] = ALIGNMENT.exec(cell);
    return right ? { align: left ? "center" : "right" } : {};
  });
  const row = (tag, line) =>
    element("tr", {}, cellsOf(line).map((cell, i) => element(tag, alignments[i], renderInline(cell))));
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const table = element("table", {},
    element("thead", {}, row("th", lines[at])),
    element("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line))));
  return [element("div", { className: "table" }, table), end];
}

function readParagraph(lines, at) {
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  const goesOn = (line, i) => !isBlank(line) && !startsBlock(line) && !startsTable(lines, i);
  const end = skip(lines, at + 1, goesOn);
  return [element("p", {}, renderInline(lines.slice(at, end).join("\n").trim())), end];
}

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function readBlock(lines, at, depth) {
  for (const read of depth < MAX_DEPTH ? READERS : [readParagraph]) {
    const found = read(lines, at, depth);
    if (found) return found;
  }
}

function readBlocks(lines, depth) {
  const nodes = [];
  for (let at = 0; (at = skip(lines, at, isBlank)) < lines.length; ) {
    const [node, end] = readBlock(lines, at, depth);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

export const renderMarkdown = (text) => readBlocks(text.split(/\r?\n/), 0);
