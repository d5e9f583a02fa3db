// A chat is a list of turns. Each has the user's text, its settings, and one reply or two to compare.

import { Failure, chatEvents, modelName } from "./api.js";
import { figuresOf, isDraftedFromEarlierReply, showLegend, showTree, tokensOf, verdictOf, wholeText } from "./figures.js";
import { allChats, browser, deleteChat, loadChat, randomId, saveChat, tab } from "./storage.js";
import { copyCode, element, showMarkdown, showPlain, textOf } from "./text.js";

const $ = (id) => document.getElementById(id);
const SETTINGS = { speculate: "checked", colour: "checked", think: "checked", temperature: "value" };
// A salt of its own keeps this browser's text from other users, and lets the server show it rejected guesses.
const salt = browser.get("salt") ?? randomId();
const views = new WeakMap(); // of turns and of replies
let chat;
let running = null;

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function showFailure(error) {
  if (error.name === "AbortError") return;
  if (error.status === 401) $("unlock").hidden = false;
  showError(error instanceof Failure ? error.message : `The page failed: ${error.message}. Reload it.`);
}

function replyView(reply) {
  const box = element("div", "assistant");
  const thought = element("details");
  const parts = { reasoning: element("div", "reasoning"), content: element("div", "content"), figures: element("p", "figures") };
  thought.append(element("summary", "", "Reasoning"), parts.reasoning);
  thought.open = running?.reply === reply;
  box.append(element("h2", "", `${reply.speculate ? "With" : "Without"} speculation`), thought, parts.content, parts.figures);
  views.set(reply, { box, thought, ...parts });
  return box;
}

function turnView(turn) {
  const view = { box: element("section"), replies: element("div", "replies"), verdict: element("p", "verdict") };
  view.again = element("button", "again", `Run again ${turn.replies[0].speculate ? "without" : "with"} speculation`);
  view.again.onclick = () => runAgain(turn);
  view.box.append(element("div", "user", turn.text), view.replies, element("footer"));
  view.box.lastChild.append(view.again, view.verdict);
  views.set(turn, view);
  return view.box;
}

function showTurn(turn) {
  const log = $("log");
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40 && turn === chat.turns.at(-1);
  if (!views.has(turn)) log.append(turnView(turn));
  for (const reply of turn.replies) {
    if (!views.has(reply)) views.get(turn).replies.append(replyView(reply));
    const view = views.get(reply);
    view.box.classList.toggle("waiting", running?.reply === reply);
    view.thought.hidden = !reply.reasoning.length;
    showPlain(view.reasoning, reply.reasoning);
    showMarkdown(view.content, reply.content);
    view.figures.textContent = figuresOf(reply, running?.reply === reply);
  }
  views.get(turn).verdict.textContent = verdictOf(...turn.replies);
  if (follows) log.scrollTop = log.scrollHeight;
}

function showPanel() {
  const latest = chat.turns.flatMap((turn) => turn.replies).findLast((reply) => reply.stats?.drafted);
  showLegend($("legend"), latest?.stats);
  showTree($("tree"), latest?.tree);
}

function showControls() {
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("delete").disabled = !chat.turns.length;
  for (const button of document.querySelectorAll(".again")) button.disabled = Boolean(running);
  const others = allChats().filter((one) => one.id !== chat.id);
  const titled = (one) => new Option(one.turns[0]?.text.trim().slice(0, 60) ?? "A new chat", one.id);
  $("chats").replaceChildren(...[chat, ...others].map(titled));
}

function open(id) {
  stop();
  chat = loadChat(id) ?? { id, turns: [] };
  tab.set("chat", id);
  showError("");
  $("log").replaceChildren();
  chat.turns.forEach(showTurn);
  $("log").scrollTop = $("log").scrollHeight;
  showPanel();
  showControls();
}

function save() {
  const stored = loadChat(chat.id);
  if (stored && stored.changed !== chat.changed) tab.set("chat", (chat.id = randomId())); // another tab went on with it
  chat.changed = Date.now();
  if (!chat.turns.length) deleteChat(chat.id);
  else if (!saveChat(chat)) showError("This chat could not be saved, and a reload will lose it. Delete older chats, or allow this site to store data.");
}

