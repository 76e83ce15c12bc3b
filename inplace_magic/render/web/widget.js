// The widget's entry point. Its backend is the kernel.
/** @import { Backend, Model, Reply, Scene, SceneRequest } from "./types.js" */
import { h } from "./dom.js";
import { createExplorer } from "./explorer.js";
import { unpack } from "./export.js";
import { notebookAround } from "./notebook.js";

/** @param {Model} model @param {HTMLElement} element @returns {Backend} */
function kernelBackend(model, element) {
  /**
   * @param {string} task what the user asked for, to say what needs the kernel
   * @param {string} method @param {object} [details] @returns {Promise<any>}
   */
  const ask = (task, method, details = {}) =>
    new Promise((resolve, reject) => {
      // Every view of this widget hears every reply, in other browser tabs too.
      const id = Math.random().toString(36).slice(2);
      /** @param {Reply} reply */
      const hear = (reply) => {
        if (reply.id !== id) return;
        model.off("msg:custom", hear);
        if (reply.error) reject(new Error(reply.error));
        else resolve(reply.result);
      };
      model.on("msg:custom", hear);
      try {
        model.send({ id, method, ...details });
      } catch {
        const error = `${task} needs the kernel that made this report, which has been restarted or stopped. Run the cell again.`;
        hear({ id, error });
      }
    });

  /** Each finding's first view came with the widget. @param {SceneRequest} request */
  const scene = async (request) => {
    if (request.scope !== "path" || request.opened.length)
      return ask("Another view of the graph", "scene", request);
    const opening = model.get("opening");
    /** @type {Scene[]} */
    const others = await new Response(await unpack(opening.otherScenes)).json();
    return [opening.scene, ...others][request.finding];
  };
  return {
    live: true,
    scene,
    listing: async (source) =>
      model.get("opening").listings[source] ?? ask("Showing this file", "listing", { source }),
    index: () => ask("Search", "index"),
    packedJson: () => ask("Exporting JSON", "json"),
    notebook: () => notebookAround(model, element),
    verify: () => ask("Verify", "verify"),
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
