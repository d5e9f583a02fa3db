// The replies that this tab is receiving. Each goes on in its own chat, whichever one is in view.

import { chatEvents } from "./api.js";
import { isDraftedFromEarlierReply, wholeText } from "./figures.js";
import { withParts } from "./parts.js";
import { browser, changeChat, loadChat, randomId } from "./storage.js";
import { textOf } from "./text.js";

const SAVE_EVERY = 500; // milliseconds
// A salt of its own keeps this browser's text from other users, and lets the server show it rejected guesses.
const salt = browser.get("salt") ?? randomId();
browser.set("salt", salt);

export const runs = new Map(); // by the id of their chat

// As it is stored, with any reply of this tab's in its place.
export function chatOf(id) {
  const chat = loadChat(id);
  runs.get(id)?.putInto(chat);
  return chat;
}

const checksum = (text) => [...text].reduce((sum, character) => (Math.imul(sum, 31) + character.codePointAt(0)) | 0, 0);

export class Run {
  #controller = new AbortController();
  #savedAt = 0;

  // `turn` is how that turn will be, with `reply` among its replies. The turns in `replaced` will go.
  // If it `overwrites` a reply, nothing is stored until it is finished or the user accepts it, so a failure costs nothing.
  constructor(chatId, turn, reply, { replaced = [], overwrites = false } = {}) {
    Object.assign(this, { chatId, turn, reply, replaced, overwrites });
  }

  // Returns whether its turn is still there. Another tab may have deleted it.
  putInto(chat) {
    chat.turns = chat.turns.filter((one) => !this.replaced.includes(one.id));
    const at = chat.turns.findIndex((one) => one.id === this.turn.id);
    if (at >= 0) chat.turns[at] = this.turn;
    return at >= 0;
  }

  get isEmpty() {
    return !this.reply.finish && !wholeText(this.reply);
  }

  // Ends when the reply does, or is stopped.
  async receive(request, key, onProgress) {
    runs.set(this.chatId, this);
    this.reply.isOpen = true;
    const messages = this.#messages();
    this.reply.asked = checksum(JSON.stringify(messages));
    const own = { speculate: this.reply.speculate, truncation: "auto", cache_salt: salt };
    try {
      onProgress();
      own.messages = await withParts(messages);
      for await (const event of chatEvents({ ...request, ...this.turn.settings, ...own }, key, this.#controller.signal)) {
        if (!this.reply.isOpen) break;
        this.#take(event);
        if (Date.now() - this.#savedAt > SAVE_EVERY && !this.#save()) break;
        onProgress();
      }
    } finally {
      this.reply.isReplayed = isDraftedFromEarlierReply(this.reply, messages.map((one) => one.content).join("\n"));
      this.stop();
    }
  }

  stop() {
    if (!this.reply.isOpen) return;
    delete this.reply.isOpen;
    this.#controller.abort();
    this.#save();
    runs.delete(this.chatId);
  }

  #save() {
    if (this.isEmpty || (this.overwrites && !this.reply.finish)) return true;
    this.#savedAt = Date.now();
    return changeChat(this.chatId, (chat) => this.putInto(chat));
  }

  #messages() {
    const messages = this.turn.system ? [{ role: "system", content: this.turn.system }] : [];
    for (const one of chatOf(this.chatId).turns) {
      messages.push({ role: "user", content: one.text, ...(one.pictures?.length && { pictures: one.pictures }) });
      if (one === this.turn) break;
      if (one.replies.length) messages.push({ role: "assistant", content: textOf(one.replies[0].content) });
    }
    return messages;
  }

  #take(event) {
    const { reply } = this;
    reply.model = event.model;
    reply.finish = event.choices[0].finish_reason;
    reply.stats = event.stats?.[0] ?? reply.stats;
    if (event.drafts?.tree.length) reply.tree = event.drafts.tree;
    for (const { field, text, source } of event.drafts?.pieces ?? []) {
      const last = reply[field].at(-1);
      if (last?.[1] === source) last[0] += text;
      else reply[field].push([text, source]);
    }
  }
}
