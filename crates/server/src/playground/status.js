// Polls the server's status, and asks for the API key if the server needs one.

import { byId, setText } from "./dom.js";
import { KeyRefused, server } from "./server.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 5000;

const label = byId("model"), keyForm = byId("key-form"), keyField = byId("key");

/**
 * Sends `change` when the server comes, goes or serves another model, and for each new key. Sends
 * `admitted` when the server first accepts the key or needs none, and `key` when `keyIsUsable` may
 * have changed.
 */
export class Status extends EventTarget {
  /** The model's name, while the server is ready. */
  model;
  #isAdmitted = false;
  /** The server's refusal of the current key. It logs each one, so the key is not sent again. */
  #refusal;
  #timer;
  #latestCheck;

  constructor() {
    super();
    keyField.value = server.key;
    keyForm.addEventListener("submit", event => {
      event.preventDefault();
      server.key = keyField.value.trim();
      this.model = this.#refusal = undefined;
      this.#isAdmitted = false;
      for (const type of ["change", "key"]) this.dispatchEvent(new Event(type));
      this.check();
    });
    document.addEventListener("visibilitychange", () => document.hidden || this.check());
  }

  /** False while the key is missing, wrong or not checked yet. */
  get keyIsUsable() {
    return this.#isAdmitted || (!server.key && keyForm.hidden);
  }

  async check() {
    clearTimeout(this.#timer);
    const check = this.#latestCheck = describeModel(this.#refusal).catch(error => ({ error }));
    const { model, text, error } = await check;
    if (check != this.#latestCheck) return;
    if (!document.hidden) this.#timer = setTimeout(() => this.check(), POLL_MS);

    setText(label, error?.message ?? text);
    label.classList.toggle("down", Boolean(error));
    // Any other error forgets the refusal, since a server that restarts may have other keys.
    const refusal = error instanceof KeyRefused ? error : undefined;
    if (refusal && !this.#refusal) this.#askForKey();
    this.#refusal = refusal;
    keyField.ariaInvalid = Boolean(refusal && server.key);
    if (model && !this.#isAdmitted) {
      this.#isAdmitted = true;
      this.dispatchEvent(new Event("admitted"));
    }
    this.dispatchEvent(new Event("key"));
    if (model == this.model) return;
    this.model = model;
    this.dispatchEvent(new Event("change"));
  }

  #askForKey() {
    this.#isAdmitted = false;
    keyForm.hidden = false;
    keyField.focus();
    // Typing replaces a wrong key, but must not replace one that the user has just begun.
    if (keyField.value.trim() == server.key) keyField.select();
  }
}

/** `refusal` is the server's earlier answer to the same key, if it refused it. */
async function describeModel(refusal) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  // This route needs no key. It is asked first because /v1/models also lists a model that is down.
  await server.get("/health", signal);
  if (refusal) throw refusal;
  // This is the model that a request at a cursor gets when it names none.
  const models = (await server.get("/v1/models", signal)).data;
  const about = models.find(model => model.default_at_cursor) ?? models[0];
  const facts = [about.id, `${about.max_model_len.toLocaleString()} tokens`];
  if (about.fill_in_the_middle) facts.push("fills in the middle");
  return { model: about.id, text: facts.join(" · ") };
}
