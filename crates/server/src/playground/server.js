// Calls the server, and puts each way of failing into plain words.

const [, prefix, pathKey = ""] = location.pathname.match(/^(.*?)(?:\/key\/([^/]+))?\/*$/);
const root = location.origin + prefix;

/** The server is down, or refuses this page, so no request can succeed. */
export class Unavailable extends Error {}

export class KeyRefused extends Unavailable {}

export const server = {
  // As on the server, a percent sign that begins no escape stands for itself.
  key: pathKey.replace(/%([0-9a-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16))),

  /** A key that is not valid in a header cannot be the right one, and is not sent. */
  get usableKey() {
    return /^[!-~]+$/.test(this.key) ? this.key : "";
  },

  /** The address for a plugin, with the key in it, safe between any language's quotes. */
  get address() {
    const escape = character => "%" + character.charCodeAt(0).toString(16).toUpperCase();
    return this.usableKey ? `${root}/key/${this.usableKey.replace(/[^\w.-]/g, escape)}` : root;
  },

  async get(path, signal) {
    return (await this.call(path, { signal })).json().catch(explain);
  },

  /** Yields each event of a streamed answer. */
  async *stream(path, body, signal) {
    const response = await this.call(path, { method: "POST", body: JSON.stringify(body), signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let pending = "", read; !(read = await reader.read().catch(explain)).done;) {
      const parts = (pending + read.value).split("\n\n");
      pending = parts.pop();
      for (const part of parts) {
        if (part == "data: [DONE]") return;
        const event = JSON.parse(part.slice("data: ".length));
        if (event.error) throw new Error(event.error.message);
        yield event;
      }
    }
    throw new Error("The answer was cut short");
  },

  async call(path, options) {
    const headers = { "Content-Type": "application/json" };
    if (this.usableKey) headers.Authorization = `Bearer ${this.usableKey}`;
    const response = await fetch(root + path, { headers, cache: "no-store", ...options }).catch(explain);
    if (response.ok) return response;
    if (response.status == 401) {
      throw new KeyRefused(this.key ? "That key is wrong" : "Enter this server's API key");
    }
    // A proxy in front of the server has error pages of its own.
    const message = (await response.json().catch(() => null))?.error?.message;
    throw new Error(message ?? `The server answered with error ${response.status}`);
  },
};

function explain({ name }) {
  if (name == "TimeoutError") throw new Unavailable("The server is not answering");
  if (name == "SyntaxError") throw new Unavailable("Something other than Wingbeat answers here");
  throw new Unavailable("The server cannot be reached");
}
