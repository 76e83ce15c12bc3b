/** @import { Store } from "./store.js" */
/** @import { GraphNode } from "./types.js" */
import { button, fill, h, prose, soft } from "./dom.js";

/** What is known of the selected box. @param {Store} store */
export function detailsPane(store) {
  const element = h("div", { class: "im-section im-details" });
  store.watch(["selection"], () => {
    const chosen = store.scene.nodes.filter((node) => store.isSelected(node));
    if (chosen.length === 1) fill(element, ...describe(chosen[0], store));
    else if (chosen.length)
      fill(
        element,
        soft(`${chosen.length} boxes come from this line. Select one for its details.`),
      );
    else
      fill(
        element,
        soft(store.place ? "No box in this view comes from this line." : "Select a box or a line."),
      );
  });
  return element;
}

/** The key to the picture. @param {Store} store */
export function legend(store) {
  const element = h("div", { class: "im-row im-legend" });
  /** @param {string} role @param {string} sign @param {string} text */
  const entry = (role, sign, text) =>
    h("span", { "data-role": role }, h("b", {}, sign), ` ${text}`);
  store.watch(["memory", "scene"], () => {
    const { findings, memory } = store.summary;
    /** @param {string} severity */
    const any = (severity) =>
      findings.some(
        (each) => each.severity === severity && each.labels.some(({ role }) => role === "saved"),
      );
    if (store.memory) {
      fill(element, h("span", {}, ...prose(memory)));
      return;
    }
    fill(
      element,
      any("error") && entry("saved", "✕", "damaged"),
      any("latent") && entry("latent", "▲", "not needed yet"),
      ...[...new Map(findings.map(({ sign }) => sign))].map((sign) => entry("write", ...sign)),
      store.scene.nodes.some(({ isCutOff }) => isCutOff) &&
        entry("edge", "┄", "backward does not get here"),
      store.scene.nodes.some(({ folded }) => folded) && entry("fold", "⊞", "folded"),
      entry("edge", "↓", "forward pass"),
    );
  });
  return element;
}

/** @param {GraphNode} node @param {Store} store */
function describe(node, store) {
  const facts = node.facts.map(([name, value]) => h("span", {}, soft(`${name} `), value));
  const saved = node.saved.map(({ name, about, state }) =>
    h("p", {}, soft("Saved "), h("code", {}, name), ` ${about} · `, h("b", {}, state)),
  );
  const callers = node.callers
    .filter(([source]) => !store.summary.sources[source].library)
    .map((place) => button({ class: "im-link" }, () => store.selectLine(place), store.name(place)));
  const where = node.place ? store.name(node.place) : "no line was recorded";
  return [
    h("p", {}, h("b", {}, node.title), soft(` · ${where}`)),
    h("p", { class: "im-row" }, ...facts),
    ...saved,
    callers.length > 0 && h("p", { class: "im-row" }, soft("Called from"), ...callers),
  ];
}
