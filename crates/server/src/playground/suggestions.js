// Asks for a suggestion at the caret, and streams it into the editor.

import { byId, setText } from "./dom.js";
import { clearFigures, drawFigures } from "./figures.js";
import { Unavailable, server } from "./server.js";
import { rememberChoice } from "./storage.js";

const DEBOUNCE_MS = 30;

const ACTIVITY_LABELS = { waiting: "Suggesting…", empty: "No suggestion", failed: "Request failed" };

const extent = byId("extent"), problem = byId("problem"), activity = byId("activity");

function showActivity(state = "") {
  activity.className = state;
  setText(activity, ACTIVITY_LABELS[state] ?? "");
}

export class Suggestions {
  #editor;
  #status;
  #timer;
  #request;

  constructor(editor, status) {
    this.#editor = editor;
    this.#status = status;
    editor.addEventListener("move", () => this.#cancel());
    // While the user types or accepts what was suggested, the rest stays and its stream goes on.
    editor.addEventListener("edit", () => editor.suggestion || this.#schedule());
    rememberChoice(extent);
    extent.addEventListener("change", () => this.renew());
  }

  renew() {
    this.#editor.dismiss();
    this.#schedule();
  }

  #cancel() {
    clearTimeout(this.#timer);
    this.#request?.abort();
    showActivity();
  }

  #schedule() {
    this.#cancel();
    const { start, end } = this.#editor.file.selection;
    if (start == end && this.#status.model) this.#timer = setTimeout(() => this.#ask(), DEBOUNCE_MS);
  }

  async #ask() {
    const { signal } = this.#request = new AbortController();
    const events = server.stream("/v1/completions", requestBody(this.#editor.file), signal);
    const started = performance.now();
    let first, isEmpty = true;
    showActivity("waiting");
    try {
      for await (const { choices, usage } of events) {
        if (signal.aborted) return;
        first ??= performance.now() - started;
        if (choices[0]?.text) {
          isEmpty = false;
          this.#editor.extendSuggestion(choices[0].text);
        }
        if (usage) drawFigures(first, performance.now() - started, usage);
      }
      if (signal.aborted) return;
      setText(problem, "");
      showActivity(isEmpty ? "empty" : "");
    } catch (error) {
      if (signal.aborted) return;
      this.#editor.dismiss();
      showActivity("failed");
      clearFigures();
      // A problem with the whole server is shown in the header, which clears it when it is over.
      setText(problem, error instanceof Unavailable ? "" : error.message);
      this.#status.check();
    }
  }
}

function requestBody({ text, selection }) {
  const suffix = text.slice(selection.end);
  const oneLine = extent.value == "line" || /^.*\S/.test(suffix);
  return {
    prompt: text.slice(0, selection.end).toWellFormed(),
    suffix: suffix.toWellFormed(),
    max_tokens: 96,
    temperature: 0,
    stop: oneLine ? "\n" : "\n\n\n",
    stream: true,
    stream_options: { include_usage: true },
    extra: { trim_by_indentation: true, next_indent: suffix.match(/\n([ \t]*)\S/)?.[1].length ?? 0 },
  };
}
