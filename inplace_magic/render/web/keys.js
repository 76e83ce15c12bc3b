// Keeps the notebook's shortcuts away from the keys that are pressed in the explorer.

/**
 * The notebook would take the arrows for its own, and `dd` would delete the cell. It gets only
 * Shift+Enter and the keys with Ctrl or ⌘, less the one that would undo the typing in some cell.
 * @param {HTMLElement} explorer @param {() => void} undo
 * @returns {() => void} what stops this
 */
export function keepKeys(explorer, undo) {
  // Notebook 7 looks for its shortcuts on the document, before any element hears of the key.
  // Its selectors match whatever has the focus, so that very element must say no.
  /** @param {KeyboardEvent} event */
  const tellLumino = (event) => {
    if (event.target instanceof Element && explorer.contains(event.target))
      event.target.toggleAttribute("data-lm-suppress-shortcuts", !isForNotebook(event));
  };
  window.addEventListener("keydown", tellLumino, true);
  explorer.addEventListener("keydown", (event) => {
    if (!isForNotebook(event)) event.stopPropagation();
    if (!isUndo(event) || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    undo();
  });
  return () => window.removeEventListener("keydown", tellLumino, true);
}

/** @param {KeyboardEvent} event */
export function isForNotebook(event) {
  if (event.ctrlKey || event.metaKey) return !isUndo(event);
  return event.shiftKey && event.key === "Enter";
}

/** @param {KeyboardEvent} event */
function isUndo({ ctrlKey, metaKey, shiftKey, key }) {
  return (ctrlKey || metaKey) && !shiftKey && key === "z";
}
