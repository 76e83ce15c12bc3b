/** @import { Store } from "./store.js" */
/** @import { Label, Listing } from "./types.js" */

import { followLine } from "./diff.js";
import { attempt, button, fill, h, notice, prose, step } from "./dom.js";
import { linesOf } from "./edits.js";
import { findCell, mergedCell, placeCursor, textOf, textsFor } from "./notebook.js";

/** One cell or file, with the finding's labels on its lines. */
export class SourcePane {
  notice = notice();
  chooser = h("select", { "aria-label": "Cell or file" });
  opener = button({ class: "im-link im-end", "data-action": "open-in-cell" }, () =>
    this.#openInCell(),
  );
  /** In place of the button, in VS Code, which follows links to its cells and files. */
  link = h("a", { class: "im-link im-end", "data-action": "open-in-editor", hidden: "" });
  lines = h("div", {
    class: "im-listing",
    tabindex: 0,
    role: "group",
    "aria-label": "Source. Arrows select a line.",
  });
  /** The source whose lines are on show. @type {number | null} */
  #shown = null;
  #wanted = 0;

  /** @param {Store} store */
  constructor(store) {
    this.store = store;
    const { sources } = store.summary;
    const heading = h("span", { class: "im-heading" }, "Source");
    const bar = h(
      "div",
      { class: "im-row im-source-bar" },
      heading,
      this.chooser,
      this.opener,
      this.link,
    );
    const none = h("p", { class: "im-source-bar im-soft" }, ...prose(NO_SOURCE));
    this.element = h("div", {}, ...(sources.length ? [bar, this.notice, this.lines] : [none]));
    if (!sources.length) return;
    this.#wanted = Math.max(
      0,
      sources.findIndex(({ library }) => !library),
    );
    fill(
      this.chooser,
      ...sources.map(({ label }, index) => h("option", { value: index }, nameFirst(label))),
    );
    this.chooser.addEventListener("change", () => this.#choose(Number(this.chooser.value)));
    this.lines.addEventListener("keydown", (event) => this.#key(event));
    store.watch(["finding", "listing"], () => (this.#shown = null));
    store.watch(["selection", "listing"], () => attempt(this.notice, () => this.#draw()));
    this.resizes = new ResizeObserver(() => this.#scrollToSelection());
    this.resizes.observe(this.lines);
  }

  /** @param {number} source */
  #choose(source) {
    const label = this.store.finding?.labels.find(({ place }) => place[0] === source);
    const drawn = this.store.scene.nodes
      .flatMap(({ lines }) => lines)
      .find((place) => place[0] === source);
    this.store.selectLine(label?.place ?? drawn ?? [source, 1]);
  }

  async #draw() {
    const { store } = this;
    const source = store.place?.[0] ?? this.#wanted;
    this.#wanted = source;
    if (source !== this.#shown) {
      this.chooser.value = String(source);
      const listing = await this.#listing(source);
      if (source !== this.#wanted) return;
      this.#shown = source;
      this.lines.replaceChildren();
      for (const [index, pieces] of listing.lines.entries()) {
        if (pieces) this.lines.append(this.#row(listing, source, index + 1));
        else if (listing.lines[index - 1] !== null)
          this.lines.append(h("div", { class: "im-soft im-left-out", title: LEFT_OUT }, "⋯"));
      }
    }
    this.#selected()?.removeAttribute("aria-current");
    this.lines
      .querySelector(`[data-line="${store.place?.[1]}"]`)
      ?.setAttribute("aria-current", "true");
    this.#showOpener(source);
    this.#scrollToSelection();
  }

  /** If it fails or is slow, the lines of another source must not stay under its name.
   * @param {number} source */
  async #listing(source) {
    const clear = () => {
      if (source !== this.#wanted) return;
      this.#shown = null;
      this.lines.replaceChildren();
      this.opener.hidden = this.link.hidden = true;
    };
    const slow = setTimeout(clear, 300);
    try {
      return await this.store.listings.atHand(source);
    } catch (error) {
      clear();
      throw error;
    } finally {
      clearTimeout(slow);
    }
  }

  /** @param {number} source */
  #showOpener(source) {
    const { backend, place, summary } = this.store;
    const { cell, editorLink } = summary.sources[source];
    const linked = Boolean(editorLink) && document.body.matches('[class*="vscode-"]');
    const text = `Open line ${place?.[1]} in ${cell ? "cell" : "file"} ↗`;
    this.opener.hidden = !(backend.live && place && cell) || linked;
    this.link.hidden = !(place && linked);
    if (linked) this.link.href = `${editorLink}${place?.[1]}`;
    fill(this.opener, text);
    fill(this.link, text);
  }

  /** @param {Listing} listing @param {number} source @param {number} line */
  #row(listing, source, line) {
    const { store } = this;
    const labels = (store.finding?.labels ?? []).filter(
      ({ place }) => place[0] === source && place[1] === line,
    );
    const main = labels.find(({ role }) => role === "write") ?? labels.at(0);
    const [size, shade] = listing.memory[line] ?? [];
    const pieces = listing.lines[line - 1] ?? [];
    // A wrapped line must not look like a statement of its own.
    const hang = `--im-hang: ${
      Math.max(
        pieces
          .map(([, text]) => text)
          .join("")
          .search(/\S/),
        0,
      ) + 4
    }ch`;
    const row = h(
      "div",
      { "data-line": line, "data-role": main && store.tone(main.role), "data-shade": shade },
      h("span", { class: "im-code", style: hang }, ...codePieces(withIndent(pieces), main)),
      size && h("span", { class: "im-bytes" }, size),
      h(
        "span",
        { class: "im-annotations" },
        ...labels.map(({ role, number, message }) =>
          h(
            "span",
            { class: "im-annotation", "data-role": store.tone(role) },
            step(number),
            ...prose(message),
          ),
        ),
        ...this.#stepsInside(source, line),
        !main && this.#otherFinding(source, line),
      ),
    );
    row.addEventListener("click", () => store.selectLine([source, line]));
    return row;
  }

  /** The steps that happen in another cell or file, in a call that this line makes.
   * @param {number} source @param {number} line */
  #stepsInside(source, line) {
    const { store } = this;
    return (store.finding?.labels ?? []).flatMap(({ role, number, place, stack }) => {
      const caller = stack.filter((frame) => frame.place?.[0] === source).at(-1);
      if (!number || place[0] === source || caller?.place?.[1] !== line) return [];
      const attributes = { class: "im-annotation", "data-role": store.tone(role) };
      return [h("span", attributes, step(number), `in ${store.shortName(place)}`)];
    });
  }

  /** A hint on a line that writes in another finding. @param {number} source @param {number} line */
  #otherFinding(source, line) {
    const other = this.store.summary.findings.find(({ labels }) =>
      labels.some(
        ({ role, place }) => role === "write" && place[0] === source && place[1] === line,
      ),
    );
    const text = other?.severity === "error" ? "✕ another error" : `▲ ${other?.severity}`;
    return other && h("span", { class: "im-annotation", "data-role": other.severity }, text);
  }

  #selected() {
    return this.lines.querySelector(/** @type {"div"} */ ('[aria-current="true"]'));
  }

  /** By hand, since scrollIntoView would move the notebook too. */
  #scrollToSelection() {
    const [row, { scrollTop, clientHeight }] = [this.#selected(), this.lines];
    if (
      row &&
      (row.offsetTop < scrollTop || row.offsetTop + row.offsetHeight > scrollTop + clientHeight)
    ) {
      this.lines.scrollTop = row.offsetTop - (clientHeight - row.offsetHeight) / 2;
    }
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    const rows = [...this.lines.querySelectorAll("[data-line]")];
    const numbers = rows.map((row) => Number(row.getAttribute("data-line")));
    const [now, last] = [numbers.indexOf(this.store.place?.[1] ?? 0), numbers.length - 1];
    /** @type {Record<string, number | undefined>} */
    const targets = {
      ArrowUp: now - 1,
      ArrowDown: now + 1,
      PageUp: now - 15,
      PageDown: now + 15,
      Home: 0,
      End: last,
    };
    const target = targets[event.key];
    if (target !== undefined)
      this.store.selectLine([this.#wanted, numbers[Math.min(Math.max(target, 0), last)] ?? 1]);
    else if (event.key === "Enter" && !event.shiftKey)
      [this.opener, this.link].find(({ hidden }) => !hidden)?.click();
    else return;
    event.preventDefault();
  }

  #openInCell() {
    const { place, summary } = this.store;
    if (!place) return;
    attempt(this.notice, async () => {
      const notebook = await this.store.backend.notebook();
      if (!notebook)
        throw new Error("This front end gives no access to its cells, so the line is shown here.");
      const source = summary.sources[place[0]];
      const checked = await this.store.listings.checkedLines(place[0], textsFor(notebook, source));
      const text = checked.join("\n");
      const cell =
        mergedCell(notebook, source, checked) ??
        findCell(notebook, source, (now) => now.trimEnd() === text);
      const now = textOf(cell);
      // In a merged cell, the other part can have the same lines.
      const above = now.slice(0, Math.max(now.indexOf(text), 0)).split("\n").length - 1;
      const { line, fate } = followLine(checked, linesOf(now).slice(above), place[1]);
      await placeCursor(notebook, cell, above + line);
      if (fate === "edited") fill(this.notice, "That line has been edited since this check.");
      if (fate === "removed")
        fill(this.notice, `That line is no longer in ${source.label}. The cursor is where it was.`);
    });
  }
}

/** The chooser cuts a long path short, so its file's name goes first. @param {string} label */
function nameFirst(label) {
  return label.replace(/^(.*)[/\\](.+)$/, "$2 · $1");
}

const LEFT_OUT = "A stored report holds only the lines that it needs.";
const NO_SOURCE =
  "No lines were recorded for this graph. Build it under `%%autograd_check` to link its boxes to your code.";

/** The indentation as a piece of its own, so that a long line is not broken right after it.
 * @param {[string, string][]} pieces @returns {[string, string][]} */
function withIndent(pieces) {
  const [[style, text] = ["", ""], ...rest] = pieces;
  const code = text.trimStart();
  return [["indent", text.slice(0, text.length - code.length)], [style, code], ...rest];
}

/**
 * A line's highlighted pieces, with the label's expression underlined.
 * @param {[string, string][]} pieces @param {Label | undefined} label
 */
function codePieces(pieces, label) {
  const [from, to] = [label?.columns[0] ?? Infinity, label?.columns[1] ?? Infinity];
  let column = 0;
  return pieces.flatMap(([style, text]) => {
    const letters = [...text]; // columns count characters, not UTF-16 units
    const [start, end] = [from, to].map((edge) => Math.max(edge - column, 0));
    column += letters.length;
    return [
      letters.slice(0, start),
      letters.slice(start, end),
      letters.slice(Math.max(start, end)),
    ].map((part, index) => {
      const names = [style && `im-${style}`, index === 1 && "im-marked"].filter(Boolean).join(" ");
      return names && part.length ? h("span", { class: names }, part.join("")) : part.join("");
    });
  });
}
