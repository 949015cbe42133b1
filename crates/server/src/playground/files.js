// The files and their tabs. Edits are stored, so that they survive a reload.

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
    opened();
  }

  for (const file of files) {
    const onclick = () => {
      open(file);
      editor.focus();
    };
    byId("files").append(element("button", { textContent: file.name, onclick }));
    // Take over the edits of other browser tabs, or the next edit here would overwrite them.
    watch(`text:${file.name}`, text => {
      file.history.addReplacement(file, text);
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
    const { name, text } = editor.file;
    if (text != SAMPLES[name]) keep(`before-reset:${name}`, text);
    editor.focus();
    editor.replace(0, text.length, SAMPLES[name]);
  });
  open(files.find(file => file.name == recall("open")) ?? files[0]);
}

function recallFile(name) {
  const text = recall(`text:${name}`) ?? SAMPLES[name];
  const selection = caretAt(Number(recall(`caret:${name}`) ?? text.length));
  const history = new History(), beforeReset = recall(`before-reset:${name}`);
  // A phone may reload a tab by itself, so a reset can still be undone after a reload.
  if (text == SAMPLES[name] && beforeReset) history.addReplacement({ text: beforeReset, selection }, text);
  return { name, text, selection, history };
}
