// Puts a reply's statistics into words.

import { element, guess, textOf } from "./text.js";

const DRAFTERS = {
  suffix: "copies text that it has seen before",
  automaton: "copies text from this chat",
  recycle: "remembers what the model expected after the same words",
  model: "is a small model that writes ahead",
  grammar: "knows what the required format must say next",
};
const USUAL_DRAFTER = "guesses from the model's own inner state";
const LONG_COPY = 24; // characters
const SHARE_WORTH_A_NOTE = 0.2;

export const tokensOf = (reply) => (reply.stats ? reply.stats.target_passes + reply.stats.accepted + 1 : 0);
export const wholeText = (reply) => textOf(reply.reasoning) + textOf(reply.content);

// Whether long guesses of `suffix` stand nowhere earlier in the chat. It can then have seen them only in another reply.
export function isDraftedFromEarlierReply(reply, earlier) {
  let copied = 0;
  for (const runs of [reply.reasoning, reply.content]) {
    let copy = "";
    runs.forEach(([text, source], at) => {
      // The token that ends a pass is the model's own, and does not interrupt a copy.
      const goesOn = source === "suffix" || (copy && !source && runs[at + 1]?.[1] === "suffix");
      if (source === "suffix" && (copy + text).length >= LONG_COPY && !earlier.includes(copy.slice(-LONG_COPY) + text)) {
        copied += text.length;
      }
      copy = goesOn ? copy + text : "";
      earlier += text;
    });
  }
  return copied > SHARE_WORTH_A_NOTE * wholeText(reply).length;
}

// `first` is the first reply of its turn.
export function figuresOf(reply, first, isRunning) {
  const { stats } = reply;
  if (!stats) return isRunning ? "Reading the chat\u2026" : "";
  const sentences = [`${tokensOf(reply)} tokens${reply.model ? ` by ${reply.model}` : ""}, the first after ${stats.prefill_seconds.toFixed(2)} s.`];
  if (stats.target_passes) {
    sentences.push(`Then ${stats.tokens_per_second.toFixed(1)} a second, and ${stats.tokens_per_pass.toFixed(2)} a pass.`);
  }
  if (stats.dropped_messages) sentences.push(`The chat has outgrown the model's context, so its first ${stats.dropped_messages} messages were left out.`);
  if (isRunning) return sentences.join(" ");
  if (reply.isOpen) return `${sentences.join(" ")} Another tab is receiving it, or was closed while it did.`;
  if (!reply.speculate) sentences.push("Speculation was off.");
  else if (stats.drafter === "none") sentences.push("This server has no drafter, so nothing was guessed.");
  else if (!stats.drafted) sentences.push("No guess seemed likely enough to be worth checking.");
  else if (!stats.accepted) sentences.push("All the guesses were wrong.");
  if (reply.isReplayed) sentences.push("Much of it was drafted from an earlier reply, so it is faster than a new one would be.");
  if (reply.finish === "length" && !first.finish) sentences.push("It ends where the first one was stopped.");
  else if (reply.finish === "length") sentences.push("It reached the length limit.");
  else if (!reply.finish) sentences.push("It was stopped before its end.");
  return sentences.join(" ");
}

export function verdictOf(first, second) {
  if (!second?.finish) return "";
  const [ours, plain] = first.speculate ? [first, second] : [second, first];
  const isSame = first.finish ? wholeText(first) === wholeText(second) : wholeText(second).startsWith(wholeText(first));
  const [before, now] = [first, second].map((reply) => [reply.asked ?? second.asked, reply.stats.dropped_messages ?? 0].join());
  if (!isSame && before !== now) return "The texts differ, because the model saw other turns before this one the first time.";
  if (!isSame) {
    return ours.stats.exact
      ? "The texts differ. The server's model, or the date in its prompt, has changed since the first run."
      : "The texts differ, which this server's settings allow.";
  }
  if (!ours.stats.accepted) return "The text is the same. No guess was accepted, so speculation gained nothing.";
  const [fast, slow] = [ours, plain].map((reply) => reply.stats.decode_seconds);
  return `The text is the same. Writing it took ${fast.toFixed(2)} s with speculation and ${slow.toFixed(2)} s without, so speculation ran at ${(slow / fast).toFixed(2)} times the speed.`;
}

export function showLegend(list, stats) {
  list.replaceChildren();
  for (const [source, drafted] of Object.entries(stats?.drafted_by_source ?? {})) {
    const meaning = DRAFTERS[source.split(":")[0]] ?? USUAL_DRAFTER;
    const right = `${stats.accepted_by_source[source] ?? 0} of its ${drafted} guesses were right.`;
    list.appendChild(element("li")).append(guess(source, source), ` ${meaning}. In the latest turn, ${right}`);
  }
}

export function showTree(list, nodes = []) {
  list.replaceChildren();
  const lists = [];
  for (const node of nodes) {
    const label = guess(JSON.stringify(node.text), node.source);
    label.classList.toggle("accepted", node.accepted);
    const item = (lists[node.parent] ?? list).appendChild(element("li"));
    item.append(label, element("small", "", ` ${Math.round(100 * node.chance)}%`));
    lists.push(item.appendChild(element("ul")));
  }
}
