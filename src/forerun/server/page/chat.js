// A chat is a list of turns. Each has the user's text and pictures, its settings, and a reply, or two to compare.

import { Failure, modelNames } from "./api.js";
import { showLegend, showTree, tokensOf } from "./figures.js";
import { readPicture, watchFiles } from "./files.js";
import { isPictureUnsaved, keepPicture, picturesIn, releaseOldPictures, releasePictures } from "./pictures.js";
import { Run, chatOf, runs } from "./runs.js";
import { chosen, ownChoices, showChoicesOf, showModels, showSettings, watchSettings } from "./settings.js";
import { allChats, browser, changeChat, deleteChat, isUnsaved, loadChat, randomId, tab, unsent } from "./storage.js";
import { showThumbnails } from "./thumbnails.js";
import { Log } from "./turns.js";

const $ = (id) => document.getElementById(id);
const UNSAVED = "could not be saved, and a reload will lose it. Delete older chats, or allow this site to store data.";
const errors = new Map(); // by the id of their chat
const log = new Log($("log"), { compare, detach, edit, resend, remove });
let chat;
let frame = 0;
let isLeaving = false;
let attaching = null; // while files are being read, a promise of whether all were taken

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
  const picture = [...picturesIn(chat), ...unsent.get(draftNameOf(chat))].find(isPictureUnsaved);
  const lost = isUnsaved(chat.id) ? "This chat" : picture && `The picture "${picture.name}"`;
  $("error").textContent = errors.get(chat.id) ?? (lost ? `${lost} ${UNSAVED}` : "");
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
  const titleOf = ([first]) => first?.text.trim() || first?.pictures?.[0]?.name || "A new chat";
  const options = listed.map((one) => new Option(titleOf(one.turns).slice(0, 60), one.id));
  const old = $("chats").options;
  if (old.length !== options.length || options.some((one, at) => !one.isEqualNode(old[at]))) $("chats").replaceChildren(...options);
  $("chats").value = chat.id;
}

