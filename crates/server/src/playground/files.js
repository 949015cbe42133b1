// The files, their tabs, and their life across reloads.

import { byId, element } from "./dom.js";
import { caretAt } from "./editor.js";
import { History } from "./history.js";
import { SAMPLES } from "./samples.js";
import { keep, recall, watch } from "./storage.js";

/** Opens the file that was open last. `opened` is called for it, and for each one after. */
export function openFiles(editor, opened) {
  const files = Object.keys(SAMPLES).map(recallFile);
  const unsaved = new Set();

  function open(file) {
    editor.open(file);
    for (const tab of byId("files").children) tab.ariaPressed = tab.textContent == file.name;
    keep("open", file.name);
    editor.focus();
    opened();
  }

  for (const file of files) {
    byId("files").append(element("button", { textContent: file.name, onclick: () => open(file) }));
    // A tab that kept its older text would write that over the other tab's edits.
    watch(`text:${file.name}`, text => {
      const change = { start: 0, removed: file.text, inserted: text };
      file.history.add(change, undefined, file.selection, file.selection);
      file.text = text;
      if (file == editor.file) editor.open(file);
    });
  }
  editor.addEventListener("edit", () => {
    const { name, text } = editor.file;
    if (keep(`text:${name}`, text)) unsaved.delete(name);
    else unsaved.add(name);
    byId("unsaved").hidden = unsaved.size == 0;
  });
  addEventListener("pagehide", () => {
    for (const { name, selection } of files) keep(`caret:${name}`, selection.end);
  });
  byId("reset").addEventListener("click", () => {
    editor.focus();
    editor.replace(0, editor.file.text.length, SAMPLES[editor.file.name]);
  });
  open(files.find(file => file.name == recall("open")) ?? files[0]);
}

function recallFile(name) {
  const text = recall(`text:${name}`) ?? SAMPLES[name];
  const selection = caretAt(Number(recall(`caret:${name}`) ?? text.length));
  return { name, text, selection, history: new History() };
}
