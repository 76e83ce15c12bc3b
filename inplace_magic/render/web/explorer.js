/** @import { Backend, Opening, Scope } from "./types.js" */
import { detailsPane, legend } from "./details.js";
import { attempt, button, fill, h, paragraphs } from "./dom.js";
import { exportButtons } from "./export.js";
import { explanationPane, header, loopPane, notesPane, stacksPane } from "./finding.js";
import { fixesPanes } from "./fixes.js";
import { GraphPane } from "./graph.js";
import { keepKeys } from "./keys.js";
import { learningPane } from "./learning.js";
import { StaleNotice } from "./reruns.js";
import { Search } from "./search.js";
import { SourcePane } from "./source.js";
import { Store } from "./store.js";

/** The whole explorer, for the widget and for the exported page.
 * @param {Opening} opening @param {Backend} backend */
export function createExplorer(opening, backend) {
  const store = new Store(opening, backend);
  const [graph, source] = [new GraphPane(store), new SourcePane(store)];
  const stale = new StaleNotice(store);
  const learning = learningPane(store, graph.notice);
  const notes = h("div");
  store.watch(["summary"], () => fill(notes, paragraphs("Notes", store.summary.notes)));
  const fixes = fixesPanes(store);
  const element = h(
    "div",
    {
      class: "inplace-magic im-explorer",
      "data-live": backend.live ? "" : null,
      // So that a click anywhere inside leaves the keys here, and not with the notebook.
      tabindex: -1,
    },
    header(store, graph.notice),
    stale.element,
    toolbar(store, graph.notice, learning.toggle),
    learning.element,
    h(
      "div",
      { class: "im-body" },
      h(
        "div",
        { class: "im-left" },
        graph.element,
        h("div", { class: "im-graph-bar" }, legend(store), graph.zoomButtons()),
        detailsPane(store),
      ),
      h(
        "div",
        { class: "im-right" },
        source.element,
        loopPane(store),
        explanationPane(store),
        fixes.suggested,
        notesPane(store),
      ),
      stacksPane(store),
    ),
    fixes.choice,
    notes,
  );
  element.style.setProperty("--im-picture-width", `${graph.legibleWidth()}px`);
  store.watch(["memory"], () => element.classList.toggle("im-memory", store.memory));
  const releaseKeys = keepKeys(element, () => {
    const offered = element.querySelectorAll('[data-action="undo"]:not([hidden])');
    /** @type {HTMLElement | undefined} */ ([...offered].at(-1))?.click();
  });
  // A notebook builds its outputs before it attaches them.
  const attachment = new ResizeObserver(() => stale.follow());
  attachment.observe(element);
  const dispose = () => {
    attachment.disconnect();
    releaseKeys();
    stale.dispose();
    graph.resizes.disconnect();
    source.resizes?.disconnect();
  };
  return { element, dispose };
}

/** @param {Store} store @param {HTMLElement} notice @param {HTMLElement} learning its button */
function toolbar(store, notice, learning) {
  /** @param {Scope} scope @param {string} text */
  const scopeButton = (scope, text) => {
    const choose = () => attempt(notice, () => store.restart({ scope }));
    const element = button({ "data-action": `scope-${scope}` }, choose, text);
    store.watch(["scene"], () =>
      element.setAttribute("aria-pressed", String(store.scene.scope === scope)),
    );
    return element;
  };
  const scopes = h(
    "div",
    { class: "im-joined" },
    scopeButton("path", "Path to damage"),
    scopeButton("all", "All"),
  );
  const memory = button({ "data-action": "memory" }, () => store.toggleMemory(), "Memory");
  const back = button({ "data-action": "refold" }, () => store.back(), "Refold");
  store.watch(["memory"], () => memory.setAttribute("aria-pressed", String(store.memory)));
  store.watch(["scene"], () => (back.hidden = !store.history.length));
  const tools = [new Search(store, notice).element, Boolean(store.finding) && scopes, memory, back];
  return h(
    "div",
    { class: "im-row im-toolbar" },
    ...(store.summary.boxes ? tools : []),
    learning,
    exportButtons(store, notice),
  );
}
