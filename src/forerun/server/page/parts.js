// Puts the pictures' own bytes into a request's messages, before each one's text.

import { Failure, TOO_LARGE } from "./api.js";
import { loadPicture } from "./pictures.js";

const MAX_BYTES = 75e6; // in base64, these fill the largest body that the server takes

async function blobOf(picture) {
  const found = await loadPicture(picture);
  if (found) return found.blob;
  throw new Failure(`The picture "${picture.name}" is no longer in this browser, so nothing was sent. Remove it to go on without it.`);
}

function partOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export async function withParts(messages) {
  const blobs = await Promise.all(messages.map(({ pictures = [] }) => Promise.all(pictures.map(blobOf))));
  if (blobs.flat().reduce((sum, blob) => sum + blob.size, 0) > MAX_BYTES) throw new Failure(TOO_LARGE);
  return Promise.all(
    messages.map(async ({ role, content: text }, at) => {
      const parts = await Promise.all(blobs[at].map(partOf));
      if (!parts.length) return { role, content: text };
      return { role, content: text.trim() ? [...parts, { type: "text", text }] : parts };
    }),
  );
}
