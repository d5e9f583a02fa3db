// Chats and settings stay in this browser. Each chat has an entry of its own, so that two tabs do not undo each other.

const VERSION = 1;
const CHAT = "forerun.chat.";

function read(place, name) {
  try {
    const stored = JSON.parse(window[place].getItem(name));
    return stored?.version === VERSION ? stored.value : null;
  } catch {
    return null; // it is damaged, or the browser allows no storage
  }
}

// Returns whether it was kept.
function write(place, name, value) {
  try {
    window[place].setItem(name, JSON.stringify({ version: VERSION, value }));
    return true;
  } catch {
    return false;
  }
}

const entries = (place) => ({
  get: (name) => read(place, `forerun.${name}`),
  set: (name, value) => write(place, `forerun.${name}`, value),
});
export const browser = entries("localStorage");
export const tab = entries("sessionStorage"); // gone when the tab closes, as a key should be

export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const unsaved = new Map(); // chats that the browser would not store, by their ids
export const isUnsaved = (id) => unsaved.has(id);

// The pictures of this tab's drafts, by the draft's name. They stay here too, in case the browser allows no storage.
const drafted = new Map();
export const unsent = {
  get: (name) => drafted.get(name) ?? tab.get(`${name}.pictures`) ?? [],
  set: (name, pictures) => (drafted.set(name, pictures), tab.set(`${name}.pictures`, pictures)),
};

// Entries are searched as text, so one that another version wrote keeps its pictures too.
export function isMentioned(id) {
  if (JSON.stringify([...unsaved.values(), ...drafted.values()]).includes(id)) return true;
  try {
    return [localStorage, sessionStorage].some((place) => Object.values(place).some((entry) => entry.includes(id)));
  } catch {
    return false; // the browser allows no storage
  }
}

// A turn that was stored without an id goes by its place, until the chat is next saved.
export function loadChat(id) {
  const chat = unsaved.get(id) ?? read("localStorage", CHAT + id) ?? { id, turns: [] };
  return { ...chat, turns: chat.turns.map((turn, at) => ({ id: String(at), ...turn })) };
}

// The change is made to the chat as it is stored now, so it undoes nothing of another tab's. Returns its result.
export function changeChat(id, change) {
  const chat = loadChat(id);
  const result = change(chat);
  if (result === false) return false;
  if (!chat.turns.length) deleteChat(id);
  else if (write("localStorage", CHAT + id, chat)) unsaved.delete(id);
  else unsaved.set(id, chat);
  return result;
}

export function deleteChat(id) {
  unsaved.delete(id);
  if (read("localStorage", CHAT + id)) localStorage.removeItem(CHAT + id);
}

// The one that was last written to comes first.
export function allChats() {
  const names = browser.get("salt") ? Object.keys(localStorage).filter((name) => name.startsWith(CHAT)) : [];
  const stored = names.map((name) => read("localStorage", name)).filter((chat) => chat?.turns?.length);
  return [...stored.filter((chat) => !unsaved.has(chat.id)), ...unsaved.values()].sort((a, b) => b.changed - a.changed);
}
