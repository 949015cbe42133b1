// What the browser keeps across reloads. It may be full, or turned off.

const PREFIX = "wingbeat:";

export function recall(name) {
  try {
    return localStorage.getItem(PREFIX + name);
  } catch {
    return null;
  }
}

/** Returns whether the text was stored. */
export function keep(name, text) {
  try {
    localStorage.setItem(PREFIX + name, text);
    return true;
  } catch {
    return false;
  }
}

/** Calls back with the new text when another browser tab stores it. */
export function watch(name, changed) {
  addEventListener("storage", ({ key, newValue }) => {
    if (key == PREFIX + name && newValue !== null) changed(newValue);
  });
}

/** Restores a menu's last choice, and stores each new one. */
export function rememberChoice(menu) {
  const last = recall(menu.id);
  if ([...menu.options].some(option => option.value == last)) menu.value = last;
  menu.addEventListener("change", () => keep(menu.id, menu.value));
}
