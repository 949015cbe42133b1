// Joins the page's parts.

import { byId } from "./dom.js";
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
  if (status.model && document.activeElement == byId("key")) editor.focus();
});
settings.show();
status.check();
