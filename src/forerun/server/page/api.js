// The server's routes, and what to tell a person when one fails.

const UNREACHABLE = "The server cannot be reached. Check that forerun serve is still running, and then try again.";
export const TOO_LARGE = "The message is too large to send. Shorten it, or send fewer or smaller pictures. Those of earlier turns count too.";

export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

function failureOf(error, status, key) {
  if (status === 401) {
    return new Failure(key ? "That key is not this server's. Enter the one that it was started with." : "Enter the server's key above, and then try again.", status);
  }
  if (error?.code === "context_length_exceeded") {
    const [, size, limit] = /has ((?:about )?\d+) tokens.* is (\d+) tokens/.exec(error.message) ?? [];
    if (size) return new Failure(`Your message and the system prompt have ${size} tokens, and the model can read ${limit}. Shorten them, or remove any pictures.`);
  }
  if (error?.code === "invalid_image") return new Failure(`A picture was refused: ${error.message.replace("Could not process image: ", "")}.`);
  if (status === 413) return new Failure(TOO_LARGE);
  if (status === 429) return new Failure("The server is busy with other replies. Try again in a moment.");
  const cause = error?.message ?? `it answered with status ${status}`;
  return new Failure(status < 500 ? `The server refused the message: ${cause}.` : `The server failed: ${cause}. Try again.`);
}

async function call(path, key, options = {}) {
  if (/[^\x20-\x7e]/.test(key)) throw failureOf(null, 401, key);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(unlessStopped(UNREACHABLE));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw failureOf(body?.error, response.status, key);
}

function unlessStopped(message) {
  return (error) => Promise.reject(error.name === "AbortError" ? error : new Failure(message));
}

// An upstream's models are left out, since they cannot show their drafts.
export async function modelNames(key) {
  const { data } = await (await call("v1/models", key)).json();
  const names = data.filter((model) => model.owned_by === "forerun").map((model) => model.id);
  if (!names.length) throw new Failure("The server has no model yet. Download one with forerun pull, and then reload this page.");
  return names;
}

export async function* chatEvents(request, key, signal) {
  const lost = "The connection was lost in the middle of the reply. Check that forerun serve is still running.";
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_drafts: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read().catch(unlessStopped(lost));
    if (done) throw new Failure(lost);
    const blocks = (held + value).split("\n\n");
    held = blocks.pop();
    for (const block of blocks) {
      const data = /^data: (.*)/m.exec(block)?.[1]; // a heartbeat has none
      if (data === "[DONE]") return;
      if (!data) continue;
      const event = JSON.parse(data);
      if (event.error) throw failureOf(event.error, 500, key);
      yield event;
    }
  }
}
