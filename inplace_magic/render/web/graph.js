/** @import { Store } from "./store.js" */
import { Camera, LEGIBLE_ZOOM } from "./camera.js";
import { attempt, button, fill, h, notice, step } from "./dom.js";
import { isForNotebook } from "./keys.js";

const PAN_STEP = 60;
const ZOOM_STEP = 1.25;
const KEYS_HINT =
  "Autograd graph. Arrows select a box, Enter opens a fold, Backspace closes it, " +
  "Shift and arrows pan, plus and minus zoom, 0 fits.";
/** @type {Record<string, [number, number] | undefined>} */
const DIRECTIONS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };

/** The picture: selecting, opening folds, and getting around. */
export class GraphPane {
  notice = notice();
  viewport = h("div", {
    class: "im-viewport",
    role: "group",
    "aria-label": KEYS_HINT,
    tabindex: -1,
  });
  signposts = h("div", { class: "im-signposts" });
  camera = new Camera(this.viewport, () => this.#postSigns());
  /** In the order of the scene's nodes. @type {SVGGElement[]} */
  boxes = [];
  /** Where on the screen the fold that is being opened was. @type {DOMRect | null} */
  #anchor = null;
  #tallest = 0;

  /** @param {Store} store */
  constructor(store) {
    this.store = store;
    const parts = [this.viewport, this.notice, this.signposts];
    this.element = h("div", { class: "im-stage" }, ...parts);
    this.viewport.addEventListener("keydown", (event) => this.#key(event));
    store.watch(["scene"], () => this.#draw());
    store.watch(["selection"], () => this.#showSelection());
    store.watch(["spotlight"], () => {
      const box = this.#current();
      if (box && this.viewport.clientWidth) this.camera.closeIn(this.camera.areaOf([box]));
    });
    store.watch(["memory", "scene"], () => {
      this.camera.picture?.classList.toggle("im-memory", store.memory);
    });
    // A notebook builds its outputs before it attaches them, and until then they have no size.
    this.resizes = new ResizeObserver(() => this.camera.moved || this.#frameFault());
    this.resizes.observe(this.viewport);
  }

  /** The pixels that the present picture needs to be legible. */
  legibleWidth() {
    return Math.ceil((this.camera.picture?.width.baseVal.value ?? 0) * LEGIBLE_ZOOM);
  }

  zoomButtons() {
    const { camera } = this;
    const title = "Or hold Ctrl and scroll";
    return h(
      "div",
      { class: "im-joined" },
      button({ "aria-label": "Zoom out", title }, () => camera.zoom(1 / ZOOM_STEP), "−"),
      button({ "aria-label": "Zoom in", title }, () => camera.zoom(ZOOM_STEP), "+"),
      button({ "data-action": "fit" }, () => camera.fit(), "Fit"),
    );
  }

  #draw() {
    const { scene, pivot } = this.store;
    const focused = this.viewport.contains(document.activeElement);
    this.viewport.innerHTML = scene.svg; // its template escapes every text
    fill(this.notice, scene.problem);
    this.element.classList.toggle("im-blank", !scene.svg);
    this.camera.picture = this.viewport.querySelector("svg");
    this.boxes = [...this.viewport.querySelectorAll(/** @type {"g"} */ (".node"))];
    // A small picture gets a small stage, which only grows, so that the page stays still.
    this.#tallest = Math.max(this.#tallest, this.camera.picture?.height.baseVal.value ?? 0);
    this.element.style.setProperty("--im-picture-height", `${this.#tallest + 50}px`);
    for (const [index, box] of this.boxes.entries()) this.#wire(box, index);
    this.camera.apply();
    if (pivot) this.#stayOn(pivot[0]);
    else this.#frameFault();
    if (focused) this.#current()?.focus({ preventScroll: true });
  }

  /** @param {SVGGElement} box @param {number} index */
  #wire(box, index) {
    const node = this.store.scene.nodes[index];
    const texts = [...box.querySelectorAll(":scope > text")].map((text) => text.textContent);
    box.setAttribute("role", "button");
    box.setAttribute("aria-label", texts.join(", "));
    box.setAttribute("tabindex", "-1");
    if (node.folded) box.setAttribute("aria-expanded", "false");
    box.addEventListener("click", () => this.#choose(index));
    box.addEventListener("dblclick", () => this.#open(index));
  }

  /** @param {number} index */
  #choose(index) {
    attempt(this.notice, () => this.store.choose(this.store.scene.nodes[index]));
  }

  /** @param {number} index */
  #open(index) {
    const node = this.store.scene.nodes[index];
    if (!node?.folded) return;
    this.#anchor = this.camera.picture && this.#inViewport(this.boxes[index]);
    attempt(this.notice, () => this.store.open(node.span));
  }

  /** Put what came out of a fold where the fold was. @param {number} position */
  #stayOn(position) {
    const box = this.boxes[this.store.scene.nodes.findIndex(({ span }) => span[1] > position)];
    if (!box) return;
    if (this.#anchor) {
      const [was, now] = [this.#anchor, this.#inViewport(box)];
      const top = Math.min(was.top, this.viewport.clientHeight / 2);
      this.camera.pan(was.x + was.width / 2 - now.x - now.width / 2, top - now.top);
    } else {
      this.camera.frame([
        this.camera.areaOf([/** @type {Element} */ (this.camera.picture)]),
        this.camera.areaOf([box]),
      ]);
      this.camera.moved = true;
    }
    this.#anchor = null;
  }

  /** Show the whole picture if it is legible, or else as much of the story as is. */
  #frameFault() {
    const { picture } = this.camera;
    if (!picture || !this.viewport.clientWidth) return;
    const told = this.boxes.filter((_, index) => this.store.scene.nodes[index].steps.length);
    /** @param {string} selector */
    const first = (selector) => told.filter((box) => box.matches(selector)).slice(0, 1);
    const [saved, write] = [first(".saved"), first(".write")];
    const arrow = saved.length ? [...picture.querySelectorAll(".overwrites")].slice(0, 1) : [];
    const choices = [
      [picture],
      [...this.boxes, ...picture.querySelectorAll(".overwrites")],
      [...told, ...picture.querySelectorAll(".node.saved"), ...arrow],
      [...told, ...arrow],
      [...saved, ...write, ...arrow],
      [...saved, ...write],
      write,
      saved,
    ];
    const some = choices.filter((choice) => choice.length);
    this.camera.frame(
      (told.length ? some : [[picture], this.boxes.slice(0, 1)]).map((each) =>
        this.camera.areaOf(each),
      ),
    );
  }

  #showSelection() {
    const chosen = this.store.scene.nodes.map((node) => this.store.isSelected(node));
    this.boxes.forEach((box, index) => {
      box.classList.toggle("selected", chosen[index]);
      box.setAttribute("tabindex", "-1");
    });
    this.#current()?.setAttribute("tabindex", "0");
    if (this.boxes.some((box) => box === document.activeElement))
      this.#current()?.focus({ preventScroll: true });
    const selected = this.boxes.filter((_, index) => chosen[index]);
    const hidden = selected.length && !selected.some((box) => this.#offset(box) === "");
    if (hidden && this.viewport.clientWidth)
      this.camera.reveal(this.camera.areaOf(selected.slice(0, 1)));
  }

  /** The box that the keyboard is on. */
  #current() {
    const index = this.store.scene.nodes.findIndex((node) => this.store.isSelected(node));
    return this.boxes.at(Math.max(index, 0));
  }

  /** Point to the steps of the story that are out of view. */
  #postSigns() {
    const { store } = this;
    const signs = (store.finding?.labels ?? []).flatMap(({ number, role, place }) => {
      const index = store.scene.nodes.findIndex(({ steps }) => steps.includes(number ?? 0));
      const way = index < 0 ? "" : this.#offset(this.boxes[index]);
      const text = `${store.scene.nodes[index]?.title} ${way}`;
      const go = () => {
        store.selectStep(number, place);
        this.boxes[index].focus({ preventScroll: true });
      };
      return way ? [button({ "data-role": store.tone(role) }, go, step(number), text)] : [];
    });
    fill(this.signposts, ...signs.slice(0, 4));
  }