function show() {
  const [focused, run] = [document.activeElement, runs.get(chat.id)];
  chat = chatOf(chat.id);
  showUnsent();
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
const draftNameOf = ({ id, turns }) => `draft.${turns.length ? id : "new"}`;
const draftName = (id) => draftNameOf(chatOf(id));
const draftOf = (id) => tab.get(draftName(id)) ?? "";

function setDraft(text) {
  tab.set(draftName(chat.id), text);
  const box = $("prompt");
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

function showUnsent() {
  const [name, own] = [draftNameOf(chat), `draft.${chat.id}`];
  if (name !== own && unsent.get(own).length) {
    // The chat has lost its last turn, and so is a new one again.
    unsent.set(name, [...unsent.get(name), ...unsent.get(own)]);
    unsent.set(own, []);
  }
  showThumbnails($("unsent"), unsent.get(name), (picture) => detach(null, null, picture));
}

// Changes the pictures in that field of a turn, or else those of the chat's draft.
function changePictures(id, turnId, field, change) {
  const isInTurn = changeChat(id, ({ turns }) => {
    const turn = turns.find((one) => one.id === turnId && one[field]);
    return Boolean(turn && (turn[field] = change(turn[field])));
  });
  if (!isInTurn) unsent.set(draftName(id), change(unsent.get(draftName(id))));
}

// Files that arrive at a turn's editor go to that turn.
function attach(files, target) {
  const [{ id }, turnId, refusals] = [chat, runs.has(chat.id) ? null : target.closest(".editor")?.dataset.turn, []];
  errors.delete(id);
  const done = Promise.resolve(attaching).then(async (wereTaken) => {
    for (const file of files) {
      const picture = await readPicture(file).then(keepPicture, (error) => void refusals.push(error.message));
      if (picture) changePictures(id, turnId, "editPictures", (old) => [...old, picture]);
    }
    if (refusals.length) fail(new Failure(refusals.join(" ")), id);
    if (attaching === done) attaching = null;
    show();
    return wereTaken !== false && !refusals.length;
  });
  attaching = done;
}

function detach(turnId, field, picture) {
  errors.delete(chat.id);
  changePictures(chat.id, turnId, field, (old) => old.filter((one) => one.id !== picture.id));
  releasePictures([picture]);
  show();
}

// `takeBack` is called if nothing of the reply came.
async function start(run, maxTokens, takeBack) {
  errors.delete(run.chatId);
  isLeaving = false; // a download or a cancelled navigation looks like leaving too
  const pictures = picturesIn(loadChat(run.chatId));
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
  releasePictures(pictures); // those of the turns that it replaced
  show();
}

const newReply = (speculate) => ({ speculate, reasoning: [], content: [] });
const turnOf = (id) => chat.turns.find((turn) => turn.id === id);

function send(text, pictures) {
  const choices = checked(chosen);
  if (!choices) return;
  const [{ id }, turn, reply] = [chat, { id: randomId(), text, pictures, ...choices, replies: [] }, newReply($("speculate").checked)];
  setDraft("");
  unsent.set(draftName(id), []);
  changeChat(id, (stored) => Object.assign(stored, { turns: [...stored.turns, turn], changed: Date.now(), choices: ownChoices() }));
  setDraft(""); // a first message gives the chat a draft of its own
  $("prompt").focus();
  start(new Run(id, { ...turn, replies: [reply] }, reply), null, () => {
    if (id !== chat.id) return; // it stays in its chat, where it can be retried
    changeChat(id, (stored) => (stored.turns = stored.turns.filter((one) => one.id !== turn.id)));
    setDraft([text, $("prompt").value].filter(Boolean).join("\n"));
    unsent.set(draftName(id), [...pictures, ...unsent.get(draftName(id))]);
  });
  $("log").scrollTop = $("log").scrollHeight;
}

// With no text, the editor closes.
function edit(turnId, text) {
  const { pictures = [], editPictures = pictures } = turnOf(turnId);
  const fields = text === undefined ? { edit: undefined, editPictures: undefined } : { edit: text, editPictures };
  changeChat(chat.id, (stored) => stored.turns.forEach((turn) => turn.id === turnId && Object.assign(turn, fields)));
  if (text === undefined) releasePictures(editPictures);
  show();
}

// A picture that was pasted a moment ago belongs to the message. Gives whether that may then be sent.
async function isAttached() {
  const { id } = chat;
  return (await attaching) !== false && id === chat.id && !runs.has(id);
}

async function resend(turnId, text, isEdited = false) {
  if (attaching && !(await isAttached())) return;
  const [old, choices] = [turnOf(turnId), checked(chosen)];
  const replaced = chat.turns.slice(chat.turns.indexOf(old) + 1).map((turn) => turn.id);
  if (!choices || (replaced.length && !confirm("The turns after this one will be deleted. Go on?"))) return;
  const [reply, overwrites] = [newReply($("speculate").checked), old.replies.length + replaced.length > 0];
  const pictures = isEdited ? old.editPictures : old.pictures;
  start(new Run(chat.id, { id: turnId, text, pictures, ...choices, replies: [reply] }, reply, { replaced, overwrites }), null);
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
  releasePictures(picturesIn(chat));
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

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (attaching && !(await isAttached())) return;
  const [text, pictures] = [$("prompt").value, unsent.get(draftName(chat.id))];
  if (!runs.has(chat.id) && (text.trim() || pictures.length)) send(text, pictures);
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
  const pictures = [...picturesIn(loadChat(chat.id)), ...unsent.get(draftName(chat.id))];
  unsent.set(draftName(chat.id), []);
  deleteChat(chat.id);
  releasePictures(pictures);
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
watchFiles(attach);
$("key").value = tab.get("key") ?? "";
open(tab.get("chat") ?? allChats()[0]?.id ?? randomId());
findModels();
releaseOldPictures();
