"use strict";
// Text from the model or the user only ever goes into textContent.

const $ = (id) => document.getElementById(id);
const HUES = [140, 210, 35, 300, 0, 180];
const hues = new Map();
// A salt of its own keeps this tab's text from other users, and lets the server show it rejected guesses.
const salt = crypto.getRandomValues(new Uint32Array(4)).join("-");
let messages = [];
let running = null;

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function guess(text, source) {
  if (!hues.has(source)) hues.set(source, HUES[hues.size % HUES.length]);
  const span = element("span", "guess", text);
  span.style.setProperty("--hue", hues.get(source));
  span.title = source;
  return span;
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const blocks = (held + value).split("\n\n");
    held = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      yield JSON.parse(block.slice("data: ".length));
    }
  }
}

function showStats(stats) {
  $("speed").textContent = stats?.target_passes ? stats.tokens_per_second.toFixed(1) : "\u2013";
  $("gain").textContent = stats?.target_passes ? stats.tokens_per_pass.toFixed(2) : "\u2013";
  $("legend").replaceChildren();
  for (const [source, drafted] of Object.entries(stats?.drafted_by_source ?? {})) {
    const item = $("legend").appendChild(element("li"));
    item.append(guess(source, source), ` ${stats.accepted_by_source[source] ?? 0} of ${drafted}`);
  }
}

function showTree(nodes) {
  $("tree").replaceChildren();
  const lists = [];
  for (const node of nodes) {
    const label = guess(JSON.stringify(node.text), node.source);
    label.classList.toggle("accepted", node.accepted);
    const item = (lists[node.parent] ?? $("tree")).appendChild(element("li"));
    item.append(label, element("small", "", ` ${Math.round(100 * node.chance)}%`));
    lists.push(item.appendChild(element("ul")));
  }
}

function showPieces(pieces, fields) {
  const log = $("log");
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  for (const { field, text, source } of pieces) fields[field].append(source ? guess(text, source) : text);
  if (follows) log.scrollTop = log.scrollHeight;
}

async function ask(text) {
  const history = messages;
  const question = element("div", "user", text);
  const reply = element("div", "assistant waiting");
  const fields = { reasoning: element("div", "reasoning"), content: element("div", "content") };
  reply.append(fields.reasoning, fields.content);
  $("log").append(question, reply);
  $("log").scrollTop = $("log").scrollHeight;
  const body = JSON.stringify({
    messages: [...history, { role: "user", content: text }],
    stream: true,
    stream_options: { include_drafts: true },
    speculate: $("speculate").checked,
    temperature: $("temperature").value === "" ? null : Number($("temperature").value),
    cache_salt: salt,
  });
  let finish = null;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      finish = event.choices[0].finish_reason;
      if (!event.drafts) continue;
      showPieces(event.drafts.pieces, fields);
      showStats(event.stats[0]);
      if (event.drafts.tree.length) showTree(event.drafts.tree);
    }
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
  reply.classList.remove("waiting");
  reply.classList.toggle("cut", finish !== "stop");
  if (finish || reply.textContent) {
    history.push({ role: "user", content: text }, { role: "assistant", content: fields.content.textContent });
  } else if (history === messages) {
    // Nothing came of it, so the question goes back into the box.
    question.remove();
    reply.remove();
    $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

function reset() {
  showError("");
  showStats(null);
  showTree([]);
}

async function showModel() {
  showError("");
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch (error) {
    if ($("unlock").hidden || $("key").value) showError(error.message);
  }
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("prompt").value;
  if (running || !text.trim()) return;
  $("prompt").value = "";
  reset();
  setRunning(new AbortController());
  await ask(text);
  setRunning(null);
  $("prompt").focus();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  reset();
};
$("colour").onchange = () => $("log").classList.toggle("coloured", $("colour").checked);
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  showModel();
};
$("colour").onchange();
showModel();
