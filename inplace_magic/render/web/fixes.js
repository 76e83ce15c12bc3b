/** @import { Store } from "./store.js" */
/** @import { Change, Fix } from "./types.js" */
import { applyFix } from "./apply.js";
import { attempt, button, fill, h, notice, prose, section, soft } from "./dom.js";
import { copyText } from "./export.js";
import { nextSteps } from "./reruns.js";

const VERDICTS = {
  verified: "✓ Verified. ",
  failed: "✕ Failed verification. ",
  "not-run": "Not verified. ",
};
const VERIFY_HINT =
  "Runs the cell again on copies of your variables. Its outside effects happen again.";

/** The best fix, with the others folded under it. @param {Store} store */
export function fixesPane(store) {
  const element = h("div");
  store.watch(["finding", "summary"], () => {
    const { fixes = [], advice = "" } = store.finding ?? {};
    const [best, ...others] = fixes.map((fix) => fixCard(fix, store));
    const more = others.map((card, index) =>
      h("details", {}, h("summary", {}, "Or: ", ...prose(fixes[index + 1].title)), card),
    );
    const focused = element.contains(document.activeElement);
    if (best)
      fill(
        element,
        section(["Suggested fix"], h("p", {}, h("b", {}, ...prose(fixes[0].title))), best, ...more),
      );
    else fill(element, advice && section(["What to do"], h("p", {}, ...prose(advice))));
    if (focused) element.querySelector("button")?.focus({ preventScroll: true });
  });
  return element;
}

/** @param {Fix} fix @param {Store} store */
function fixCard(fix, store) {
  const [status, offer] = [notice(), h("div", { class: "im-fix" })];
  const text = fix.changes.map(({ copy }) => copy).join("\n") || fix.example;
  const editable = store.backend.live && fix.changes.length > 0;
  const applicable =
    editable && fix.verdict !== "failed" && fix.changes.every(({ repaired }) => repaired !== null);
  const apply = () => attempt(status, () => applyOrOffer(fix, store, status, offer));
  const verify = () =>
    attempt(status, () => {
      fill(status, "Verifying: the cell is running again…");
      return store.verify();
    });
  return h(
    "div",
    { class: "im-fix" },
    ...fix.changes.flatMap((change) => diffOf(change, store)),
    !fix.changes.length && fix.example && codeBlock(fix.example),
    fix.explanation && h("p", {}, ...prose(fix.explanation)),
    fix.scope === "structural" &&
      soft("This changes the structure of the code, so the choice is yours."),
    (fix.reason || fix.verdict !== "not-run") &&
      h(
        "p",
        { "data-verdict": fix.verdict },
        h("b", {}, VERDICTS[fix.verdict]),
        ...prose(fix.reason),
      ),
    h(
      "div",
      { class: "im-row" },
      text && copyButton("Copy", text, status),
      editable && button({ "data-action": "verify", title: VERIFY_HINT }, verify, "Verify"),
      applicable && button({ "data-action": "apply", class: "im-primary" }, apply, "Apply"),
      editable && fix.verdict === "not-run" && soft("Verify runs the cell again."),
    ),
    status,
    offer,
  );
}

/** @param {Change} change @param {Store} store */
function diffOf({ source, hunks }, store) {
  const diff = hunks.flat();
  const width = Math.max(...diff.map(([, line]) => String(line).length));
  // Deep in a class, the indentation would push the change out of sight.
  const indent = Math.min(
    ...diff.filter(([, , text]) => text.trim()).map(([, , text]) => text.search(/\S/)),
  );
  const rows = hunks.flatMap((hunk, index) => [
    index > 0 && h("div", { class: "im-soft im-hole" }, "⋯"),
    ...hunk.map(([sign, line, text]) =>
      h(
        "div",
        { "data-sign": sign },
        `${String(line).padStart(width)} ${sign} ${text.slice(indent)}`,
      ),
    ),
  ]);
  const { sources } = store.summary;
  return [
    sources.length > 1 && soft(sources[source].label),
    h("div", { class: "im-diff im-code" }, ...rows),
  ];
}

/** @param {string} text */
function codeBlock(text) {
  return h("div", { class: "im-diff im-code" }, h("div", {}, text));
}

/** @param {string} name @param {string} text @param {HTMLElement} status */
function copyButton(name, text, status) {
  const copy = async () => {
    await copyText(text, status);
    fill(status, "Copied.");
  };
  return button({ "data-action": "copy" }, () => attempt(status, copy), name);
}

/**
 * Where the notebook's cells cannot be reached, offer their repaired text.
 * @param {Fix} fix @param {Store} store @param {HTMLElement} status @param {HTMLElement} offer
 */
async function applyOrOffer(fix, store, status, offer) {
  const sources = fix.changes.map(({ source }) => source);
  const labels = sources.map((source) => store.summary.sources[source].label);
  const notebook = await store.backend.notebook();
  const next = nextSteps(store, sources, notebook);
  fill(offer);
  if (notebook) {
    const lead = (await applyFix(fix, store, notebook)) ? "Applied to" : "This fix is already in";
    const done = `${lead} ${labels.join(" and ")}. `;
    fill(status, done, ...next, " Undo in the cell takes the edit back.");
    return;
  }
  const paste = `Paste the repaired text over ${labels.join(" and ")}. `;
  fill(status, "This front end gives no access to its cells. ", paste, ...next);
  fill(
    offer,
    ...fix.changes.flatMap(({ repaired }, index) => [
      codeBlock(repaired ?? ""),
      copyButton(`Copy the repaired ${labels[index]}`, repaired ?? "", status),
    ]),
  );
}
