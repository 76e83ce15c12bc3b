// Follows the lines of a cell through the user's own edits.
/** @import { Replacement } from "./types.js" */

const MOST_PAIRS = 4_000_000; // of lines to compare. Beyond it, the middle counts as one change

/**
 * The stretches of `before` that were replaced, by a longest common subsequence of the lines.
 * @param {string[]} before @param {string[]} now @returns {Replacement[]}
 */
export function changesBetween(before, now) {
  const shorter = Math.min(before.length, now.length);
  let [head, tail] = [0, 0];
  while (head < shorter && before[head] === now[head]) head++;
  while (head + tail < shorter && before.at(-1 - tail) === now.at(-1 - tail)) tail++;
  const [old, fresh] = [before, now].map((lines) => lines.slice(head, lines.length - tail));
  const pairs = old.length * fresh.length > MOST_PAIRS ? [] : commonLines(old, fresh);
  const changes = [];
  let [start, first] = [0, 0];
  for (const [end, last] of [...pairs, [old.length, fresh.length]]) {
    if (end > start || last > first)
      changes.push({ start: head + start, end: head + end, lines: fresh.slice(first, last) });
    [start, first] = [end + 1, last + 1];
  }
  return changes;
}

/** @param {string[]} old @param {string[]} fresh @returns {number[][]} the indices of each pair */
function commonLines(old, fresh) {
  const longest = [...old, ""].map(() => new Uint16Array(fresh.length + 1));
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = fresh.length - 1; j >= 0; j--) {
      const skipped = Math.max(longest[i + 1][j], longest[i][j + 1]);
      longest[i][j] = old[i] === fresh[j] ? longest[i + 1][j + 1] + 1 : skipped;
    }
  }
  const pairs = [];
  for (let [i, j] = [0, 0]; i < old.length && j < fresh.length; ) {
    if (old[i] === fresh[j]) pairs.push([i++, j++]);
    else if (longest[i + 1][j] >= longest[i][j + 1]) i++;
    else j++;
  }
  return pairs;
}

/** How far the changes above an index have moved it.
 * @param {Replacement[]} changes @param {number} index */
export function shiftAt(changes, index) {
  const above = changes.filter(({ end }) => end <= index);
  return above.reduce((sum, { start, end, lines }) => sum + lines.length - (end - start), 0);
}

/**
 * Where a line is now. Indentation and a comment after it make no other line of it.
 * @param {string[]} before @param {string[]} now @param {number} line from 1
 * @returns {{ line: number, fate: "kept" | "edited" | "removed" }}
 */
export function followLine(before, now, line) {
  const [old, fresh] = [before, now].map((lines) => lines.map(codeOf));
  const [changes, index] = [changesBetween(old, fresh), line - 1];
  const change = changes.find(({ start, end }) => start <= index && index < end);
  if (!change) return { line: line + shiftAt(changes, index), fate: "kept" };
  // A diff shows a move as a removal. Only a line that has no twin can be known elsewhere.
  /** @param {string[]} lines */
  const hasOnce = (lines) => lines.filter((text) => text === old[index]).length === 1;
  if (hasOnce(old) && hasOnce(fresh)) return { line: fresh.indexOf(old[index]) + 1, fate: "kept" };
  const first = change.start + shiftAt(changes, change.start) + 1;
  if (!change.lines.length) return { line: Math.min(first, now.length), fate: "removed" };
  const likeness = change.lines.map((text) => wordsInCommon(text, old[index]));
  return { line: first + likeness.indexOf(Math.max(...likeness)), fate: "edited" };
}

/** @param {string} line */
function codeOf(line) {
  return line.trim().replace(/\s+#[^"']*$/, "");
}

/** @param {string} one @param {string} other */
function wordsInCommon(one, other) {
  const words = new Set(other.match(/\w+/g));
  return [...new Set(one.match(/\w+/g))].filter((word) => words.has(word)).length;
}
