// Connects the page's modules.

import { Editor } from "./editor.js";
import { openFiles } from "./files.js";
import { bindKeyboard } from "./keyboard.js";
import { bindPointer } from "./pointer.js";
import { Settings } from "./settings.js";
import { Status } from "./status.js";
import { Suggestions } from "./suggestions.js";

const editor = new Editor();
const status = new Status();
const settings = new Settings();
const suggestions = new Suggestions(editor, status);

bindKeyboard(editor);
bindPointer(editor);
openFiles(editor, () => suggestions.renew());
status.addEventListener("change", () => {
  settings.show(status.model);
  suggestions.renew();
});
status.addEventListener("key", () => settings.copyable = status.keyIsUsable);
// The editor gets the focus only once no key is needed, or a key could be typed into a file.
status.addEventListener("admitted", () => {
  if (document.activeElement.matches("body, #key-form *")) editor.focus();
});
settings.show();
status.check();
