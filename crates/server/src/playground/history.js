// One file's undo history. Chromium has a single history for all of a page's text areas, so its own
// undo would change a file that is not shown.

const MAX_STEPS = 500;
// Consecutive edits of one of these kinds are undone a word at a time.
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

  get canUndo() {
    return this.#done.length > 0;
  }

  get canRedo() {
    return this.#undone.length > 0;
  }

  /** Records that the whole of `file`'s text is replaced by `text`. */
  addReplacement(file, text) {
    this.add({ start: 0, removed: file.text, inserted: text }, undefined, file.selection, file.selection);
  }

  /** `kind` is the input event's type, and `before` and `after` are selections. */
  add(change, kind, before, after) {
    const last = this.#done.at(-1);
    const continuesWord = TYPING.includes(kind) && last?.kind == kind
      && last.after.start == before.start && last.after.end == before.end && change.inserted != " ";
    // The browser reports a drag and drop as a deletion and then an insertion.
    const completesDrag = kind == "insertFromDrop" && last?.kind == "deleteByDrag";
    if ((continuesWord || completesDrag) && !this.canRedo) {
      last.changes.push(change);
      Object.assign(last, { kind, after });
    } else {
      this.#done.push({ changes: [change], kind, before, after });
    }
    if (this.#done.length > MAX_STEPS) this.#done.shift();
    this.#undone = [];
  }

  /** Returns the text and the selection from before the last step, if there is one. */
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
