// One file's undo history. The browser's own is shared by the whole page, so it mixes files up.

const MOST_STEPS = 500;
// A run of one of these is undone a word at a time.
const TYPING = ["insertText", "insertCompositionText", "deleteContentBackward", "deleteContentForward"];

const fromEnd = (text, count) => text.charCodeAt(text.length - 1 - count);

/** The one replacement that turns `old` into `text` and ends no earlier than the caret. */
export function difference(old, text, caret) {
  let tail = 0, start = 0;
  const longestTail = Math.min(old.length, text.length - caret);
  while (tail < longestTail && fromEnd(old, tail) == fromEnd(text, tail)) tail++;
  const longestHead = Math.min(old.length, text.length) - tail;
  while (start < longestHead && old.charCodeAt(start) == text.charCodeAt(start)) start++;
  return {
    start,
    removed: old.slice(start, old.length - tail),
    inserted: text.slice(start, text.length - tail),
  };
}

export class History {
  #done = [];
  #undone = [];

  /** `kind` is the input event's type, and `before` and `after` are selections. */
  add(change, kind, before, after) {
    const last = this.#done.at(-1);
    const carriesOn = TYPING.includes(kind) && last?.kind == kind && this.#undone.length == 0
      && last.after.start == before.start && last.after.end == before.end && change.inserted != " ";
    if (carriesOn) {
      last.changes.push(change);
      last.after = after;
    } else {
      this.#done.push({ changes: [change], kind, before, after });
    }
    if (this.#done.length > MOST_STEPS) this.#done.shift();
    this.#undone = [];
  }

  /** Gives the text and the selection of one step earlier, if there is one. */
  undo(text) {
    const step = this.#done.pop();
    if (!step) return;
    this.#undone.push(step);
    for (const { start, removed, inserted } of step.changes.toReversed()) {
      text = text.slice(0, start) + removed + text.slice(start + inserted.length);
    }
    return { text, selection: step.before };
  }

  redo(text) {
    const step = this.#undone.pop();
    if (!step) return;
    this.#done.push(step);
    for (const { start, removed, inserted } of step.changes) {
      text = text.slice(0, start) + inserted + text.slice(start + removed.length);
    }
    return { text, selection: step.after };
  }
}
