// The conversation: a list of turns, each a question with its answer.

import { streamChat } from "./api.js";
import { byId, copyButton, element, updateChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { chosenModel } from "./models.js";
import { recall, remember } from "./storage.js";

/**
 * @typedef {object} Turn
 * @property {string} question
 * @property {string} model
 * @property {string} reasoning
 * @property {string} answer
 * @property {string} ending a finish_reason, or "stopped" until one comes
 * @property {string} [error]
 * @property {object} [timings]
 */

const ENDINGS = { stopped: "stopped", length: "cut off: the context or the token limit is full" };
const NEAR_END_PX = 40;

const field = byId("question");
const scroller = byId("scroller");

/** @type {Turn[]} */
let turns = recall("chat") ?? [];
let running = null; // the AbortController of the answer under way

/** A question that only got an error is left out, since it may be the cause. */
function messagesFor(question) {
  const messages = turns
    .filter((turn) => turn.answer || !turn.error)
    .flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer, reasoning_content: turn.reasoning || undefined },
    ]);
  return [...messages, { role: "user", content: question }];
}

function summary({ model, timings, ending, error }) {
  const speed = timings?.predicted_per_second;
  const parts = [
    model,
    timings && `${timings.predicted_n} tokens`,
    speed && `${speed.toFixed(1)} tok/s`,
    !error && ENDINGS[ending],
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Adds the turn to the page. Returns the function that shows its latest state. */
function addView(turn) {
  const title = element("summary");
  const thoughts = new Text();
  const reasoning = element("details", { className: "reasoning" }, title, element("div", {}, thoughts));
  const answer = element("div", { className: "answer", dir: "auto" });
  const error = element("p", { className: "error", role: "alert" });
  const note = element("small");
  const retry = element("button", { className: "retry", onclick: askAgain }, "Retry");
  const view = element("article", { className: "turn" },
    element("p", { className: "question", dir: "auto" }, turn.question),
    reasoning, answer, error,
    element("footer", {}, copyButton(() => turn.answer), retry, note));
  byId("messages").append(view);

  return (isBusy) => {
    view.setAttribute("aria-busy", isBusy);
    reasoning.hidden = !turn.reasoning;
    title.textContent = isBusy && !turn.answer ? "Thinking…" : "Reasoning";
    thoughts.appendData(turn.reasoning.slice(thoughts.length));
    updateChildren(answer, renderMarkdown(turn.answer));
    error.hidden = !turn.error;
    error.textContent = turn.error ? `Failed: ${turn.error}` : "";
    note.textContent = isBusy ? turn.model : summary(turn);
  };
}

function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

/** Follows the text as it grows, unless the reader has scrolled back. */
function following(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  change();
  if (wasAtEnd) scrollToEnd();
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function takeChunk(turn, chunk) {
  const choice = chunk.choices[0];
  turn.reasoning += choice?.delta.reasoning_content ?? "";
  turn.answer += choice?.delta.content ?? "";
  turn.ending = choice?.finish_reason ?? turn.ending;
  turn.timings = chunk.timings ?? turn.timings;
}

async function ask(question) {
  const messages = messagesFor(question);
  const turn = { question, model: chosenModel(), reasoning: "", answer: "", ending: "stopped" };
  turns.push(turn);
  const show = addView(turn);
  const controller = new AbortController();
  setRunning(controller);
  show(true);
  scrollToEnd();

  let frame; // tokens can come faster than the screen is drawn
  try {
    for await (const chunk of streamChat(turn.model, messages, controller.signal)) {
      takeChunk(turn, chunk);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => following(() => show(true)));
    }
  } catch (error) {
    if (!controller.signal.aborted) turn.error = error.message;
  }
  cancelAnimationFrame(frame);
  following(() => show(false));
  if (running === controller) setRunning(null);
  remember("chat", turns);
}

function askAgain() {
  byId("messages").lastChild.remove();
  ask(turns.pop().question);
}

function fitField() {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

function onSubmit(event) {
  event.preventDefault();
  if (running || !field.value.trim()) return;
  const question = field.value;
  field.value = "";
  fitField();
  ask(question);
}

function onKey(event) {
  if (event.key === "Escape") running?.abort();
  // An input method's Enter ends a word. Safari tells of that only by this code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  byId("composer").requestSubmit();
}

function stop() {
  running?.abort();
  field.focus();
}

function startAnew() {
  stop();
  turns = [];
  remember("chat", turns);
  byId("messages").replaceChildren();
}

export function startChat() {
  byId("composer").onsubmit = onSubmit;
  byId("stop").onclick = stop;
  byId("new-chat").onclick = startAnew;
  field.onkeydown = onKey;
  field.oninput = fitField;
  addEventListener("beforeunload", () => running?.abort()); // or it would count as a failure
  addEventListener("pagehide", () => remember("chat", turns));
  for (const turn of turns) addView(turn)(false);
  scrollToEnd();
}
