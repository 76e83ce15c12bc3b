// All that reaches into JupyterLab's notebook. Its widgets, unlike its page, have every cell:
// one that is collapsed or off the screen has no editor in the page.
/** @import { Cell, LuminoWidget, Model, Notebook, SourceName } from "./types.js" */
import { changesBetween } from "./diff.js";
import { linesOf } from "./edits.js";

/**
 * The notebook in which this element is an output, or null in any other front end.
 * @param {Model} model @param {HTMLElement} element @returns {Promise<Notebook | null>}
 */
export async function notebookAround(model, element) {
  try {
    const whole = await model.widget_manager.get_model(model.get("opening").modelId);
    const views = await Promise.all(Object.values(whole.views));
    const view = views.find(({ el }) => el.contains(element));
    /** @type {LuminoWidget | null | undefined} */
    let widget = view?.luminoWidget ?? view?.pWidget;
    while (widget && !("activeCellIndex" in widget && "scrollToItem" in widget))
      widget = widget.parent;
    return /** @type {Notebook | undefined} */ (widget) ?? null;
  } catch {
    return null; // not every host gives a widget its manager
  }
}

/** @param {Cell} cell */
export function textOf(cell) {
  return cell.model.sharedModel.getSource();
}

/** @param {Notebook} notebook @param {SourceName} source */
export function cellById(notebook, { cellId }) {
  return notebook.widgets.find(({ model }) => model.id === cellId);
}

/** The present texts of the cells that could be this one.
 * @param {Notebook} notebook @param {SourceName} source */
export function textsFor(notebook, { cellId }) {
  return notebook.widgets.filter(({ model }) => !cellId || model.id === cellId).map(textOf);
}

/**
 * The cell that was checked, whatever its text is now. Throws, with the reason, if there is none.
 * @param {Notebook} notebook @param {SourceName} source
 * @param {(text: string) => boolean} isItsText how to know a cell that has no id
 */
export function findCell(notebook, source, isItsText) {
  const { label, cellId } = source;
  const found = notebook.widgets.filter((cell) =>
    // Where the id is known, a twin with the same text cannot stand in for the cell.
    cellId ? cell.model.id === cellId : cell.model.type === "code" && isItsText(textOf(cell)),
  );
  if (found.length === 1) return found[0];
  if (found.length)
    throw new Error(`Several cells have the text of ${label}, so it is shown here.`);
  const fate = cellId ? "deleted" : "edited or deleted";
  throw new Error(
    `${label} has been ${fate} since this check. The source pane shows it as it was.`,
  );
}

/**
 * A merge gives a cell with a new id. It has the checked lines and more, unlike a twin.
 * @param {Notebook} notebook @param {SourceName} source @param {string[]} checked
 */
export function mergedCell(notebook, source, checked) {
  if (!source.cellId || cellById(notebook, source)) return undefined;
  const holders = notebook.widgets.filter((cell) => {
    const lines = linesOf(textOf(cell));
    const lost = changesBetween(checked, lines).reduce(
      (sum, { start, end }) => sum + end - start,
      0,
    );
    return cell.model.type === "code" && lines.length > checked.length && lost < checked.length / 4;
  });
  return holders.length === 1 ? holders[0] : undefined;
}

/** Open a cell that is collapsed, or that lies under a collapsed heading.
 * @param {Notebook} notebook @param {Cell} cell */
export function uncover(notebook, cell) {
  let level = Infinity;
  for (const above of notebook.widgets.slice(0, notebook.widgets.indexOf(cell)).reverse()) {
    const own = above.headingInfo?.level ?? 0;
    if (own < 1 || own >= level) continue;
    level = own;
    if (above.headingCollapsed) above.headingCollapsed = false;
  }
  cell.inputHidden = false;
}

/** @param {Notebook} notebook @param {Cell} cell @param {number} line */
export async function placeCursor(notebook, cell, line) {
  uncover(notebook, cell);
  const index = notebook.widgets.indexOf(cell);
  notebook.deselectAll();
  notebook.activeCellIndex = index;
  await notebook.scrollToItem(index, "start").catch(() => undefined);
  await cell.ready;
  const position = {
    line: line - 1,
    column: Math.max(textOf(cell).split("\n")[line - 1].search(/\S/), 0),
  };
  notebook.mode = "edit";
  cell.editor?.setCursorPosition(position);
  cell.editor?.focus();
  cell.editor?.revealPosition(position);
}

/** One change, of just the lines that differ, so that one undo takes it back.
 * @param {Cell} cell @param {string[]} after */
export function replaceLines(cell, after) {
  const before = textOf(cell).trimEnd().split("\n");
  let [head, tail] = [0, 0];
  const shorter = Math.min(before.length, after.length);
  while (head < shorter - 1 && before[head] === after[head]) head++;
  while (head + tail < shorter - 1 && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  const from = before.slice(0, head).reduce((sum, text) => sum + text.length + 1, 0);
  const to = from + before.slice(head, before.length - tail).join("\n").length;
  cell.model.sharedModel.updateSource(from, to, after.slice(head, after.length - tail).join("\n"));
}
