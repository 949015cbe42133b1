// Shows each plugin's settings from docs/editors.md, with this server's address and model in them.

import { byId, element, setText } from "./dom.js";
import { server } from "./server.js";
import { rememberChoice } from "./storage.js";

const EXAMPLE_ADDRESS = "http://localhost:5000";
const EXAMPLE_MODEL = '"Qwen/Qwen2.5-Coder-1.5B"';
// A plugin has a third-level heading, one paragraph and one block of code.
const PLUGIN = /^### (?<name>.+)\n\n(?<where>(?:.+\n)+)\n```\w*\n(?<settings>[^]*?)\n```/gm;

const menu = byId("editor"), copy = byId("copy");

export class Settings {
  #plugins = new Map();
  #model;
  #loading;

  constructor() {
    menu.addEventListener("change", () => this.#draw());
    copy.addEventListener("click", () => {
      // The clipboard API is missing from pages served over plain HTTP to another machine.
      getSelection().selectAllChildren(byId("settings"));
      if (document.execCommand("copy")) copy.textContent = "Copied";
    });
  }

  /** Settings with a wrong key in them would not work, so they cannot be copied. */
  set copyable(isCopyable) {
    copy.disabled = !isCopyable;
  }

  /** Without a model's name, the settings keep the last one. */
  async show(model = this.#model) {
    this.#model = model;
    try {
      await (this.#loading ??= this.#load());
    } catch (error) {
      this.#loading = undefined;
      return setText(byId("where"), error.message);
    }
    this.#draw();
  }

  async #load() {
    const manual = await (await server.call("/playground/editors.md")).text();
    for (const { groups } of manual.replaceAll("\r", "").matchAll(PLUGIN)) {
      this.#plugins.set(groups.name, groups);
      menu.append(new Option(groups.name));
    }
    rememberChoice(menu);
  }

  #draw() {
    const { where, settings } = this.#plugins.get(menu.value);
    byId("where").replaceChildren(...prose(where));
    setText(byId("settings"), filledIn(settings, this.#model));
    copy.textContent = "Copy";
  }
}

/** Keeps a paragraph's code spans, and the words of its links. */
function prose(markdown) {
  const parts = markdown.replace(/\[(.*?)\]\(.*?\)/g, "$1").split("`");
  return parts.map((part, index) => index % 2 ? element("code", { textContent: part }) : part);
}

function filledIn(settings, model) {
  const { protocol, hostname, port, origin } = location;
  // twinny asks for an address in parts.
  const parts = {
    "Protocol": () => protocol.slice(0, -1),
    "Hostname": () => hostname,
    "Port": () => port || (protocol == "https:" ? 443 : 80),
    "API path": path => server.address.slice(origin.length) + path,
  };
  return settings
    .replace(/^([\w ]+)(: +)(.*)/gm, (_, name, gap, value) => name + gap + (parts[name]?.(value) ?? value))
    .replaceAll(EXAMPLE_ADDRESS, () => server.address)
    .replaceAll(EXAMPLE_MODEL, example => model ? JSON.stringify(model) : example);
}
