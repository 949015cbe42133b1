// Enter, Tab and Shift+Tab, which follow the file's own indentation.

const lineStart = (text, offset) => text.slice(0, offset).lastIndexOf("\n") + 1;

// After lines are shifted, the file's indent unit may no longer be detectable, so it is remembered.
let lastShift = {};

export function indentUnit(text) {
  return text == lastShift.text ? lastShift.unit : text.match(/^(\t| {2}| {4})\S/m)?.[1] ?? "    ";
}

export function breakLine(editor) {
  const { text, selection: { start } } = editor.file;
  const line = text.slice(lineStart(text, start), start);
  editor.insert("\n" + line.match(/^[ \t]*/)[0] + (/[:{[(]$/.test(line) ? indentUnit(text) : ""));
}

export function indent(editor) {
  shiftLines(editor, (line, unit) => line && unit + line);
}

export function outdent(editor) {
  shiftLines(editor, (line, unit) => line.replace(unit == "  " ? /^(\t| {1,2})/ : /^(\t| {1,4})/, ""));
}

/** Changes the start of each selected line, and keeps the same text selected. */
function shiftLines(editor, shift) {
  const { text, selection: { start, end, direction } } = editor.file;
  const unit = indentUnit(text), from = lineStart(text, start);
  // A selection that ends at a line's start does not include that line.
  const to = (text + "\n").indexOf("\n", Math.max(start, end - 1));
  const lines = text.slice(from, to).split("\n"), shifted = lines.map(line => shift(line, unit));
  const block = shifted.join("\n");
  const newStart = start == from ? from : Math.max(from, start + shifted[0].length - lines[0].length);
  const newEnd = Math.max(newStart, end + block.length - (to - from));
  editor.replace(from, to, block, { start: newStart, end: newEnd, direction });
  lastShift = { text: editor.file.text, unit };
}
