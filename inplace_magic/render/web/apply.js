/** @import { Store } from "./store.js" */
/** @import { Change, Fix, Notebook } from "./types.js" */
import { editsMade, isSameEdit, linesOf, overlap, withEdits } from "./edits.js";
import { findCell, replaceLines, textOf, textsFor, uncover } from "./notebook.js";

/**
 * Edit every cell of the fix, or throw and edit none. False if the cells have the fix already.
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
  for (const { cell, lines } of due) {
    uncover(notebook, cell);
    replaceLines(cell, lines);
  }
  return due.length > 0;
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
  const editsOf = (each) => each.changes.find((change) => change.source === source)?.edits ?? [];
  const fixes = store.summary.findings.flatMap((finding) => finding.fixes);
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
