// What a mouse or a finger does to a suggestion. A tap arrives as a mouse event too.

import { byId } from "./dom.js";

// A hand that moves fewer pixels than this meant to click.
const LEAST_DRAG = 5;

export function bindPointer(editor) {
  const commands = {
    "ghost": () => editor.accept(),
    "accept": () => editor.accept(),
    "accept-word": () => editor.acceptWord(),
    "dismiss": () => editor.dismiss(),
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
  });
  editor.input.addEventListener("mousedown", event => {
    if (editor.suggestion && event.button == 0) selectAsDrawn(editor, event);
    else editor.dismiss();
  });
}

/** A suggestion pushes text aside, which the text area does not know, so it would miss. */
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
    editor.select(anchor, distance < LEAST_DRAG ? pressed : offsetOf(event));
  }, { signal: drag.signal });
}
