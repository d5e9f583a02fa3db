// A chat is a list of turns. Each has the user's text, its settings, and a reply, or two to compare.

import { Failure, modelNames } from "./api.js";
import { showLegend, showTree, tokensOf } from "./figures.js";
import { Run, chatOf, runs } from "./runs.js";
import { chosen, showChoicesOf, showModels, showSettings, watchSettings } from "./settings.js";
import { allChats, changeChat, deleteChat, isUnsaved, randomId, tab } from "./storage.js";
import { Log } from "./turns.js";

const $ = (id) => document.getElementById(id);
const UNSAVED = "This chat could not be saved, and a reload will lose it. Delete older chats, or allow this site to store data.";
const errors = new Map(); // by the id of their chat
const log = new Log($("log"), { compare, resend, remove });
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

const draftOf = (id) => tab.get(`draft.${id}`) ?? "";

function setDraft(text, id = chat.id) {
  tab.set(`draft.${id}`, text);
  if (id !== chat.id) return;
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

function returnToBox(text, id) {
  setDraft([text, id === chat.id ? $("prompt").value : draftOf(id)].filter(Boolean).join("\n"), id);
}

function send(text) {
  const choices = checked(chosen);
  if (!choices) return;
  const [{ id }, turn, reply] = [chat, { id: randomId(), text, ...choices, replies: [] }, newReply($("speculate").checked)];
  changeChat(id, (stored) => Object.assign(stored, { turns: [...stored.turns, turn], changed: Date.now() }));
  setDraft("");
  $("prompt").focus();
  start(new Run(id, { ...turn, replies: [reply] }, reply), null, () => {
    if (id !== chat.id) return; // it stays in its chat, where it can be retried
    changeChat(id, (stored) => (stored.turns = stored.turns.filter((one) => one.id !== turn.id)));
    returnToBox(text, id);
  });
  $("log").scrollTop = $("log").scrollHeight;
}

// Returns whether it was sent.
function resend(turnId, text) {
  const [{ id }, old, choices] = [chat, turnOf(turnId), checked(chosen)];
  const later = chat.turns.slice(chat.turns.indexOf(old) + 1).map((turn) => turn.id);
  if (!choices || (later.length && !confirm("The turns after this one will be deleted. Go on?"))) return false;
  const reply = newReply($("speculate").checked);
  const run = new Run(id, { id: turnId, text, ...choices, replies: [reply] }, reply, later);
  start(run, null, () => text !== old.text && returnToBox(text, id));
  return true;
}

function compare(turnId) {
  const [first] = turnOf(turnId).replies;
  const reply = newReply(!first.speculate);
  start(new Run(chat.id, { ...turnOf(turnId), replies: [first, reply] }, reply), first.finish === "stop" ? null : tokensOf(first));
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
$("stop").onclick = () => runs.get(chat.id)?.stop();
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
addEventListener("storage", ({ key }) => (key === "forerun.settings" ? showSettings() : show())); // another tab's doing
addEventListener("beforeunload", leave); // before the browser breaks the stream off, which would look like a failure
addEventListener("pagehide", leave);
addEventListener("pageshow", ({ persisted }) => persisted && show());

showSettings();
watchSettings(checked);
$("key").value = tab.get("key") ?? "";
open(tab.get("chat") ?? allChats()[0]?.id ?? randomId());
findModels();
