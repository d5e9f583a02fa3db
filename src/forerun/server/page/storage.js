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
export const loadChat = (id) => read("localStorage", CHAT + id);
export const saveChat = (chat) => write("localStorage", CHAT + chat.id, chat);

export function deleteChat(id) {
  if (loadChat(id)) localStorage.removeItem(CHAT + id);
}

// Newest first.
export function allChats() {
  const names = browser.get("salt") ? Object.keys(localStorage).filter((name) => name.startsWith(CHAT)) : [];
  const chats = names.map((name) => read("localStorage", name)).filter((chat) => chat?.turns?.length);
  return chats.sort((a, b) => b.changed - a.changed);
}
