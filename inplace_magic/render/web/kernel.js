// Questions to the kernel, over the widget's comm.
/** @import { FixIndex, KernelListener, Model, Reply, Waiter } from "./types.js" */

const PATIENCE = 30_000; // milliseconds of silence. A verification tells of itself more often
const NO_ANSWER =
  "The kernel has not answered. If a cell is running, try again once it ends. " +
  "Otherwise run this cell again.";

/** The connection, in a host that shows it. ipywidgets 7 keeps it in the notebook's context.
 * @param {Model} model */
export function kernelOf({ widget_manager: manager }) {
  return manager?.kernel ?? manager?.context?.sessionContext?.session?.kernel;
}

/**
 * Rejects with words for the user.
 * @param {Model} model @param {string} task what the user asked for, to say what needs the kernel
 * @param {object} request @param {(progress: string) => void} [onProgress]
 * @returns {Promise<any>}
 */
export function ask(model, task, request, onProgress) {
  return new Promise((resolve, reject) => {
    // Every view of this widget hears every reply, in other browser tabs too.
    const id = Math.random().toString(36).slice(2);
    const signal = kernelOf(model)?.anyMessage;
    let deadline = 0;
    // Without a kernel connection, a lost reply cannot be told from a busy kernel.
    const waitAgain = () => {
      clearTimeout(deadline);
      if (!signal) deadline = setTimeout(() => hear({ id, error: NO_ANSWER }), PATIENCE);
    };
    /** @param {Reply} reply */
    const hear = (reply) => {
      if (reply.id !== id) return;
      if (reply.progress) {
        waitAgain();
        return onProgress?.(reply.progress);
      }
      clearTimeout(deadline);
      model.off("msg:custom", hear);
      model.off("comm_live_update", lose);
      signal?.disconnect(overhear);
      if (reply.error) reject(new Error(reply.error));
      else resolve(reply.result);
    };
    // anywidget passes on no message if the page has stalled for 2 seconds as the widget started.
    /** @type {KernelListener} */
    const overhear = (_, { direction, msg }) => {
      const reply = msg.content.data?.content;
      if (direction === "recv" && reply) hear(reply);
    };
    const lose = () => {
      const error = `${task} needs the kernel that made this report, which has been restarted or lost. Run the cell again.`;
      hear({ id, error });
    };
    model.on("msg:custom", hear);
    model.on("comm_live_update", lose);
    signal?.connect(overhear);
    waitAgain();
    try {
      model.send({ id, ...request });
    } catch {
      lose();
    }
  });
}

/**
 * A busy kernel reads no message, so a request cannot be taken back. This one is therefore sent
 * only when the kernel is free, and from then on it takes an interrupt to stop it.
 * @param {Model} model @param {FixIndex} asked @param {Waiter} waiter
 * @param {boolean} canInterrupt
 */
export async function verify(model, asked, { signal, onProgress }, canInterrupt) {
  onProgress({ text: "waiting for the kernel", cancel: "button" });
  const cancelled = new Promise((resolve) => signal.addEventListener("abort", resolve));
  await Promise.race([ask(model, "Verify", { method: "wait" }), cancelled]);
  if (signal.aborted) throw new Error("Cancelled.");
  // Until the kernel tells of progress, an interrupt could still hit one of the user's cells.
  onProgress({ text: "starting", cancel: "none" });
  const interrupt = () => kernelOf(model)?.interrupt();
  signal.addEventListener("abort", interrupt);
  try {
    return await ask(model, "Verify", { method: "verify", ...asked }, (text) =>
      onProgress({ text, cancel: canInterrupt ? "button" : "interrupt" }),
    );
  } finally {
    signal.removeEventListener("abort", interrupt);
  }
}
