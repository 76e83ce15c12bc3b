// How well a search entry matches what was typed.
/** @import { Entry } from "./types.js" */

/** The entries that match every word, best first, and otherwise in forward order.
 * @param {Entry[]} entries @param {string} typed */
export function ranked(entries, typed) {
  const words = typed.split(/\s+/).filter(plain);
  if (!words.length) return [];
  return entries
    .map((entry) => ({ entry, scores: words.map((word) => score(entry, word)) }))
    .filter(({ scores }) => scores.every(Boolean))
    .map(({ entry, scores }) => ({ entry, total: scores.reduce((sum, each) => sum + each) }))
    .sort((a, b) => b.total - a.total)
    .map(({ entry }) => entry);
}

/** `h[3]` reads as `h.3`, and `LayerNorm` as `layer_norm` does. @param {string} text */
function plain(text) {
  return text
    .toLowerCase()
    .replace(/[_'"\])]/g, "")
    .replace(/[[(\s=]+/g, ".")
    .replace(/^\.+|\.+$/g, "");
}

/** Whole names beat parts of names. Among either, the nearer to the box itself the better.
 * @param {Entry} entry @param {string} typed one word */
function score({ title, module, classes, hidden }, typed) {
  const word = plain(typed);
  const texts = [title, classes[0] ?? "", module, classes.join(" "), hidden];
  const fields = texts.map(plain);
  for (const [quality, part] of [`.${word}.`, `.${word}`, word].entries()) {
    const field = fields.findIndex((text) => `.${text}.`.includes(part));
    if (field < 0) continue;
    // The spelling settles a tie, so that `mul_` finds the write before every `mul`.
    const spelling = texts[field].includes(typed) ? 0.5 : 0;
    return (3 - quality) * fields.length - field + spelling;
  }
  return 0;
}
