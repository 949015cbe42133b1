// Shows what the last request cost.

import { byId } from "./dom.js";

/** `first` and `latency` are the milliseconds to the first text and to the last. */
export function drawFigures(first, latency, usage) {
  const prompt = usage.prompt_tokens, cached = usage.prompt_tokens_details.cached_tokens;
  const share = prompt ? 100 * cached / prompt : 0;
  const figures = { first, latency, generated: usage.completion_tokens, prompt, cached, share };
  for (const [id, value] of Object.entries(figures)) byId(id).textContent = Math.round(value);
  byId("bar").firstElementChild.style.width = `${share}%`;
}

export function clearFigures() {
  for (const figure of document.querySelectorAll("dd")) figure.textContent = "";
  byId("bar").firstElementChild.style.width = "";
}
