// A turn has only a picture's id and name. Its bytes are in IndexedDB, since localStorage is too small for a photo.

import { isMentioned, randomId } from "./storage.js";

const VERSION = 1;
const WEEK = 7 * 24 * 3600 * 1000; // milliseconds
const held = new Map(); // those that this tab has used, by their ids
const unsaved = new Set(); // the ids of those that the browser would not store

// Gives the result of the request that `ask` makes, or nothing if the browser refuses.
function inStore(mode, ask) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("forerun", VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore("pictures").createIndex("added", "added");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = opening.onblocked = reject;
  })
    .then((base) =>
      new Promise((resolve, reject) => {
        const request = ask(base.transaction("pictures", mode).objectStore("pictures"));
        request.transaction.oncomplete = () => resolve(request.result);
        request.transaction.onabort = reject;
      }).finally(() => base.close()),
    )
    .catch(() => undefined);
}

function hold(id, { bytes, type }) {
  const blob = new Blob([bytes], { type });
  held.set(id, { blob, url: URL.createObjectURL(blob) });
}

export const picturesIn = (chat) => chat.turns.flatMap((turn) => [...(turn.pictures ?? []), ...(turn.editPictures ?? [])]);
export const isPictureUnsaved = ({ id }) => unsaved.has(id);

export async function keepPicture({ name, bytes, type }) {
  const id = randomId();
  hold(id, { bytes, type });
  if (!(await inStore("readwrite", (store) => store.put({ bytes, type, added: Date.now() }, id)))) unsaved.add(id);
  return { id, name };
}

// Gives its blob and a URL that shows it, or nothing if it is missing.
export async function loadPicture({ id }) {
  const stored = held.has(id) ? null : await inStore("readonly", (store) => store.get(id));
  if (stored && !held.has(id)) hold(id, stored);
  return held.get(id);
}

// Deletes those of them that no chat, and no draft of this tab's, still has.
export function releasePictures(pictures) {
  for (const { id } of pictures.filter((one) => !isMentioned(one.id))) {
    URL.revokeObjectURL(held.get(id)?.url);
    held.delete(id);
    unsaved.delete(id);
    inStore("readwrite", (store) => store.delete(id));
  }
}

// A tab that closes leaves its drafts' pictures behind. Only their age tells them from those of an open tab.
export async function releaseOldPictures() {
  const ids = await inStore("readonly", (store) => store.index("added").getAllKeys(IDBKeyRange.upperBound(Date.now() - WEEK)));
  releasePictures((ids ?? []).map((id) => ({ id })));
}
