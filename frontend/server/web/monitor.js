// Draws /status: the speed, where the weights are, what flows between the tiers, and the bottleneck.

import { getStatus } from "./api.js";
import { byId, element, updateChildren } from "./dom.js";
import { chosenModel, refreshModels } from "./models.js";

const PERIOD_MS = 500; // a report takes as long to measure
const RETRY_MS = 2000;
const HISTORY_LENGTH = 60; // in reports, as is the next
const MEAN_LENGTH = 10;

const TIERS = ["storage", "ram", "vram"];
const LIMITED_BY = { storage: "reads", link: "link", cpu: "ram", compute: "vram" };
const DRAFTS = { mtp: "its MTP layer", self: "its own layers" };
const STATES = {
  computing: "computing",
  waiting_for_link: "waiting for the link",
  waiting_for_storage: "waiting for storage",
  waiting_for_cpu: "waiting for the CPU's share",
  idle: "idle",
};

const speeds = Array(HISTORY_LENGTH).fill(0);
let recentSpeeds = [];

const percent = (share) => `${Math.round(100 * share)}%`;
const figure = (number) => number.toFixed(number >= 100 || !number ? 0 : number >= 10 ? 1 : 2);
const count = (number) => number.toLocaleString("en");

function size(bytes) {
  return bytes < 2 ** 30 ? `${figure(bytes / 2 ** 20)} MiB` : `${figure(bytes / 2 ** 30)} GiB`;
}

/** An unchanged text is left alone, so that it can be selected. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function setRow(id, text, share) {
  setText(byId(id).querySelector(".figure"), text);
  byId(id).querySelector(".bar i").style.width = percent(share);
}

function setTerms(id, terms) {
  const pair = ([term, text, className = ""]) =>
    [element("dt", { className }, term), element("dd", {}, text)];
  updateChildren(byId(id), terms.filter(Boolean).flatMap(pair));
}

/** A streamed model's pass can outlast a report, so this is the mean of the last few. */
function meanSpeed({ generated_tok_s, choices_running }) {
  if (!choices_running) recentSpeeds = [];
  if (generated_tok_s || recentSpeeds.length)
    recentSpeeds = [...recentSpeeds, generated_tok_s].slice(-MEAN_LENGTH);
  return recentSpeeds.reduce((sum, speed) => sum + speed / recentSpeeds.length, 0);
}

function drawSpeed(report) {
  speeds.shift();
  speeds.push(meanSpeed(report));
  setText(byId("tok-s"), figure(speeds.at(-1)));
  setText(byId("load"), `${report.choices_running} running, ${report.choices_waiting} waiting`);
  const most = Math.max(1, ...speeds);
  const points = speeds.map((speed, x) => `${x},${40 * (1 - speed / most)}`);
  byId("history").setAttribute("points", `0,40 ${points.join(" ")} ${HISTORY_LENGTH - 1},40`);
}

function drawTiers({ plan, hits, device_name }) {
  const total = TIERS.reduce((sum, tier) => sum + plan.weight_bytes[tier], 0);
  for (const tier of TIERS) {
    const bytes = plan.weight_bytes[tier];
    setRow(tier, bytes ? `${size(bytes)} · ${percent(bytes / total)}` : "no weights", bytes / total);
    const found = hits && `has ${percent(hits[tier])} of the chosen experts`;
    const notes = [tier === "vram" && device_name, found];
    setText(byId(tier).querySelector("small"), notes.filter(Boolean).join(" · "));
  }
}

/** A ceiling is the path's rate while it had work, and null until it has had some. */
function drawPath(id, rate, ceiling) {
  if (ceiling) setRow(id, `${figure(rate)} of ${figure(ceiling)} GB/s`, rate / ceiling);
  else setRow(id, "unused", 0);
  byId(id).classList.toggle("flows", rate > 0);
}

function drawTime({ device, device_total_s }) {
  for (const part of byId("time").children) part.style.width = percent(device[part.className]);
  const states = Object.keys(STATES).filter((s) => s !== "waiting_for_cpu" || device_total_s[s]);
  setTerms("times", states.map((state) => [STATES[state], percent(device[state]), state]));
}

function drawFacts({ plan, gpuworker, pass_ms, pass_tokens }) {
  const { kv_used_tokens, kv_idle_tokens } = gpuworker;
  setTerms("facts", [
    pass_ms && ["A pass", `${figure(pass_ms)} ms for ${pass_tokens.toFixed(1)} tokens`],
    ["KV cache", `${count(kv_used_tokens)} tokens in use, ${count(kv_idle_tokens)} kept`],
    ["Context", `${count(plan.ctx_size)} tokens`],
    plan.draft_bytes &&
      ["Draft", `${plan.draft.path ?? DRAFTS[plan.draft.kind]}, ${size(plan.draft_bytes)}`],
    plan.skipped_layers.length && ["Skipped", `${plan.skipped_layers.length} layers`],
  ]);
}

function draw(report) {
  const isOnGpu = report.plan.backend !== "cpu";
  setText(byId("link").querySelector("h3"), isOnGpu ? "PCIe link" : "Copies");
  setText(byId("vram").querySelector("h3"), isOnGpu ? "GPU" : "CPU");
  setText(byId("time-title"), `The ${isOnGpu ? "GPU" : "CPU"}'s time`);
  drawSpeed(report);
  drawTiers(report);
  drawPath("reads", report.storage_gb_s, report.storage_ceiling_gb_s);
  drawPath("link", report.h2d_gb_s, report.h2d_ceiling_gb_s);
  drawTime(report);
  drawFacts(report);
  for (const [cause, id] of Object.entries(LIMITED_BY))
    byId(id).classList.toggle("limits", cause === report.bottleneck);
}

/** Without a report there is only the sentence: old figures would pass for live ones. */
function show(sentence, report) {
  setText(byId("advice"), sentence);
  byId("monitor").classList.toggle("has-report", Boolean(report));
  if (report) draw(report);
}

/** Returns whether the chosen model is loaded. */
async function update() {
  const report = await getStatus(chosenModel());
  const isLoaded = Boolean(report.plan) && (report.gpuworker.loaded || report.bottleneck === "loading");
  if (isLoaded) show(report.advice, report);
  else show("This model is not loaded. A message loads it, which can take a while.");
  return isLoaded;
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function startMonitor() {
  let wasLoaded; // undefined at first and after a failure, when the server may have other models
  for (;;) {
    let pause = sleep(PERIOD_MS);
    try {
      if (wasLoaded === undefined) await refreshModels();
      if (!chosenModel()) throw new Error("the server has no model; `ntx pull` fetches one");
      const isLoaded = await update();
      if (wasLoaded !== undefined && isLoaded !== wasLoaded) await refreshModels();
      wasLoaded = isLoaded;
    } catch (error) {
      show(`No report: ${error.message}.`);
      wasLoaded = undefined;
      pause = sleep(RETRY_MS);
    }
    await pause;
    await new Promise(requestAnimationFrame); // which waits for as long as the tab is hidden
  }
}
