// Colours that suit Python, JavaScript and Rust well enough.

const TRIPLE_QUOTE = '"""';
const KEYWORDS = `as async await class const def elif else fn for from function if impl import in let
  match mut new pub return struct try use while with`.split(/\s+/);
const SYNTAX = new RegExp([
  /(?<comment>(?:#|\/\/).*)/.source,
  /(?<string>"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')/.source,
  /\b(?<number>\d[\d._]*)/.source,
  `\\b(?<keyword>${KEYWORDS.join("|")})\\b`,
  /\b(?<call>\w+)(?=\()/.source,
].join("|"), "g");
// A screen of minified code would need tens of thousands of elements.
const MAX_COLOURED_CHARACTERS = 20_000;

/** Splits the text from `start` to `end` into runs, each with a `kind` unless it is plain. */
export function* runs(text, start, end) {
  if (end - start <= MAX_COLOURED_CHARACTERS) {
    const insideString = text.slice(0, start).split(TRIPLE_QUOTE).length % 2 == 0;
    const opening = insideString ? TRIPLE_QUOTE : "";
    const origin = start - opening.length;
    for (const match of (opening + text.slice(start, end)).matchAll(SYNTAX)) {
      const kind = Object.keys(match.groups).find(name => match.groups[name]);
      const plainEnd = Math.max(start, origin + match.index);
      yield { start, end: plainEnd };
      start = origin + match.index + match[0].length;
      yield { start: plainEnd, end: start, kind };
    }
  }
  yield { start, end };
}
