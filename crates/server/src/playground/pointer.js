// The editor's buttons, and clicks on and around a suggestion. A tap also arrives as a mouse event.

import { byId } from "./dom.js";

// A movement of fewer pixels than this counts as a click.
const MIN_DRAG = 5;

export function bindPointer(editor) {
  const commands = {
    "ghost": () => editor.accept(),
    "accept": () => editor.accept(),
    "accept-word": () => editor.acceptWord(),
    "dismiss": () => editor.dismiss(),
    "undo": () => editor.undo(),
    "redo": () => editor.redo(),
  };
  for (const [id, command] of Object.entries(commands)) {
    // The editor keeps the focus, so that a phone's keyboard stays open.
    byId(id).addEventListener("mousedown", event => event.preventDefault());
    byId(id).addEventListener("click", () => {
      editor.focus();
      command();
    });
  }
  editor.addEventListener("show", () => {
    for (const button of byId("actions").querySelectorAll("button")) button.disabled = !editor.suggestion;
    byId("undo").disabled = !editor.file.history.canUndo;
    byId("redo").disabled = !editor.file.history.canRedo;
  });
  // Text is dropped by the text area's layout, which has no suggestion in it.
  editor.input.addEventListener("dragenter", () => editor.dismiss());
  editor.input.addEventListener("mousedown", event => {
    if (editor.suggestion && event.button == 0) selectAsDrawn(editor, event);
    else editor.dismiss();
  });
}

/** A suggestion shifts the drawn text but not the text area's, so a click is placed by the drawn text. */
function selectAsDrawn(editor, press) {
  press.preventDefault();
  const offsetOf = event => editor.view.offsetAt(event.clientX, event.clientY);
  const pressed = offsetOf(press), anchor = press.shiftKey ? editor.file.selection.start : pressed;
  editor.focus();
  editor.select(anchor, pressed);
  editor.dismiss();

  const drag = new AbortController();
  addEventListener("mouseup", () => drag.abort(), { signal: drag.signal });
  addEventListener("mousemove", event => {
    const distance = Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY);
    editor.select(anchor, distance < MIN_DRAG ? pressed : offsetOf(event));
  }, { signal: drag.signal });
}
