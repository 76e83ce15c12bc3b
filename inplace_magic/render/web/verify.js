/** @import { Store } from "./store.js" */
/** @import { Progress } from "./types.js" */
import { editedByHand } from "./apply.js";
import { attempt, button, fill, notice, prose } from "./dom.js";

const VERIFY_HINT = "Runs the cell again on copies of your variables, and compares its gradients.";

/** The Verify and Cancel buttons of one fix, and the line that says how far it is. */
export class VerifyControls {
  status = notice();
  start = button({ "data-action": "verify", title: VERIFY_HINT }, () => this.#verify(), "Verify");
  cancel = button({ "data-action": "cancel", hidden: "" }, () => this.#cancel(), "Cancel");
  /** @type {AbortController | null} */
  #running = null;

  /** @param {Store} store @param {number} finding @param {number} fix */
  constructor(store, finding, fix) {
    this.store = store;
    this.asked = { finding, fix };
  }

  async #verify() {
    if (this.#running) return;
    this.#running = new AbortController();
    const { signal } = this.#running;
    // A button that is truly disabled loses the focus, and the next keys go to the notebook.
    this.start.setAttribute("aria-disabled", "true");
    await attempt(this.status, async () => {
      const notebook = await this.store.backend.notebook();
      const edited = notebook ? await editedByHand(this.store, notebook) : [];
      if (edited.length)
        throw new Error(
          `${edited.join(" and ")} has been edited since this check, and Verify would run the ` +
            "old text. Run it again first.",
        );
      const remark = await this.store.verify(this.asked, {
        signal,
        onProgress: (progress) => this.#show(progress),
      });
      fill(this.status, ...prose(remark));
    });
    this.#running = null;
    this.start.removeAttribute("aria-disabled");
    this.#offerCancel(false);
  }

  #cancel() {
    fill(this.status, "Cancelling…");
    this.#running?.abort();
  }

  /** @param {Progress} progress */
  #show({ text, cancel }) {
    if (this.#running?.signal.aborted) return;
    this.#offerCancel(cancel === "button");
    const how = cancel === "interrupt" && " To cancel, interrupt the kernel.";
    fill(this.status, `Verifying: ${text}…`, how);
  }

  /** @param {boolean} offered */
  #offerCancel(offered) {
    if (!offered && this.cancel.matches(":focus")) this.start.focus({ preventScroll: true });
    this.cancel.hidden = !offered;
  }
}
