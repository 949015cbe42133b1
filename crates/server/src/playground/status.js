// Keeps asking how the server is, and takes the API key.

import { byId, setText } from "./dom.js";
import { KeyRefused, server } from "./server.js";

const PAUSE_MS = 2000;
const PATIENCE_MS = 5000;

const label = byId("model"), keyField = byId("key");

/** Sends `change` when the server comes, goes, or serves another model, and for each new key. */
export class Status extends EventTarget {
  /** The model's name, while the server is ready. */
  model;
  #timer;
  #latestCheck;

  constructor() {
    super();
    keyField.value = server.key;
    keyField.addEventListener("change", () => {
      server.key = keyField.value.trim();
      this.model = undefined;
      this.dispatchEvent(new Event("change"));
      this.check();
    });
    document.addEventListener("visibilitychange", () => document.hidden || this.check());
  }

  async check() {
    clearTimeout(this.#timer);
    const check = this.#latestCheck = describeModel().catch(error => ({ error }));
    const { model, text, error } = await check;
    if (check != this.#latestCheck) return;
    if (!document.hidden) this.#timer = setTimeout(() => this.check(), PAUSE_MS);

    setText(label, error?.message ?? text);
    label.classList.toggle("down", Boolean(error));
    if (error instanceof KeyRefused) keyField.hidden = false;
    keyField.ariaInvalid = error instanceof KeyRefused && server.key != "";
    if (model == this.model) return;
    this.model = model;
    this.dispatchEvent(new Event("change"));
  }
}

async function describeModel() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  // The proxy goes on listing a model whose engine is down.
  await server.get("/health", signal);
  // This is the model that a request at a cursor gets when it names none.
  const models = (await server.get("/v1/models", signal)).data;
  const about = models.find(model => model.default_at_cursor) ?? models[0];
  const facts = [about.id, `${about.max_model_len.toLocaleString()} tokens`];
  if (about.fill_in_the_middle) facts.push("fills in the middle");
  return { model: about.id, text: facts.join(" · ") };
}