// A reply of which nothing came is taken back, and so is its question.
function stop() {
  if (!running) return;
  const { turn, reply, controller } = running;
  controller.abort();
  running = null;
  if (!reply.finish && !wholeText(reply)) {
    views.get(turn.replies.pop()).box.remove();
  }
  if (turn.replies.length) {
    showTurn(turn);
  } else {
    views.get(chat.turns.pop()).box.remove();
    setDraft([turn.text, $("prompt").value].filter(Boolean).join("\n"));
  }
  save();
  showPanel();
  showControls();
}

async function run(turn, speculate, maxTokens) {
  const messages = chat.turns.slice(0, chat.turns.indexOf(turn)).flatMap((one) => [
    { role: "user", content: one.text },
    { role: "assistant", content: textOf(one.replies[0].content) },
  ]);
  messages.push({ role: "user", content: turn.text });
  const reply = { speculate, reasoning: [], content: [] };
  const own = (running = { turn, reply, controller: new AbortController() });
  turn.replies.push(reply);
  showError("");
  showTurn(turn);
  showControls();
  const request = { messages, ...turn.settings, speculate, max_tokens: maxTokens, cache_salt: salt };
  let frame = 0;
  try {
    for await (const event of chatEvents(request, $("key").value, own.controller.signal)) {
      if (running !== own) return;
      take(reply, event);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => running === own && (showTurn(turn), showPanel()));
    }
  } catch (error) {
    showFailure(error);
  }
  reply.isReplayed = isDraftedFromEarlierReply(reply, messages.map((one) => one.content).join("\n"));
  if (running === own) stop();
}

function take(reply, event) {
  reply.finish = event.choices[0].finish_reason;
  reply.stats = event.stats?.[0] ?? reply.stats;
  if (event.drafts?.tree.length) reply.tree = event.drafts.tree;
  for (const { field, text, source } of event.drafts?.pieces ?? []) {
    const last = reply[field].at(-1);
    if (last?.[1] === source) last[0] += text;
    else reply[field].push([text, source]);
  }
}

function runAgain(turn) {
  const [first] = turn.replies;
  for (const reply of turn.replies.splice(1)) views.get(reply).box.remove();
  run(turn, !first.speculate, first.finish === "stop" ? null : tokensOf(first));
}

function setDraft(text) {
  tab.set("draft", ($("prompt").value = text));
}

async function showModel() {
  showError("");
  try {
    $("model").textContent = await modelName($("key").value);
    $("unlock").hidden = true;
    tab.set("key", $("key").value);
  } catch (error) {
    showFailure(error);
    if (error.status === 401 && !$("key").value) showError("");
  }
}

function applySettings() {
  browser.set("settings", Object.fromEntries(Object.entries(SETTINGS).map(([id, field]) => [id, $(id)[field]])));
  $("log").classList.toggle("coloured", $("colour").checked);
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = $("prompt").value;
  if (running || !text.trim()) return;
  // With a seed of its own, a sampled reply can be run again too.
  const settings = {
    seed: crypto.getRandomValues(new Uint32Array(1))[0],
    temperature: $("temperature").value === "" ? null : Number($("temperature").value),
    reasoning_effort: $("think").checked ? null : "none",
  };
  chat.turns.push({ text, settings, replies: [] });
  setDraft("");
  $("prompt").focus();
  run(chat.turns.at(-1), $("speculate").checked, null);
  $("log").scrollTop = $("log").scrollHeight;
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("prompt").oninput = () => tab.set("draft", $("prompt").value);
$("stop").onclick = stop;
$("new").onclick = () => (open(randomId()), $("prompt").focus());
$("chats").onchange = () => open($("chats").value);
$("delete").onclick = () => {
  if (!confirm("Delete this chat from this browser?")) return;
  stop();
  deleteChat(chat.id);
  open(randomId());
};
$("log").onclick = (event) => event.target.matches(".copy") && copyCode(event.target);
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  showModel();
};
addEventListener("beforeunload", stop); // before the browser breaks the stream off, which would look like a failure
addEventListener("pagehide", stop);

browser.set("salt", salt);
for (const [id, field] of Object.entries(SETTINGS)) {
  $(id)[field] = browser.get("settings")?.[id] ?? $(id)[field];
  $(id).onchange = applySettings;
}
applySettings();
$("key").value = tab.get("key") ?? "";
$("prompt").value = tab.get("draft") ?? "";
open(tab.get("chat") ?? allChats()[0]?.id ?? randomId());
showModel();
