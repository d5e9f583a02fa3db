// The files that a person pastes, drops or picks, and whether each is a picture that the server takes.

import { Failure } from "./api.js";

const $ = (id) => document.getElementById(id);
const MAX_MEGABYTES = 64;
// A file's first bytes tell its type. Its name may be wrong.
const STARTS = { "image/jpeg": /^\xff\xd8\xff/, "image/png": /^\x89PNG/, "image/webp": /^RIFF.{4}WEBP/s, "image/gif": /^GIF8[79]a/ };

function canBeShown(blob) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
  return new Promise((resolve) => {
    image.onload = image.onerror = ({ type }) => (URL.revokeObjectURL(image.src), resolve(type === "load"));
  });
}

export async function readPicture(file) {
  const name = file.name || "picture";
  const refuse = (reason) => Promise.reject(new Failure(`"${name}" ${reason}`));
  const read = (blob) => blob.arrayBuffer().catch(() => refuse("could not be read. It may be a folder, or have been moved."));
  const start = String.fromCharCode(...new Uint8Array(await read(file.slice(0, 12))));
  const type = Object.keys(STARTS).find((one) => STARTS[one].test(start));
  if (!type) return refuse("is not a JPEG, PNG, WebP or GIF picture. Only those can be sent.");
  if (file.size > MAX_MEGABYTES * 1e6) return refuse(`is over the limit of ${MAX_MEGABYTES} MB for a picture. Make it smaller.`);
  const bytes = await read(file);
  if (!(await canBeShown(new Blob([bytes], { type })))) return refuse("is a damaged picture. Save it again.");
  return { name, bytes, type };
}

// Word and Excel copy a picture of the text along with it. A file manager copies the names along with the files.
function isText(clipboard) {
  const lines = clipboard.getData("text/plain").split(/[\r\n]+/).filter(Boolean);
  const names = [...clipboard.files].flatMap(({ name }) => [name, encodeURI(name)]);
  return !names.length || lines.some((line) => !names.some((name) => line.endsWith(name)));
}

// `take` is given the files, and the element at which they arrived.
export function watchFiles(take) {
  addEventListener("paste", (event) => {
    if (isText(event.clipboardData)) return;
    event.preventDefault();
    take([...event.clipboardData.files], event.target);
  });
  for (const kind of ["dragover", "drop"]) {
    addEventListener(kind, (event) => {
      const { types, files } = event.dataTransfer;
      // Or the browser would open the file or the link. Text may still be dropped in a box.
      if (types.includes("Files") || !event.target.matches("textarea, input")) event.preventDefault();
      if (kind === "drop" && files.length) take([...files], event.target);
    });
  }
  $("files").accept = Object.keys(STARTS).join();
  $("attach").onclick = () => $("files").click();
  $("files").onchange = ({ target }) => {
    take([...target.files], target);
    target.value = ""; // so that the same file can be picked again
    $("prompt").focus();
  };
}