  /** An arrow towards a box whose centre is out of view, or else "". @param {Element} box */
  #offset(box) {
    const { x, y, width, height } = this.#inViewport(box);
    if (y + height / 2 < 0) return "↑";
    if (y + height / 2 > this.viewport.clientHeight) return "↓";
    if (x + width / 2 < 0) return "←";
    return x + width / 2 > this.viewport.clientWidth ? "→" : "";
  }

  /** @param {Element} box */
  #inViewport(box) {
    const [own, origin] = [box.getBoundingClientRect(), this.viewport.getBoundingClientRect()];
    return new DOMRect(own.x - origin.x, own.y - origin.y, own.width, own.height);
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    // After a drag or a click beside the boxes, it is the viewport that has the keys.
    const box = event.target === this.viewport ? this.#current() : event.target;
    const index = this.boxes.indexOf(/** @type {SVGGElement} */ (box));
    const direction = DIRECTIONS[event.key];
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      Enter: () => (this.store.scene.nodes[index].folded ? this.#open(index) : this.#choose(index)),
      " ": () => this.#choose(index),
      Backspace: () => this.store.back(),
      Home: () => this.#go(0),
      End: () => this.#go(this.boxes.length - 1),
      "+": () => this.camera.zoom(ZOOM_STEP),
      "=": () => this.camera.zoom(ZOOM_STEP),
      "-": () => this.camera.zoom(1 / ZOOM_STEP),
      0: () => this.camera.fit(),
    };
    if (isForNotebook(event) || event.altKey || index < 0) return;
    if (!direction && !actions[event.key]) return;
    event.preventDefault();
    if (!direction) actions[event.key]?.();
    else if (event.shiftKey) this.camera.pan(-direction[0] * PAN_STEP, -direction[1] * PAN_STEP);
    else this.#go(index + direction[0] + direction[1]);
  }

  /** @param {number} index */
  #go(index) {
    if (!this.boxes[index]) return;
    this.store.selectNode(this.store.scene.nodes[index]);
    this.boxes[index].focus({ preventScroll: true });
    this.camera.reveal(this.camera.areaOf([this.boxes[index]]));
  }
}
