// A chat is a list of turns. Each has the user's text, its settings, and a reply, or two to compare.

import { Failure, modelNames } from "./api.js";
import { showLegend, showTree, tokensOf } from "./figures.js";
import { Run, chatOf, runs } from "./runs.js";
import { chosen, ownChoices, showChoicesOf, showModels, showSettings, watchSettings } from "./settings.js";
import { allChats, browser, changeChat, deleteChat, isUnsaved, randomId, tab } from "./storage.js";
import { Log } from "./turns.js";

const $ = (id) => document.getElementById(id);
const UNSAVED = "This chat could not be saved, and a reload will lose it. Delete older chats, or allow this site to store data.";
const errors = new Map(); // by the id of their chat
const log = new Log($("log"), { compare, edit, resend, remove });
let chat;
let frame = 0;
let isLeaving = false;

function fail(error, id = chat.id) {
  if (error.name === "AbortError") return;
  if (error.status === 401) $("unlock").hidden = false;
  errors.set(id, error instanceof Failure ? error.message : `The page failed: ${error.message}. Reload it.`);
}

// Returns what `action` does, or nothing if it fails.
function checked(action) {
  errors.delete(chat.id);
  try {
    return action();
  } catch (error) {
    fail(error);
  } finally {
    showError();
  }
}

function showError() {
  $("error").textContent = errors.get(chat.id) ?? (isUnsaved(chat.id) ? UNSAVED : "");
  $("error").hidden = !$("error").textContent;
}

function showPanel() {
  const latest = (runs.get(chat.id)?.turn ?? chat.turns.at(-1))?.replies.findLast((reply) => reply.speculate);
  showLegend($("legend"), latest?.stats);
  showTree($("tree"), latest?.tree);
}

// The order stays as it is, whichever chat is open, so that the arrow keys reach each in turn.
function showChats() {
  const stored = allChats();
  const listed = stored.some((one) => one.id === chat.id) ? stored : [chat, ...stored];
  const options = listed.map((one) => new Option(one.turns[0]?.text.trim().slice(0, 60) ?? "A new chat", one.id));
  const old = $("chats").options;
  if (old.length !== options.length || options.some((one, at) => !one.isEqualNode(old[at]))) $("chats").replaceChildren(...options);
  $("chats").value = chat.id;
}

function show() {
  const [focused, run] = [document.activeElement, runs.get(chat.id)];
  chat = chatOf(chat.id);
  log.show(chat.turns, run);
  $("send").disabled = Boolean(run);
  $("stop").disabled = !run;
  $("delete").disabled = !chat.turns.length;
  showPanel();
  showChats();
  showError();
  if (focused.disabled || !focused.isConnected) $("prompt").focus({ preventScroll: true });
}

function open(id) {
  chat = chatOf(id);
  tab.set("chat", id);
  log.clear();
  showChoicesOf(chat);
  setDraft(draftOf(id));
  show();
}

// All new chats have one draft, so that "New chat" leads back to it.
const draftName = (id) => `draft.${chatOf(id).turns.length ? id : "new"}`;
const draftOf = (id) => tab.get(draftName(id)) ?? "";

