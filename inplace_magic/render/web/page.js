// The exported page's entry point. Its backend is the data inside the file.
/** @import { Backend, PageData, Scene, SceneRequest } from "./types.js" */
import { createExplorer } from "./explorer.js";
import { unpack } from "./export.js";

/** @type {Promise<Scene[]> | undefined} */
let storedScenes;

/** The stored scene that comes closest to the request. @param {SceneRequest} request */
async function storedScene({ finding, scope, opened }) {
  storedScenes ??= unpack(pageData.packedScenes).then((blob) => new Response(blob).json());
  const scenes = await storedScenes;
  const related = scenes.filter((scene) => scene.finding === finding && scene.scope === scope);
  const span = opened.at(-1);
  const exact = related.find((scene) => String(scene.opened.at(-1)) === String(span));
  if (exact) return exact;
  if (span && span[1] - span[0] === 1) {
    /** The size of the node that holds the box. @param {Scene} scene */
    const around = ({ nodes }) => {
      const [start, end] = nodes.find((node) => node.span[0] <= span[0] && span[0] < node.span[1])
        ?.span ?? [0, Infinity];
      return end - start;
    };
    return related.reduce((best, scene) => (around(scene) < around(best) ? scene : best));
  }
  throw new Error(
    "This file holds only the outermost folds, and this is not one of them. " +
      "To go deeper, export the JSON and open it with `inplace_magic.explore`.",
  );
}

/** @type {PageData} */
const pageData = JSON.parse(document.getElementById("report")?.textContent ?? "");

/** @type {Backend} */
const pageBackend = {
  live: false,
  scene: storedScene,
  listing: async (source) => pageData.listings[source],
  index: async () => pageData.index,
  packedJson: async () => pageData.packedJson,
  notebook: async () => null,
};

const darkness = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () =>
  document.documentElement.setAttribute("theme", darkness.matches ? "dark" : "light");
darkness.addEventListener("change", followTheme);
followTheme();

const pageExplorer = createExplorer(pageData, pageBackend);
document.querySelector("main")?.replaceChildren(pageExplorer.element);
