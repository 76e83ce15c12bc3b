/** @import { Store } from "./store.js" */
import { attempt, button, h } from "./dom.js";

/** Who learns, and the button that shows it. @param {Store} store @param {HTMLElement} notice */
export function learningPane(store, notice) {
  const { html, open } = store.summary.learning;
  const element = h("div", { class: "im-learning", role: "region", "aria-label": "Learning" });
  element.innerHTML = html; // its template escapes every text
  /** @param {boolean} isOpen */
  const show = (isOpen) => {
    element.hidden = !isOpen;
    toggle.setAttribute("aria-pressed", String(isOpen));
  };
  const toggle = button({ "data-action": "learning" }, () => show(element.hidden), "Learning");
  toggle.hidden = !html;
  show(Boolean(html) && open);
  for (const link of element.querySelectorAll("button")) {
    const { place, row } = link.dataset;
    link.addEventListener("click", () => {
      const [source, line] = (place ?? "").split(",").map(Number);
      if (place) store.selectLine([source, line]);
      else attempt(notice, () => store.selectRow(Number(row)));
    });
  }
  return { element, toggle };
}