function setDraft(text) {
  tab.set(draftName(chat.id), text);
  const box = $("prompt");
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

// `takeBack` is called if nothing of the reply came.
async function start(run, maxTokens, takeBack) {
  errors.delete(run.chatId);
  isLeaving = false; // a download or a cancelled navigation looks like leaving too
  const showProgress = () => {
    if (runs.get(chat.id) !== run) return;
    log.showProgress(run);
    showPanel();
    showError();
  };
  const received = run.receive({ model: $("model").value || undefined, max_tokens: maxTokens }, $("key").value, () => {
    if (run.chatId !== chat.id) return;
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(showProgress);
  });
  show();
  log.reveal(run);
  await received.catch((error) => fail(error, run.chatId));
  if (isLeaving) return;
  if (run.isEmpty) takeBack?.();
  show();
}

const newReply = (speculate) => ({ speculate, reasoning: [], content: [] });
const turnOf = (id) => chat.turns.find((turn) => turn.id === id);



function send(text) {
  const choices = checked(chosen);
  if (!choices) return;
  const [{ id }, turn, reply] = [chat, { id: randomId(), text, ...choices, replies: [] }, newReply($("speculate").checked)];
  setDraft("");
  changeChat(id, (stored) => Object.assign(stored, { turns: [...stored.turns, turn], changed: Date.now(), choices: ownChoices() }));
  setDraft(""); // a first message gives the chat a draft of its own
  $("prompt").focus();
  start(new Run(id, { ...turn, replies: [reply] }, reply), null, () => {
    if (id !== chat.id) return; // it stays in its chat, where it can be retried
    changeChat(id, (stored) => (stored.turns = stored.turns.filter((one) => one.id !== turn.id)));
    setDraft([text, $("prompt").value].filter(Boolean).join("\n"));
  });
  $("log").scrollTop = $("log").scrollHeight;
}

function edit(turnId, text) {
  changeChat(chat.id, (stored) => stored.turns.forEach((turn) => turn.id === turnId && (turn.edit = text)));
  show();
}

function resend(turnId, text) {
  const [old, choices] = [turnOf(turnId), checked(chosen)];
  const replaced = chat.turns.slice(chat.turns.indexOf(old) + 1).map((turn) => turn.id);
  if (!choices || (replaced.length && !confirm("The turns after this one will be deleted. Go on?"))) return;
  const [reply, overwrites] = [newReply($("speculate").checked), old.replies.length + replaced.length > 0];
  start(new Run(chat.id, { id: turnId, text, ...choices, replies: [reply] }, reply, { replaced, overwrites }), null);
}

function compare(turnId) {
  const [first, second] = turnOf(turnId).replies;
  const reply = newReply(!first.speculate);
  const run = new Run(chat.id, { ...turnOf(turnId), replies: [first, reply] }, reply, { overwrites: Boolean(second) });
  start(run, first.finish === "stop" ? null : tokensOf(first));
}

function remove(turnId) {
  if (!confirm("Delete this message and its reply?")) return;
  changeChat(chat.id, (stored) => (stored.turns = stored.turns.filter((turn) => turn.id !== turnId)));
  show();
}

async function findModels() {
  errors.delete(chat.id);
  try {
    showModels(await modelNames($("key").value));
    $("unlock").hidden = true;
    tab.set("key", $("key").value);
  } catch (error) {
    fail(error);
    if (error.status === 401 && !$("key").value) errors.delete(chat.id);
  }
  showError();
}

function leave() {
  isLeaving = true;
  runs.forEach((run) => run.stop());
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (!runs.has(chat.id) && $("prompt").value.trim()) send($("prompt").value);
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("prompt").oninput = () => setDraft($("prompt").value);
$("stop").onclick = () => {
  const run = runs.get(chat.id);
  if (run?.turn.replies.length === 1) run.overwrites = false; // what has come of a new reply is wanted
  run?.stop();
};
$("new").onclick = () => (open(randomId()), $("prompt").focus());
$("chats").onchange = () => open($("chats").value);
$("delete").onclick = () => {
  if (!confirm("Delete this chat from this browser?")) return;
  runs.get(chat.id)?.stop();
  deleteChat(chat.id);
  open(randomId());
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  findModels();
};
addEventListener("storage", () => {
  // Another tab has changed something.
  showSettings();
  show();
  showChoicesOf(chat);
});
addEventListener("beforeunload", leave); // before the browser breaks the stream off, which would look like a failure
addEventListener("pagehide", leave);
addEventListener("pageshow", ({ persisted }) => persisted && show());

showSettings();
watchSettings(checked, (choices) => {
  if (chat.turns.length) changeChat(chat.id, (stored) => (stored.choices = choices));
  else browser.set("choices", choices);
});
$("key").value = tab.get("key") ?? "";
open(tab.get("chat") ?? allChats()[0]?.id ?? randomId());
findModels();
