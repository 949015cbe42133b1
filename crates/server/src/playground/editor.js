// The open file's text, selection and suggestion, and every way in which they change.

import { byId } from "./dom.js";
import { difference } from "./history.js";
import { View } from "./view.js";

const MAX_TYPED_LINES = 8;

export const caretAt = offset => ({ start: offset, end: offset, direction: "forward" });

/**
 * Sends `edit` when the text has changed, `move` when the user has left the suggestion without an
 * edit, and `show` when anything was drawn.
 */
export class Editor extends EventTarget {
  input = byId("code");
  view = new View();
  /** It has a `text`, a `selection` and a `history`. */
  file;
  suggestion = "";
  #replacing = false;
  #composing = false;

  constructor() {
    super();
    document.addEventListener("selectionchange", () => this.followSelection());
    this.input.addEventListener("beforeinput", () => this.#replacing || this.followSelection());
    this.input.addEventListener("input", event => this.#replacing || this.#record(event.inputType));
    this.input.addEventListener("compositionstart", () => this.#composing = true);
    this.input.addEventListener("compositionend", () => this.#composing = false);
  }

  open(file) {
    if (this.file) this.followSelection();
    this.file = file;
    this.view.reset();
    this.#load(file);
    this.dismiss();
    this.view.reveal();
  }

  /** Focuses the text area, before a command that comes from a button. */
  focus() {
    // A phone's keyboard treats each word as an IME composition, which must end before the text changes.
    if (this.#composing) this.input.blur();
    this.input.focus({ preventScroll: true });
  }

  /** The browser reports a new selection late, so whatever relies on it calls this first. */
  followSelection() {
    const { start, end } = this.file.selection, now = this.#selection;
    if (now.start == start && now.end == end) return;
    this.file.selection = now;
    this.dismiss();
  }

  select(anchor, caret) {
    const direction = caret < anchor ? "backward" : "forward";
    this.input.setSelectionRange(Math.min(anchor, caret), Math.max(anchor, caret), direction);
    this.followSelection();
  }

  /** Moves the caret a page up (-1) or down (1). The text area cannot, since it never scrolls. */
  movePage(sign, extendsSelection) {
    this.dismiss();
    const { start, end, direction } = this.file.selection, caret = this.view.scrollPage(sign);
    this.select(extendsSelection ? (direction == "backward" ? end : start) : caret, caret);
    this.view.reveal();
  }

  /** Replaces a range of the text, as one undo step. */
  replace(start, end, text, selection = caretAt(start + text.length)) {
    // `insertText` costs a layout for each new line, and `setRangeText` one layout of the whole file.
    this.#selection = { start, end };
    this.#replacing = true;
    const typed = text && text.split("\n").length <= MAX_TYPED_LINES
      && document.activeElement == this.input && document.execCommand("insertText", false, text);
    this.#replacing = false;
    if (!typed) this.input.setRangeText(text, start, end);
    this.#selection = selection;
    this.#record();
  }

  insert(text) {
    this.replace(this.file.selection.start, this.file.selection.end, text);
  }

  undo() {
    this.#restore(this.file.history.undo(this.file.text));
  }

  redo() {
    this.#restore(this.file.history.redo(this.file.text));
  }

  extendSuggestion(text) {
    // Someone who has scrolled away is not pulled back.
    const wasInView = this.view.caretIsInView;
    // A text area turns a carriage return into a line feed, which would shift every offset.
    this.#show(this.suggestion + text.replaceAll("\r", ""));
    if (wasInView) this.view.reveal();
  }

  accept() {
    if (this.suggestion) this.insert(this.suggestion);
  }

  acceptWord() {
    if (this.suggestion) this.insert(this.suggestion.match(/^\s*([\p{L}\p{M}\p{N}_]+|.?)/u)[0]);
  }

  dismiss() {
    this.#show("");
    this.dispatchEvent(new Event("move"));
  }

  get #selection() {
    const { selectionStart, selectionEnd, selectionDirection } = this.input;
    return { start: selectionStart, end: selectionEnd, direction: selectionDirection };
  }

  set #selection({ start, end, direction }) {
    this.input.setSelectionRange(start, end, direction);
  }

  #load({ text, selection }) {
    this.input.value = text;
    this.#selection = selection;
    Object.assign(this.file, { text: this.input.value, selection: this.#selection });
  }

  #restore(state) {
    if (!state) return;
    this.#load(state);
    this.#edited("");
  }

  #record(kind) {
    const { file } = this, text = this.input.value, selection = this.#selection;
    if (text == file.text) return this.followSelection();
    const change = difference(file.text, text, selection.end);
    const follows = !change.removed && change.start == file.selection.end
      && selection.start == change.start + change.inserted.length
      && this.suggestion.startsWith(change.inserted);
    file.history.add(change, kind, file.selection, selection);
    Object.assign(file, { text, selection });
    this.#edited(follows ? this.suggestion.slice(change.inserted.length) : "");
  }

  #edited(suggestion) {
    this.#show(suggestion);
    this.view.reveal();
    this.dispatchEvent(new Event("edit"));
  }

  #show(suggestion) {
    const { text, selection: { start, end, direction } } = this.file;
    this.suggestion = suggestion;
    this.view.show(text, direction == "backward" ? start : end, suggestion);
    this.dispatchEvent(new Event("show"));
  }
}
