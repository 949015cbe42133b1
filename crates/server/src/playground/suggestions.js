// Asks for a suggestion at the caret, and streams it into the editor.

import { byId, setText } from "./dom.js";
import { drawFigures } from "./figures.js";
import { Unavailable, server } from "./server.js";
import { rememberChoice } from "./storage.js";

const PAUSE_MS = 30;

const extent = byId("extent"), problem = byId("problem");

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
    extent.addEventListener("change", () => {
      editor.focus();
      this.renew();
    });
  }

  renew() {
    this.#editor.dismiss();
    this.#schedule();
  }

  #cancel() {
    clearTimeout(this.#timer);
    this.#request?.abort();
  }

  #schedule() {
    this.#cancel();
    const { start, end } = this.#editor.file.selection;
    if (start == end && this.#status.model) this.#timer = setTimeout(() => this.#ask(), PAUSE_MS);
  }

  async #ask() {
    const { signal } = this.#request = new AbortController();
    const events = server.stream("/v1/completions", requestBody(this.#editor.file), signal);
    const started = performance.now();
    let first;
    try {
      for await (const { choices, usage } of events) {
        if (signal.aborted) return;
        first ??= performance.now() - started;
        if (choices[0]?.text) this.#editor.extendSuggestion(choices[0].text);
        if (usage) drawFigures(first, performance.now() - started, usage);
      }
      setText(problem, "");
    } catch (error) {
      if (signal.aborted) return;
      this.#editor.dismiss();
      // The status says what is wrong with the server as a whole, and for just as long as it is.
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
