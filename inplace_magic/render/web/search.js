/** @import { Store } from "./store.js" */
/** @import { Entry } from "./types.js" */
import { attempt, fill, h, soft } from "./dom.js";
import { ranked } from "./ranking.js";

const MOST_HITS = 30;
const SEARCH_HINT = "Search ops, modules, classes";

/** Finds boxes, also inside folds, and brings the chosen one out. */
export class Search {
  input = h("input", {
    type: "search",
    role: "combobox",
    placeholder: SEARCH_HINT,
    "aria-label": SEARCH_HINT,
  });
  list = h("div", { class: "im-hits", role: "listbox", tabindex: -1, hidden: "" });
  element = h("div", { class: "im-search" }, this.input, this.list);
  /** @type {Promise<Entry[]> | null} */
  #index = null;
  /** @type {Entry[]} */
  #hits = [];
  #active = 0;
  /** Settles when the list matches what was typed. */
  #searched = Promise.resolve();

  /** @param {Store} store @param {HTMLElement} notice */
  constructor(store, notice) {
    this.store = store;
    this.notice = notice;
    this.list.id = `im-hits-${Math.random().toString(36).slice(2)}`;
    this.input.setAttribute("aria-controls", this.list.id);
    this.input.addEventListener(
      "input",
      () => (this.#searched = attempt(notice, () => this.#search())),
    );
    this.input.addEventListener("keydown", (event) => this.#key(event));
    this.input.addEventListener("blur", () => this.#expand(false));
    this.list.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus
  }

  async #search() {
    this.#index ??= this.store.backend.index();
    const entries = await this.#index.catch((error) => {
      this.#index = null;
      throw error;
    });
    const found = ranked(entries, this.input.value);
    this.#hits = found.slice(0, MOST_HITS);
    const rest = found.length - this.#hits.length;
    const footer = found.length
      ? rest > 0 && `${rest} more. Type more to narrow them down.`
      : "No box matches.";
    fill(
      this.list,
      ...this.#hits.map((hit, index) => this.#option(hit, index)),
      footer && h("p", {}, soft(footer)),
    );
    this.#expand(this.input.value.trim() !== "");
    this.#activate(0);
  }

  /** @param {Entry} hit @param {number} index */
  #option(hit, index) {
    const about = [
      hit.module,
      hit.classes[0],
      hit.place && `line ${hit.place[1]}`,
      hit.count > 1 && `first of ${hit.count}`,
    ];
    const text = [h("b", {}, hit.title), soft(" ", about.filter(Boolean).join(" · "))];
    const option = h("div", { role: "option", id: `${this.list.id}-${index}` }, ...text);
    option.addEventListener("click", () => this.#show(hit));
    return option;
  }

  /** @param {boolean} open */
  #expand(open) {
    this.list.hidden = !open;
    this.input.setAttribute("aria-expanded", String(open));
  }

  /** @param {number} index */
  #activate(index) {
    const options = [...this.list.querySelectorAll('[role="option"]')];
    if (!options[index]) return;
    this.#active = index;
    options.forEach((option, at) => {
      option.setAttribute("aria-selected", String(at === index));
    });
    options[index].scrollIntoView({ block: "nearest" });
    this.input.setAttribute("aria-activedescendant", options[index].id);
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    if (event.key === "Enter") this.#searched.then(() => this.#show(this.#hits[this.#active]));
    else if (event.key === "Escape") this.#expand(false);
    else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      this.#expand(this.#hits.length > 0);
      this.#activate(this.#active + (event.key === "ArrowDown" ? 1 : -1));
    } else return;
    event.preventDefault();
  }

  /** @param {Entry | undefined} hit */
  #show(hit) {
    const { store } = this;
    if (!hit) return;
    this.#expand(false);
    const scope = hit.onPath ? store.scene.scope : "all";
    const node = store.nodeAt(hit.position);
    if (node && !node.folded) return store.spotlight(node);
    attempt(this.notice, async () => {
      await store.open([hit.position, hit.position + 1], scope);
      if (store.node) store.spotlight(store.node);
      if (!store.node?.folded) return;
      if (hit.place) store.selectLine(hit.place);
      throw new Error("That box is inside the selected fold, deeper than this file holds.");
    });
  }
}
