// The controls beside the chat. The model and the system prompt are each chat's own, and all tabs share the others.

import { Failure } from "./api.js";
import { browser } from "./storage.js";

const $ = (id) => document.getElementById(id);
const SHARED = { speculate: "checked", colour: "checked", think: "checked", temperature: "value" };
const HOTTEST = 2;
let wantedModel;
let offered = [];

export function showSettings() {
  for (const [id, field] of Object.entries(SHARED)) {
    const isBeingTyped = field === "value" && $(id) === document.activeElement;
    if (!isBeingTyped) $(id)[field] = browser.get("settings")?.[id] ?? $(id)[field];
  }
  $("log").classList.toggle("coloured", $("colour").checked);
}

export const ownChoices = () => ({ model: $("model").value || wantedModel, system: $("system").value });

// A new chat starts with those that were last made for one.
export function showChoicesOf(chat) {
  const { model, system = "" } = (chat.turns.length ? chat.choices : browser.get("choices")) ?? {};
  if ($("system").value !== system) $("system").value = system;
  wantedModel = model;
  showModels(offered);
}

// No other model silently takes the place of one that has gone.
export function showModels(names) {
  offered = names;
  const options = names.map((name) => new Option(name, name));
  if (names.length && wantedModel && !names.includes(wantedModel)) options.push(new Option(`${wantedModel} (gone)`, wantedModel));
  const old = $("model").options;
  if (old.length !== options.length || options.some((one, at) => !one.isEqualNode(old[at]))) $("model").replaceChildren(...options);
  $("model").value = wantedModel ?? names[0];
}

function temperature() {
  const text = $("temperature").value.trim().replace(",", ".");
  if (!text) return null;
  if (/^(\d+\.?\d*|\.\d+)$/.test(text) && Number(text) <= HOTTEST) return Number(text);
  throw new Failure(`The temperature must be a number from 0 to ${HOTTEST}, or empty for the model's own.`);
}

// What a turn keeps. With a seed of its own, a sampled reply can be run again too.
export function chosen() {
  const seed = crypto.getRandomValues(new Uint32Array(1))[0];
  const effort = $("think").checked ? null : "none";
  const settings = { model: $("model").value || undefined, seed, temperature: temperature(), reasoning_effort: effort };
  return { settings, system: $("system").value.trim() };
}

export function watchSettings(onChecked, onChoice) {
  for (const [id, field] of Object.entries(SHARED)) {
    $(id).onchange = () => {
      browser.set("settings", { ...browser.get("settings"), [id]: $(id)[field] });
      $("log").classList.toggle("coloured", $("colour").checked);
      if (id === "temperature") onChecked(temperature);
    };
  }
  $("system").oninput = $("model").onchange = () => {
    wantedModel = ownChoices().model;
    onChoice(ownChoices());
  };
}
