// What each key does in the editor.

import { breakLine, indent, indentUnit, outdent } from "./indentation.js";

const MODIFIERS = ["Shift", "Control", "Alt", "Meta"];

export function bindKeyboard(editor) {
  let tabLeaves = false;
  editor.input.addEventListener("keydown", event => {
    if (event.isComposing || MODIFIERS.includes(event.key)) return;
    const leaving = tabLeaves && event.key == "Tab";
    tabLeaves = event.key == "Escape";
    editor.followSelection();
    if (!leaving) perform(event, keyCommand(editor, event));
  });
  for (const type of ["blur", "mousedown", "input"]) {
    editor.input.addEventListener(type, () => tabLeaves = false);
  }

  // A phone's keyboard and the browser's menus send no key events.
  const inputCommands = {
    insertLineBreak: () => breakLine(editor),
    historyUndo: () => editor.undo(),
    historyRedo: () => editor.redo(),
  };
  editor.input.addEventListener("beforeinput", event => {
    if (event.cancelable) perform(event, inputCommands[event.inputType]);
  });
}

function perform(event, command) {
  if (!command) return;
  event.preventDefault();
  command();
}

function keyCommand(editor, event) {
  const commands = {
    "escape": () => editor.dismiss(),
    "tab": () => tab(editor),
    "shift+tab": () => outdent(editor),
    "pageup": () => editor.movePage(-1, false),
    "pagedown": () => editor.movePage(1, false),
    "shift+pageup": () => editor.movePage(-1, true),
    "shift+pagedown": () => editor.movePage(1, true),
    "control+z": () => editor.undo(),
    "control+shift+z": () => editor.redo(),
    "control+y": () => editor.redo(),
    "control+arrowright": editor.suggestion && (() => editor.acceptWord()),
  };
  return commands[chord(event)];
}

function chord({ key = "", code, ctrlKey, metaKey, altKey, shiftKey }) {
  // On a layout without Latin letters, shortcuts use the key's physical position.
  const name = /^[ -~]+$/.test(key) ? key : code?.replace("Key", "");
  const parts = [(ctrlKey || metaKey) && "control", altKey && "alt", shiftKey && "shift", name];
  return parts.filter(Boolean).join("+").toLowerCase();
}

function tab(editor) {
  const { text, selection } = editor.file;
  if (selection.start < selection.end) indent(editor);
  else editor.insert(editor.suggestion || indentUnit(text));
}
