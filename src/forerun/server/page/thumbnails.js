// Shows a row of pictures. One that is already there is left alone.

import { loadPicture } from "./pictures.js";
import { element } from "./text.js";

function thumbnail(picture, remove) {
  const item = Object.assign(element("li"), { title: picture.name });
  item.dataset.id = picture.id;
  const cross = { type: "button", ariaLabel: `Remove ${picture.name}`, onclick: () => remove(picture) };
  item.append(Object.assign(element("button", "", "\u00d7"), cross));
  loadPicture(picture).then((found) => {
    item.classList.toggle("missing", !found);
    if (found) item.prepend(Object.assign(element("img"), { src: found.url, alt: picture.name, draggable: false }));
    else item.prepend(element("span", "", `Missing picture: ${picture.name}`));
  });
  return item;
}

export function showThumbnails(list, pictures, remove) {
  const old = new Map([...list.children].map((item) => [item.dataset.id, item]));
  const items = pictures.map((one) => old.get(one.id) ?? thumbnail(one, remove));
  if (items.length !== old.size || items.some((item, at) => item !== list.children[at])) list.replaceChildren(...items);
  list.hidden = !items.length;
  if (items.length > old.size) list.scrollTop = list.scrollHeight;
}
