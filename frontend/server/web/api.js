// Calls the server, and asks for its key when it wants one. Each failure is an Error whose message
// is fit to be shown.

import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";

let key = recall("key");
let asking = null; // calls that are refused together share one question

function askForKey() {
  const show = (isShown) => {
    byId("unlock").hidden = !isShown;
    byId("app").hidden = isShown;
    byId(isShown ? "key" : "question").focus();
  };
  asking ??= new Promise((resolve) => {
    byId("wrong-key").hidden = !key;
    show(true);
    byId("unlock").onsubmit = (event) => {
      event.preventDefault();
      key = byId("key").value.trim();
      remember("key", key);
      event.target.reset();
      show(false);
      asking = null;
      resolve();
    };
  });
  return asking;
}

function unreachable() {
  throw new Error("the server does not answer");
}

async function call(path, options = {}) {
  for (;;) {
    const keySent = key;
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch(unreachable);
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({})); // a proxy's may be HTML
    if (error?.code !== "invalid_api_key")
      throw new Error(error?.message ?? `the server answered with status ${response.status}`);
    if (key === keySent) await askForKey();
  }
}

const get = async (path, options) => (await call(path, options)).json();

export const getModels = async () => (await get("v1/models")).data;
export const getStatus = (model) => get(`status?model=${encodeURIComponent(model)}`);

/** Yields the chunks of a chat completion. */
export async function* streamChat(model, messages, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ model, messages, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the connection was lost before the answer's end");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
