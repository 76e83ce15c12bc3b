// Which cells to run again, so that the kernel no longer holds what an edit has made stale.
/** @import { Store } from "./store.js" */
/** @import { Notebook, SourceName } from "./types.js" */
import { button, fill, h, prose } from "./dom.js";
import { cellById, placeCursor, textOf } from "./notebook.js";

/** The cells to run once these sources are edited, in order.
 * @param {Store} store @param {number[]} sources */
function cellsToRun(store, sources) {
  const known = store.reruns[store.scene.finding] ?? {};
  const lists = sources.map((source) => known[source] ?? []);
  /** @type {SourceName[]} */
  const merged = [];
  for (const list of lists) {
    // Each list is in order, so a new cell goes before the next one that is there already.
    let place = merged.length;
    for (const cell of [...list].reverse()) {
      const index = merged.findIndex(({ label }) => label === cell.label);
      if (index < 0) merged.splice(place, 0, cell);
      else place = index;
    }
  }
  return merged;
}

/** What to do after an edit of these sources.
 * @param {Store} store @param {number[]} sources @param {Notebook | null} notebook */
export function nextSteps(store, sources, notebook) {
  const cells = cellsToRun(store, sources);
  if (!cells.length) return ["Run it again, and then the cells that use what it defines."];
  return cells.length === 1 ? ["Run it again."] : inOrder(cells, notebook);
}

/** @param {SourceName[]} cells @param {Notebook | null} notebook */
function inOrder(cells, notebook) {
  const links = cells.slice(0, -1).flatMap((source) => {
    const cell = notebook && cellById(notebook, source);
    if (!cell) return [source.label, ", "];
    const count = cell.model.executionCount;
    const go = () => placeCursor(notebook, cell, 1);
    return [button({ class: "im-link" }, go, count ? `In[${count}]` : source.label), ", "];
  });
  return ["Run again, in this order: ", ...links, "and then this cell."];
}

/** Less the first ones, where they have run in their turn since the check.
 * @param {SourceName[]} cells @param {Notebook} notebook */
function stillToRun(cells, notebook) {
  let latest = Number(cells.at(-1)?.label.match(/\d+/)?.[0]);
  const first = cells.findIndex((source) => {
    const count = cellById(notebook, source)?.model.executionCount ?? 0;
    if (count <= latest) return true;
    latest = count;
    return false;
  });
  return first < 0 ? [] : cells.slice(first);
}

/** Says that a finding comes from an older run of a cell, or from a cell that has been edited. */
export class StaleNotice {
  element = h("p", { class: "im-notice", "data-stale": "", role: "status" });
  /** @type {Notebook | null} */
  #notebook = null;
  #refresh = () => void this.#draw().catch(() => undefined);

  /** @param {Store} store */
  constructor(store) {
    this.store = store;
    store.watch(["finding", "cells"], this.#refresh);
  }

  /** The kernel hears of an edit only when the cell runs, so the notebook is asked. */
  async follow() {
    const notebook = await this.store.backend.notebook();
    if (this.#notebook) return;
    this.#notebook = notebook;
    notebook?.model?.contentChanged.connect(this.store.cellsChanged);
    this.store.cellsChanged();
  }

  dispose() {
    this.#notebook?.model?.contentChanged.disconnect(this.store.cellsChanged);
  }

  async #draw() {
    const [notebook, olderRun] = [this.#notebook, this.store.finding?.olderRun];
    const edited = notebook ? await this.#edited(notebook) : [];
    const cells = notebook ? stillToRun(cellsToRun(this.store, edited), notebook) : [];
    const labels = edited.map((source) => this.store.summary.sources[source].label).join(" and ");
    const said = h("span");
    if (olderRun) fill(said, ...prose(olderRun));
    else if (cells.length > 1)
      fill(said, `This report is from before the edit of ${labels}. `, ...inOrder(cells, notebook));
    // Every key that is typed in the notebook leads here, and a screen reader would repeat it.
    if (said.textContent !== this.element.textContent) fill(this.element, ...said.childNodes);
  }

  /** @param {Notebook} notebook */
  async #edited(notebook) {
    const { store } = this;
    const edited = [];
    for (const source of Object.keys(store.reruns[store.scene.finding] ?? {}).map(Number)) {
      const cell = cellById(notebook, store.summary.sources[source]);
      if (cell && !(await store.listings.isAsChecked(source, textOf(cell)))) edited.push(source);
    }
    return edited;
  }
}
