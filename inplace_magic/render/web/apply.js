/** @import { Store } from "./store.js" */
/** @import { Applied, Change, Fix, Notebook, Replacement } from "./types.js" */
import { changesBetween, shiftAt } from "./diff.js";
import { editsMade, isSameEdit, linesOf, overlap, withEdits } from "./edits.js";
import { cellById, findCell, replaceLines, textOf, textsFor, uncover } from "./notebook.js";

/**
 * Edit every cell of the fix, or throw and edit none. Gives nothing if they have it already.
 * @param {Fix} fix @param {Store} store @param {Notebook} notebook
 */
export async function applyFix(fix, store, notebook) {
  const checked = await Promise.all(
    fix.changes.map(({ source }) =>
      store.listings.checkedLines(source, textsFor(notebook, store.summary.sources[source])),
    ),
  );
  const plans = fix.changes.map((change, index) =>
    planChange(fix, change, checked[index], store, notebook),
  );
  const due = plans.filter(({ missing }) => missing);
  return due.map(({ cell, lines }) => {
    const before = linesOf(textOf(cell));
    uncover(notebook, cell);
    replaceLines(cell, lines);
    return { cell, before, after: lines };
  });
}

/** Take an Apply back in every cell, and keep what was typed since. Or throw, and change none.
 * @param {Applied[]} applied */
export function undoFix(applied) {
  const restored = applied.filter(isStillThere).map(({ cell, before, after }) => {
    const now = linesOf(textOf(cell));
    const typed = changesBetween(after, now);
    const back = changesBetween(after, before).map((change) => {
      if (typed.some(({ start, end }) => start < change.end && change.start < end))
        throw new Error("The lines of this fix have been edited since, so nothing was undone.");
      const shift = shiftAt(typed, change.start);
      return { ...change, start: change.start + shift, end: change.end + shift };
    });
    return { cell, lines: withEdits(now, back) };
  });
  for (const { cell, lines } of restored) replaceLines(cell, lines);
}

/** False once the lines that it changed are as they were before. @param {Applied} applied */
export function isStillThere({ cell, before, after }) {
  const since = changesBetween(before, linesOf(textOf(cell)));
  return changesBetween(before, after).some((own) =>
    since.some(
      (change) => isWithin(own, change) || (change.start < own.end && own.start < change.end),
    ),
  );
}

/** @param {Replacement} inner @param {Replacement} outer */
function isWithin(inner, outer) {
  return outer.start <= inner.start && inner.end <= outer.end;
}

/**
 * The cells that differ from what was checked by more than this report's own fixes.
 * @param {Store} store @param {Notebook} notebook
 */
export async function editedByHand(store, notebook) {
  const labels = [];
  for (const [source, name] of store.summary.sources.entries()) {
    const cell = cellById(notebook, name);
    if (!cell || (await store.listings.isAsChecked(source, textOf(cell)))) continue;
    const checked = await store.listings.checkedLines(source, []);
    const edits = everyFix(store).flatMap((fix) => editsIn(fix, source));
    if (!editsMade(checked, linesOf(textOf(cell)), edits)) labels.push(name.label);
  }
  return labels;
}

/** @param {Store} store */
function everyFix(store) {
  return store.summary.findings.flatMap((finding) => finding.fixes);
}

/** @param {Fix} fix @param {number} source */
function editsIn(fix, source) {
  return fix.changes.find((change) => change.source === source)?.edits ?? [];
}

/**
 * A cell may differ from what was checked only by fixes of this report, since any other edit
 * could make this one wrong.
 * @param {Fix} fix @param {Change} change @param {string[]} checked
 * @param {Store} store @param {Notebook} notebook
 */
function planChange(fix, { source, edits }, checked, store, notebook) {
  const name = store.summary.sources[source];
  /** @param {Fix} each */
  const editsOf = (each) => editsIn(each, source);
  const fixes = everyFix(store);
  /** @param {string} text */
  const madeIn = (text) => editsMade(checked, linesOf(text), [...edits, ...fixes.flatMap(editsOf)]);
  const cell = findCell(notebook, name, (text) => madeIn(text) !== null);
  const made = madeIn(textOf(cell));
  if (!made)
    throw new Error(
      `${name.label} has been edited since this check. Run it again for a fix of its new text.`,
    );
  const missing = edits.filter((edit) => !made.some((each) => isSameEdit(each, edit)));
  const others = made.filter((each) => !edits.some((edit) => isSameEdit(each, edit)));
  // Only local fixes of different findings are known to hold together.
  const compatible = fixes
    .filter((each) => each.scope === "local" && !store.finding?.fixes.includes(each))
    .flatMap(editsOf);
  const clash = others.some(
    (other) =>
      fix.scope !== "local" ||
      !compatible.some((each) => isSameEdit(each, other)) ||
      missing.some((edit) => overlap(edit, other)),
  );
  if (missing.length && clash)
    throw new Error(
      `${name.label} has another of these fixes already. Run it again to see what is left, ` +
        "or undo that fix in the cell to use this one.",
    );
  return { cell, missing: missing.length, lines: withEdits(checked, [...made, ...missing]) };
}
