// Compares a cell as it was checked with the cell as it is now.
/** @import { Replacement } from "./types.js" */

/** @param {string} text */
export function linesOf(text) {
  return text.trimEnd().split(/\r?\n/);
}

/** @template Line @param {Line[]} lines @param {Replacement[]} edits */
export function withEdits(lines, edits) {
  /** @type {(Line | string)[]} */
  const edited = [...lines];
  for (const { start, end, lines: added } of [...edits].sort((a, b) => b.start - a.start))
    edited.splice(start, end - start, ...added);
  return edited;
}

/** What the lines from the first edit to the last become.
 * @param {(string | null)[]} lines null where one is left out @param {Replacement[]} edits in order */
export function editedStretch(lines, edits) {
  const [first, last] = [edits[0], edits[edits.length - 1]];
  const stretch = withEdits(lines.slice(0, last.end), edits).slice(first.start);
  return stretch
    .filter((line, index) => line !== null || stretch[index - 1] !== null)
    .map((line) => line ?? "<your own lines, which stay as they are>");
}

/** @param {Replacement} one @param {Replacement} other */
export function isSameEdit(one, other) {
  return JSON.stringify(one) === JSON.stringify(other);
}

/** @param {Replacement} one @param {Replacement} other */
export function overlap(one, other) {
  return one.start === other.start || (one.start < other.end && other.start < one.end);
}

/**
 * Which of these edits turn the one text into the other. Null if they do not account for it all.
 * @param {string[]} before @param {string[]} now @param {Replacement[]} candidates
 * @returns {Replacement[] | null}
 */
export function editsMade(before, now, candidates) {
  /** Ways to have read `old` lines of the one and `index` of the other. */
  const waiting = [{ old: 0, index: 0, made: /** @type {Replacement[]} */ ([]) }];
  const seen = new Set();
  for (const { old, index, made } of waiting) {
    if (seen.has(`${old} ${index}`)) continue;
    seen.add(`${old} ${index}`);
    if (old >= before.length && index === now.length) return made;
    if (old < before.length && before[old] === now[index])
      waiting.push({ old: old + 1, index: index + 1, made });
    for (const edit of candidates) {
      if (edit.start === old && edit.lines.every((text, at) => text === now[index + at]))
        waiting.push({ old: edit.end, index: index + edit.lines.length, made: [...made, edit] });
    }
  }
  return null;
}
