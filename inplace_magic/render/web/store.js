/** @import { Backend, FixIndex, GraphNode, Opening, Place, Scene, SceneRequest, Span, Waiter } from "./types.js" */
import { Listings } from "./listings.js";

/** @typedef {"summary" | "listing" | "finding" | "scene" | "selection" | "spotlight" | "memory" | "cells"} Topic */

/** What is shown and what is selected. The panes change it, and redraw when it has changed. */
export class Store {
  /** @type {Place | null} */
  place = null;
  /** The box or fold that was chosen. Null when a line was. @type {GraphNode | null} */
  node = null;
  /** The row of the Learning view whose boxes are selected. @type {number | null} */
  #row = null;
  /** The fold or box that led to this scene, which the camera stays on. @type {Span | null} */
  pivot = null;
  /** The scenes to go back to. @type {Scene[]} */
  history = [];
  memory = false;
  /** @type {[Topic, () => void][]} */
  #listeners = [];
  #latest = 0;

  /** @param {Opening} opening @param {Backend} backend */
  constructor(opening, backend) {
    this.summary = opening.summary;
    this.scene = opening.scene;
    this.pictureStyle = opening.pictureStyle;
    this.reruns = opening.reruns ?? [];
    this.backend = backend;
    this.listings = new Listings(opening.listings, backend, () => this.#tell("listing"));
    // While the kernel is still there, since Apply needs a cell's whole text.
    for (const [source, { cell }] of this.summary.sources.entries()) {
      if (cell) this.listings.atHand(source);
    }
    this.#selectFault();
  }

  get finding() {
    return this.summary.findings.at(this.scene.finding);
  }

  /** Draw now, and again at each change. @param {Topic[]} topics @param {() => void} draw */
  watch(topics, draw) {
    for (const topic of topics) this.#listeners.push([topic, draw]);
    draw();
  }

  /** @param {Place} place */
  name([source, line]) {
    return `${this.summary.sources[source].label}, line ${line}`;
  }

  /** The line, with its source's last name if the finding has several. @param {Place} place */
  shortName(place) {
    const elsewhere = this.finding?.labels.some((label) => label.place[0] !== place[0]);
    return elsewhere ? this.name(place).replace(/^.*[/\\]/, "") : `line ${place[1]}`;
  }

  /** The saved side of a latent finding is amber where an error's is red. @param {string} role */
  tone(role) {
    return role === "saved" && this.finding?.severity === "latent" ? "latent" : role;
  }

  /** @param {GraphNode} node */
  isSelected(node) {
    if (this.node) return node === this.node;
    if (this.#row !== null) return node.rows.includes(this.#row);
    const [source, line] = this.place ?? [];
    return node.lines.some((place) => place[0] === source && place[1] === line);
  }

  /** @param {GraphNode} node */
  selectNode(node) {
    this.node = node;
    this.place = node.place;
    this.#tell("selection");
  }

  /** @param {Place} place */
  selectLine(place) {
    this.node = this.#row = null;
    this.place = place;
    this.#tell("selection");
  }

  /** The boxes that use a row's parameters, which can be off the path. @param {number} row */
  async selectRow(row) {
    const firstBox = () => this.scene.nodes.find(({ rows }) => rows.includes(row));
    if (!firstBox()) await this.restart({ scope: "all" });
    this.node = null;
    this.#row = row;
    this.place = firstBox()?.place ?? this.place;
    this.#tell("selection");
  }

  /** @param {number | null} number a step of the finding @param {Place} place */
  selectStep(number, place) {
    const node = this.scene.nodes.find(({ steps }) => number && steps.includes(number));
    this.node = node ?? null;
    this.#row = null;
    this.place = place;
    this.#tell("selection");
  }

  /** Some cell of the notebook has been edited, run or moved. */
  cellsChanged = () => this.#tell("cells");

  toggleMemory() {
    this.memory = !this.memory;
    this.#tell("memory");
  }

  /** Start afresh on another finding or scope. @param {Partial<SceneRequest>} change */
  async restart(change) {
    if (!(await this.#load({ ...change, opened: [] }))) return;
    this.history = [];
    this.pivot = null;
    this.#selectFault();
    this.#tell("finding", "scene", "selection");
  }

  /** In its first view, if the present scope needs a kernel that is gone. @param {number} finding */
  async showFinding(finding) {
    try {
      await this.restart({ finding });
    } catch {
      await this.restart({ finding, scope: "path" });
    }
  }

  /** Select a box, and its finding if that is not the one on show. @param {GraphNode} node */
  async choose(node) {
    this.selectNode(node);
    if (!node.findings.length || node.findings.includes(this.scene.finding)) return;
    await this.showFinding(node.findings[0]);
    const same = this.nodeAt(node.span[0]);
    if (same && !same.folded) this.selectNode(same);
  }

  /** Select a box that was searched for, and have it shown large enough to read.
   * @param {GraphNode} node */
  spotlight(node) {
    this.selectNode(node);
    this.#tell("spotlight");
  }

  /** Open a fold, or bring a box out of the folds around it. @param {Span} span */
  async open(span, scope = this.scene.scope) {
    const before = this.scene;
    const kept = scope === before.scope ? before.opened : [];
    if (!(await this.#load({ scope, opened: [...kept, span] }))) return;
    this.history.push(before);
    this.#land(span);
  }

  back() {
    const [before, span] = [this.history.pop(), this.scene.opened.at(-1)];
    if (!before) return;
    this.#latest += 1;
    this.scene = before;
    this.#land(span ?? [0, 1]);
  }

  /** @param {number} position */
  nodeAt(position) {
    return this.scene.nodes.find(({ span }) => span[0] <= position && position < span[1]);
  }

  /** Gives the kernel's remark, if it has one. @param {FixIndex} asked @param {Waiter} waiter */
  async verify(asked, waiter) {
    if (!this.backend.verify) return "";
    const { summary, remark } = await this.backend.verify(asked, waiter);
    this.summary = summary;
    this.#tell("summary");
    return remark;
  }

  /** False if a later request has overtaken this one. @param {Partial<SceneRequest>} change */
  async #load(change) {
    const { finding, scope, opened } = this.scene;
    const ticket = ++this.#latest;
    const scene = await this.backend.scene({ finding, scope, opened, ...change });
    if (ticket !== this.#latest) return false;
    // A fold that cannot be laid out must not cost the user the picture that they have.
    if (scene.problem && scene.opened.length) throw new Error(scene.problem);
    this.scene = scene;
    return true;
  }

  /** @param {Span} span */
  #land(span) {
    this.pivot = span;
    this.node = this.nodeAt(span[0]) ?? null;
    this.place = this.node?.place ?? null;
    this.#tell("scene", "selection");
  }

  #selectFault() {
    this.#row = null;
    const labels = this.finding?.labels ?? [];
    const label = labels.find(({ role }) => role === "write") ?? labels.at(0);
    this.node = this.scene.nodes.find(({ steps }) => steps.includes(label?.number ?? 0)) ?? null;
    this.place = label?.place ?? null;
  }

  /** @param {Topic[]} topics */
  #tell(...topics) {
    const due = this.#listeners.filter(([topic]) => topics.includes(topic));
    for (const draw of new Set(due.map(([, draw]) => draw))) draw();
  }
}
