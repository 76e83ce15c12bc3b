// The widget's entry point. Its backend is the kernel.
/** @import { Backend, Model, Scene, SceneRequest } from "./types.js" */
import { h } from "./dom.js";
import { createExplorer } from "./explorer.js";
import { unpack } from "./export.js";
import { ask, kernelOf, verify } from "./kernel.js";
import { notebookAround } from "./notebook.js";

/** @param {Model} model @param {HTMLElement} element @returns {Backend} */
function kernelBackend(model, element) {
  /** Each finding's first view came with the widget. @param {SceneRequest} request */
  const scene = async (request) => {
    if (request.scope !== "path" || request.opened.length)
      return ask(model, "Another view of the graph", { method: "scene", ...request });
    const opening = model.get("opening");
    /** @type {Scene[]} */
    const others = await new Response(await unpack(opening.otherScenes)).json();
    return [opening.scene, ...others][request.finding];
  };
  return {
    live: true,
    scene,
    listing: (source) => ask(model, "Reading this source", { method: "listing", source }),
    index: () => ask(model, "Search", { method: "index" }),
    packedJson: () => ask(model, "Exporting JSON", { method: "json" }),
    notebook: () => notebookAround(model, element),
    verify: async (asked, waiter) => {
      // Other hosts give a widget a stand-in for the kernel, or nothing.
      const inJupyter = await notebookAround(model, element);
      return verify(model, asked, waiter, Boolean(inJupyter && kernelOf(model)));
    },
  };
}

/** @param {{ model: Model, el: HTMLElement }} context */
function render({ model, el }) {
  const opening = model.get("opening");
  const { element, dispose } = createExplorer(opening, kernelBackend(model, el));
  // The rule lives in this view, so the static copy comes back if the view goes.
  const copy = `.${CSS.escape(opening.staticClass)}`;
  el.append(
    element,
    h(
      "style",
      {},
      `${copy}, .jp-OutputArea-child:has(${copy}):not(:has(.im-explorer)) { display: none; }`,
    ),
  );
  return dispose;
}

export default { render };
