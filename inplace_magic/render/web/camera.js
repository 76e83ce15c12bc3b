/** @typedef {{ left: number, top: number, right: number, bottom: number }} Area */

const SMALLEST_ZOOM = 0.02;
const LARGEST_ZOOM = 3;
// At this zoom the picture's smallest type, of 11px, is still over 9px high.
export const LEGIBLE_ZOOM = 0.84;
const PADDING = 20;

/** Pans and zooms a picture in its viewport. An area is in the picture's own pixels. */
export class Camera {
  x = 0;
  y = 0;
  scale = 1;
  /** @type {SVGSVGElement | null} */
  picture = null;
  /** Whether the user has moved the camera since it was last framed. */
  moved = false;

  /** @param {HTMLElement} viewport @param {() => void} onMove */
  constructor(viewport, onMove) {
    this.viewport = viewport;
    this.onMove = onMove;
    viewport.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    viewport.addEventListener("pointerdown", (event) => this.#drag(event));
  }

  /** @param {Element[]} elements @returns {Area} */
  areaOf(elements) {
    const origin = (this.picture ?? this.viewport).getBoundingClientRect();
    const boxes = elements.map((element) => element.getBoundingClientRect());
    return {
      left: (Math.min(...boxes.map((box) => box.left)) - origin.left) / this.scale,
      top: (Math.min(...boxes.map((box) => box.top)) - origin.top) / this.scale,
      right: (Math.max(...boxes.map((box) => box.right)) - origin.left) / this.scale,
      bottom: (Math.max(...boxes.map((box) => box.bottom)) - origin.top) / this.scale,
    };
  }

  /** Show the first of these areas that fits legibly, or else the last. @param {Area[]} areas */
  frame(areas) {
    const area = areas.find((each) => this.#zoomFor(each) >= LEGIBLE_ZOOM) ?? areas.at(-1);
    if (!area) return;
    const roomy = area === areas[0] ? Math.min(this.#zoomFor(area), 1.1) : LEGIBLE_ZOOM;
    this.#centre(area, Math.max(roomy, LEGIBLE_ZOOM));
    this.#keepFilled();
    this.moved = false;
  }

  fit() {
    if (!this.picture) return;
    const whole = this.areaOf([this.picture]);
    this.#centre(whole, Math.min(this.#zoomFor(whole), 1.1));
    this.moved = true;
  }

  /** Put the area in the middle, at a size that can be read. @param {Area} area */
  closeIn(area) {
    this.#centre(area, Math.max(this.scale, 1));
    this.#keepFilled();
    this.moved = true;
  }

  /** Pan as little as brings the area into view. @param {Area} area */
  reveal(area) {
    const { clientWidth, clientHeight } = this.viewport;
    /** @param {number} start @param {number} end @param {number} room */
    const shift = (start, end, room) =>
      start >= 0 && end <= room
        ? 0
        : Math.max(PADDING - start, Math.min(0, room - 2 * PADDING - end));
    const dx = shift(
      this.x + area.left * this.scale,
      this.x + area.right * this.scale,
      clientWidth,
    );
    const dy = shift(
      this.y + area.top * this.scale,
      this.y + area.bottom * this.scale,
      clientHeight,
    );
    if (dx || dy) this.pan(dx, dy);
  }

  /** @param {number} dx @param {number} dy */
  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.moved = true;
    this.apply();
  }

  /** Zoom, keeping one point of the viewport still. @param {number} factor */
  zoom(factor, x = this.viewport.clientWidth / 2, y = this.viewport.clientHeight / 2) {
    const scale = Math.min(Math.max(this.scale * factor, SMALLEST_ZOOM), LARGEST_ZOOM);
    const change = scale / this.scale;
    this.scale = scale;
    this.pan((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  apply() {
    if (!this.picture) return;
    this.picture.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale})`;
    this.onMove();
  }

  /** @param {Area} area */
  #zoomFor({ left, top, right, bottom }) {
    const { clientWidth, clientHeight } = this.viewport;
    return Math.min((clientWidth - 12) / (right - left), (clientHeight - 12) / (bottom - top));
  }

  /** @param {Area} area @param {number} scale */
  #centre({ left, top, right, bottom }, scale) {
    this.scale = Math.max(scale, SMALLEST_ZOOM);
    this.x = (this.viewport.clientWidth - (left + right) * this.scale) / 2;
    this.y = (this.viewport.clientHeight - (top + bottom) * this.scale) / 2;
    this.apply();
  }

  /** Leave no empty band on one side while the picture is cut off on the other. */
  #keepFilled() {
    if (!this.picture) return;
    const { width, height } = this.picture.getBoundingClientRect();
    /** @param {number} at @param {number} spare */
    const settle = (at, spare) => (spare > 0 ? spare / 2 : Math.min(0, Math.max(at, spare)));
    this.x = settle(this.x, this.viewport.clientWidth - width);
    this.y = settle(this.y, this.viewport.clientHeight - height);
    this.apply();
  }

  /** The plain wheel is left to the page. A trackpad's pinch comes as Ctrl and the wheel.
   * @param {WheelEvent} event */
  #wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = this.viewport.getBoundingClientRect();
    const turn = Math.max(-40, Math.min(event.deltaY, 40));
    this.zoom(Math.exp(-turn / 200), event.clientX - left, event.clientY - top);
  }

  /** @param {PointerEvent} start */
  #drag(start) {
    if (start.button !== 0) return;
    const done = new AbortController();
    let last = start;
    /** @param {PointerEvent} event */
    const move = (event) => {
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      if (last === start && Math.hypot(dx, dy) < 4) return;
      // Capturing only now lets a plain click reach its box, and keeps a drag from being one.
      this.viewport.setPointerCapture(event.pointerId);
      this.pan(dx, dy);
      last = event;
    };
    window.addEventListener("pointermove", move, done);
    window.addEventListener("pointerup", () => done.abort(), done);
    window.addEventListener("pointercancel", () => done.abort(), done);
  }
}
