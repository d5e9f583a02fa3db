// The controls beside the chat. The model and the system prompt are each chat's own, and all tabs share the others.

import { Failure } from "./api.js";
import { browser } from "./storage.js";

const $ = (id) => document.getElementById(id);
const SHARED = { speculate: "checked", colour: "checked", think: "checked", temperature: "value" };
const HOTTEST = 2;
let wantedModel;

export function showSettings() {
  for (const [id, field] of Object.entries(SHARED)) $(id)[field] = browser.get("settings")?.[id] ?? $(id)[field];
  $("log").classList.toggle("coloured", $("colour").checked);
}

// A new chat starts with the last choices.
export function showChoicesOf(chat) {
  const last = chat.turns.at(-1);
  $("system").value = (last ? last.system : browser.get("choices")?.system) ?? "";
  wantedModel = last?.settings.model ?? browser.get("choices")?.model;
  selectModel();
}

export function showModels(names) {
  $("model").replaceChildren(...names.map((name) => new Option(name)));
  selectModel();
}

function selectModel() {
  if ([...$("model").options].some((option) => option.value === wantedModel)) $("model").value = wantedModel;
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

export function watchSettings(onChecked) {
  for (const [id, field] of Object.entries(SHARED)) {
    $(id).onchange = () => {
      browser.set("settings", { ...browser.get("settings"), [id]: $(id)[field] });
      $("log").classList.toggle("coloured", $("colour").checked);
      if (id === "temperature") onChecked(temperature);
    };
  }
  $("system").oninput = () => browser.set("choices", { ...browser.get("choices"), system: $("system").value });
  $("model").onchange = () => browser.set("choices", { ...browser.get("choices"), model: (wantedModel = $("model").value) });
}
