// Shows a chat's turns. Only what has changed is touched, so a selection and an open editor survive.

import { figuresOf, verdictOf } from "./figures.js";
import { copy, element, showMarkdown, showPlain, textOf } from "./text.js";
import { showThumbnails } from "./thumbnails.js";

const NEAR = 40; // pixels

function button(label, className, onclick) {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

class ReplyView {
  #shown = "";
  #isRaw = false;

  constructor(isRunning) {
    this.box = element("div", "assistant");
    this.title = element("h2");
    this.thought = Object.assign(element("details"), { open: isRunning });
    this.reasoning = element("div", "reasoning");
    this.content = element("div", "content");
    this.figures = element("p", "figures");
    this.raw = button("Show raw", "", () => {
      this.#isRaw = !this.#isRaw;
      this.show(...this.given);
    });
    const tools = element("div", "tools");
    tools.append(button("Copy reply", "", (event) => copy(event.target, textOf(this.given[0].content), this.content)), this.raw);
    this.thought.append(element("summary", "", "Reasoning"), this.reasoning);
    this.box.append(this.title, this.thought, this.content, this.figures, tools);
  }

  show(reply, first, isRunning) {
    this.given = [reply, first, isRunning];
    this.title.textContent = `${reply.speculate ? "With" : "Without"} speculation`;
    this.box.classList.toggle("waiting", isRunning);
    this.figures.textContent = figuresOf(reply, first, isRunning);
    const state = JSON.stringify([this.#isRaw, reply.reasoning, reply.content]);
    if (state === this.#shown) return;
    this.#shown = state;
    this.thought.hidden = !reply.reasoning.length;
    this.raw.textContent = this.#isRaw ? "Show formatted" : "Show raw";
    this.content.classList.toggle("raw", this.#isRaw);
    showPlain(this.reasoning, reply.reasoning);
    (this.#isRaw ? showPlain : showMarkdown)(this.content, reply.content);
  }
}

class TurnView {
  replies = [];

  constructor(id, actions) {
    this.box = element("section");
    this.question = element("div", "user");
    this.pictures = element("ul", "pictures sent");
    this.editPictures = element("ul", "pictures");
    this.detach = (field) => (picture) => actions.detach(id, field, picture);
    this.editor = this.#editor((text) => actions.resend(id, text, true), (text) => actions.edit(id, text));
    this.editor.dataset.turn = id;
    this.list = element("div", "replies");
    this.verdict = element("p", "verdict");
    this.again = button("", "again", () => actions.compare(id));
    this.buttons = [
      button("Edit", "", () => {
        actions.edit(id, this.question.textContent);
        this.editor.elements.text.focus();
      }),
      button("Retry", "", () => actions.resend(id, this.question.textContent)),
      button("Delete turn", "", () => actions.remove(id)),
      this.again,
    ];
    const footer = element("footer");
    footer.append(...this.buttons, this.verdict);
    this.box.append(this.pictures, this.question, this.editor, this.list, footer);
  }

  show(turn, run) {
    if (this.question.textContent !== turn.text) this.question.textContent = turn.text;
    const [{ text }, isEditing] = [this.editor.elements, turn.edit !== undefined];
    const hadFocus = this.editor.contains(document.activeElement);
    [this.editor.hidden, this.question.hidden] = [!isEditing, isEditing || !turn.text.trim()];
    showThumbnails(this.pictures, isEditing ? [] : (turn.pictures ?? []), this.detach("pictures"));
    showThumbnails(this.editPictures, turn.editPictures ?? [], this.detach("editPictures"));
    if (isEditing && text.value !== turn.edit) text.value = turn.edit;
    if (hadFocus && !isEditing) (run ? document.getElementById("prompt") : this.buttons[0]).focus();
    for (const view of this.replies.splice(turn.replies.length)) view.box.remove();
    turn.replies.forEach((reply, at) => {
      const isRunning = run?.reply === reply;
      if (!this.replies[at]) this.list.append((this.replies[at] = new ReplyView(isRunning)).box);
      this.replies[at].show(reply, turn.replies[0], isRunning);
    });
    const [first] = turn.replies;
    this.again.textContent = `Run again ${first?.speculate ? "without" : "with"} speculation`;
    this.again.hidden = !first?.stats;
    this.verdict.textContent = first ? verdictOf(...turn.replies) : "There is no reply yet.";
    const crosses = [this.pictures, this.editPictures].flatMap((list) => [...list.querySelectorAll("button")]);
    for (const one of [...this.buttons, ...crosses, this.editor.elements.send]) one.disabled = Boolean(run);
  }

  // Its text and pictures are stored with the turn as they change, and until the new reply has replaced the old.
  #editor(send, edit) {
    const form = Object.assign(element("form", "editor"), { hidden: true });
    const text = Object.assign(element("textarea"), { name: "text", rows: 4, ariaLabel: "Your new words" });
    form.append(this.editPictures, text, Object.assign(element("button", "", "Save and send"), { name: "send" }));
    form.append(button("Cancel", "", () => edit(undefined)));
    form.onsubmit = (event) => {
      event.preventDefault();
      if (text.value.trim() || this.editPictures.children.length) send(text.value);
    };
    text.addEventListener("input", () => edit(text.value));
    text.addEventListener("keydown", (event) => event.key === "Escape" && edit(undefined));
    return form;
  }
}

export class Log {
  #views = new Map(); // by the id of their turn

  // Each of the `actions` is given a turn's id: compare, remove and detach, and edit and resend, which also get a text.
  constructor(box, actions) {
    Object.assign(this, { box, actions });
    box.addEventListener("click", ({ target }) => {
      if (target.matches(".copy")) copy(target, target.nextElementSibling.textContent, target.nextElementSibling);
    });
  }

  clear() {
    this.#views.clear();
    this.box.replaceChildren();
  }

  show(turns, run) {
    for (const [id, view] of this.#views) {
      if (turns.some((turn) => turn.id === id)) continue;
      this.#views.delete(id);
      view.box.remove();
    }
    this.#following(run, () => {
      for (const turn of turns) {
        if (!this.#views.has(turn.id)) this.#views.set(turn.id, new TurnView(turn.id, this.actions));
        const view = this.#views.get(turn.id);
        if (!view.box.isConnected) this.box.append(view.box);
        view.show(turn, run);
      }
    });
  }

  showProgress(run) {
    this.#following(run, () => this.#views.get(run.turn.id)?.show(run.turn, run));
  }

  // Brings the growing end of a reply into view.
  reveal(run) {
    const end = this.#endOf(run)?.getBoundingClientRect();
    const { top, bottom } = this.box.getBoundingClientRect();
    if (end && (end.top < top || end.bottom > bottom - NEAR)) this.box.scrollTop += end.bottom - bottom + 2 * NEAR;
  }

  // The view moves with a reply only while the reader is at its end.
  #following(run, change) {
    const { box } = this;
    const [end, { top, bottom }] = [this.#endOf(run)?.getBoundingClientRect(), box.getBoundingClientRect()];
    const isAtBottom = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR;
    change();
    const isComparison = run?.turn.replies.length > 1;
    if (isComparison && end?.top > top && end.top < bottom) this.reveal(run);
    if (!isComparison && isAtBottom) box.scrollTop = box.scrollHeight;
  }

  #endOf(run) {
    return run && this.#views.get(run.turn.id)?.replies[run.turn.replies.indexOf(run.reply)]?.figures;
  }
}
