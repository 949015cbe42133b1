// Draws the lines in view with the suggestion among them, and knows where each character is.
// Lines are counted in the file and rows on the screen, where a suggestion adds rows after the caret.

import { byId, element } from "./dom.js";
import { runs } from "./highlight.js";

// This many rows are drawn beyond each edge, so that scrolling shows no gap.
const EXTRA_ROWS = 12;
const SIDE_MARGIN = 24;

const [scroller, area, input, gutter, shown, ghost] =
  ["scroller", "text", "code", "gutter", "shown", "ghost"].map(byId);
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
// Zoom rounds a row's height, and over a long file that adds up.
const rowHeight = () => byId("ruler").getBoundingClientRect().height;

export class View {
  #text = "";
  /** Each line's offset, and then one past the end of the text. */
  #lineStarts = [0, 1];
  #caret = 0;
  #caretLine = 0;
  #suggestion = "";
  #addedRows = 0;
  /** The room below the text never shrinks, or the text would jump as suggestions come and go. */
  #spareRows = 1;
  #drawn = { first: 0, end: 0, pieces: [] };

  constructor() {
    scroller.addEventListener("scroll", () => this.#draw());
    new ResizeObserver(() => {
      this.#draw();
      // A phone's keyboard takes room from the editor as it opens.
      if (document.activeElement == input) this.reveal();
    }).observe(scroller, { box: "border-box" });
  }

  /** Forgets the room that the last file needed. */
  reset() {
    this.#spareRows = 1;
    area.style.minWidth = "";
    scroller.scrollTo(0, 0);
  }

  show(text, caret, suggestion) {
    if (text != this.#text) this.#lineStarts = lineStarts(text);
    this.#text = text;
    this.#caret = caret;
    this.#caretLine = this.#lineStarts.findLastIndex(start => start <= caret);
    this.#suggestion = suggestion;
    this.#addedRows = suggestion.split("\n").length - 1;
    this.#spareRows = Math.max(this.#spareRows, this.#addedRows + 1);
    this.#draw();
  }

  get caretIsInView() {
    const height = rowHeight(), top = this.#caretLine * height;
    return top + height > scroller.scrollTop && top < scroller.scrollTop + scroller.clientHeight;
  }

  /** Scrolls to the caret, and to as much of the suggestion as fits with it. */
  reveal() {
    const height = rowHeight(), top = this.#caretLine * height;
    const bottom = top + (this.#addedRows + 2) * height;
    scroller.scrollTop = Math.min(top, Math.max(scroller.scrollTop, bottom - scroller.clientHeight));
    if (this.#caretLine < this.#drawn.first || this.#caretLine >= this.#drawn.end) this.#draw();

    const origin = area.getBoundingClientRect().left, width = scroller.clientWidth - gutter.offsetWidth;
    const caret = ghost.getClientRects()[0].left - origin;
    const right = Math.min(ghost.getBoundingClientRect().right - origin, caret + width / 2);
    const least = right + SIDE_MARGIN - width;
    scroller.scrollLeft = least > 0 ? Math.min(caret - SIDE_MARGIN, Math.max(scroller.scrollLeft, least)) : 0;
  }

  /** Scrolls a page up (-1) or down (1), and returns the offset that is a page away from the caret. */
  scrollPage(sign) {
    this.reveal();
    const height = rowHeight(), x = ghost.getClientRects()[0].left;
    const rows = sign * Math.max(1, Math.floor(scroller.clientHeight / height) - 1);
    scroller.scrollTop += rows * height;
    this.#draw();
    const line = this.#caretLine + rows;
    return line < 0 ? 0 : this.offsetAt(x, area.getBoundingClientRect().top + (line + 0.5) * height);
  }

  /** The offset in the text that is drawn nearest to a point of the window. */
  offsetAt(x, y) {
    const row = Math.floor((y - area.getBoundingClientRect().top) / rowHeight());
    const rowsBelowCaret = row - this.#caretLine;
    const unclamped = row - clamp(rowsBelowCaret, 0, this.#addedRows);
    if (unclamped >= this.#lineCount) return this.#text.length;
    const line = clamp(unclamped, this.#drawn.first, this.#drawn.end - 1);
    let start = this.#lineStarts[line], end = this.#lineStarts[line + 1] - 1;
    if (line == this.#caretLine) {
      if (rowsBelowCaret > 0) start = this.#caret;
      if (rowsBelowCaret < this.#addedRows) end = this.#caret;
    }
    for (const { index } of new Intl.Segmenter().segment(this.#text.slice(start, end))) {
      const { left, right } = this.#boxOf(start + index);
      if (x < (left + right) / 2) return start + index;
    }
    return end;
  }

  get #lineCount() {
    return this.#lineStarts.length - 1;
  }

  #boxOf(offset) {
    const { node, start } = this.#drawn.pieces.findLast(piece => piece.start <= offset);
    const range = new Range();
    range.setStart(node, offset - start);
    range.setEnd(node, offset - start + 1);
    return range.getBoundingClientRect();
  }

  #draw() {
    const height = rowHeight();
    // The text area must never scroll by itself, or it would no longer line up with the drawn text.
    area.style.minHeight = `${(this.#lineCount + this.#spareRows) * height}px`;
    if (input.scrollWidth > input.clientWidth) area.style.minWidth = `${input.scrollWidth + SIDE_MARGIN}px`;
    input.scrollTo(0, 0);

    const topRow = Math.floor(scroller.scrollTop / height);
    const bottomRow = topRow + Math.ceil(scroller.clientHeight / height);
    const first = clamp(topRow - EXTRA_ROWS - this.#addedRows, 0, this.#lineCount - 1);
    const end = clamp(bottomRow + EXTRA_ROWS, first + 1, this.#lineCount);
    const skippedRows = first + (this.#caretLine < first ? this.#addedRows : 0);
    shown.style.top = gutter.style.paddingTop = `${skippedRows * height}px`;
    this.#drawn = { first, end, pieces: [] };
    this.#drawText();
    this.#drawNumbers();
  }

  #drawText() {
    const { first, end, pieces } = this.#drawn;
    const before = new DocumentFragment(), after = new DocumentFragment();
    const add = (side, start, stop, className) => {
      if (start >= stop) return;
      const node = new Text(this.#text.slice(start, stop));
      pieces.push({ node, start });
      (className ? side.appendChild(element("span", { className })) : side).append(node);
    };
    for (const run of runs(this.#text, this.#lineStarts[first], this.#lineStarts[end] - 1)) {
      add(before, run.start, Math.min(run.end, this.#caret), run.kind);
      add(after, Math.max(run.start, this.#caret), run.end, run.kind);
    }
    // Without a last line end, an empty last line would have no box to find the caret in.
    after.append("\n");
    byId("before").replaceChildren(before);
    byId("after").replaceChildren(after);
    ghost.textContent = first <= this.#caretLine && this.#caretLine < end ? this.#suggestion : "";
  }

  #drawNumbers() {
    let numbers = "";
    for (let line = this.#drawn.first; line < this.#drawn.end; line++) {
      numbers += line + 1 + "\n".repeat(line == this.#caretLine ? 1 + this.#addedRows : 1);
    }
    gutter.textContent = numbers;
  }
}

function lineStarts(text) {
  const starts = [0];
  for (let end = -1; (end = text.indexOf("\n", end + 1)) >= 0;) starts.push(end + 1);
  starts.push(text.length + 1);
  return starts;
}
