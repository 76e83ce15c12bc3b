/** @import { Store } from "./store.js" */
import { attempt, button, h, soft } from "./dom.js";

/** SVG and DOT are the picture as it is folded now. JSON is the whole report.
 * @param {Store} store @param {HTMLElement} notice */
export function exportButtons(store, notice) {
  /** @type {Record<string, () => Promise<Blob>>} */
  const formats = {
    svg: async () => new Blob([standaloneSvg(store)], { type: "image/svg+xml" }),
    dot: async () => new Blob([store.scene.dot], { type: "text/vnd.graphviz" }),
    json: async () => unpack(await store.backend.packedJson()),
  };
  const buttons = Object.entries(formats).map(([name, make]) => {
    const save = () =>
      attempt(notice, async () => download(await make(), `autograd-check.${name}`, notice));
    const element = button({ "data-action": `export-${name}` }, save, name.toUpperCase());
    store.watch(["scene"], () => (element.hidden = name !== "json" && !store.scene.svg));
    return element;
  });
  return h(
    "div",
    { class: "im-row im-end" },
    soft("Export"),
    h("div", { class: "im-joined" }, ...buttons),
  );
}

/** @param {string} text @param {HTMLElement} near an element that is on the page */
export async function copyText(text, near) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A notebook served over plain HTTP has no clipboard API.
    const [field, focused] = [h("textarea", {}, text), document.activeElement];
    near.after(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    if (focused instanceof HTMLElement) focused.focus();
    if (!copied)
      throw new Error("The browser refused to copy. Select the text and copy it by hand.");
  }
}

/** @param {Store} store */
function standaloneSvg({ scene, pictureStyle, memory }) {
  const picture = new DOMParser().parseFromString(scene.svg, "image/svg+xml").documentElement;
  const style = document.createElementNS(picture.namespaceURI, "style");
  style.textContent = pictureStyle;
  picture.prepend(style);
  picture.classList.toggle("im-memory", memory);
  return new XMLSerializer().serializeToString(picture);
}

/** @param {string} packed gzip, in base64 */
export function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).blob();
}

/** @param {Blob} blob @param {string} name @param {HTMLElement} near an element on the page */
function download(blob, name, near) {
  const link = h("a", { href: URL.createObjectURL(blob), download: name, hidden: "" });
  // VS Code saves the file itself, and only hears a click that bubbles up to the body.
  near.after(link);
  link.click();
  link.remove();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
