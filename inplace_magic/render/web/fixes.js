/** @import { Store } from "./store.js" */
/** @import { Applied, Change, Fix } from "./types.js" */
import { applyFix, editedByHand, isStillThere, undoFix } from "./apply.js";
import { attempt, button, fill, h, notice, prose, section, soft } from "./dom.js";
import { editedStretch, withEdits } from "./edits.js";
import { copyText } from "./export.js";
import { plainLines } from "./listings.js";
import { nextSteps } from "./reruns.js";
import { VerifyControls } from "./verify.js";

const VERDICTS = {
  verified: "✓ Verified. ",
  failed: "✕ Failed verification. ",
  "not-run": "Not verified. ",
};

/**
 * The best fix with the others folded under it, and apart from that the two sides of a choice,
 * which need the whole width.
 * @param {Store} store
 */
export function fixesPanes(store) {
  const [suggested, choice] = [h("div"), h("div")];
  /** Kept, since a verification goes on while another finding is read. @type {HTMLElement[]} */
  const sections = [];
  store.watch(["finding"], () => {
    const { finding } = store.scene;
    sections[finding] ??= fixesOf(finding, store);
    const asks = isChoice(store.summary.findings.at(finding)?.fixes ?? []);
    fill(asks ? suggested : choice);
    fill(asks ? choice : suggested, sections[finding]);
  });
  return { suggested, choice };
}

/** @param {Fix[]} fixes */
function isChoice(fixes) {
  return fixes.length > 1 && fixes[0].scope === "choice";
}

/** @param {number} finding @param {Store} store */
function fixesOf(finding, store) {
  const { fixes = [], advice = "" } = store.summary.findings.at(finding) ?? {};
  if (!fixes.length)
    return advice ? section(["What to do"], h("p", {}, ...prose(advice))) : h("div");
  const cards = fixes.map((_, index) => fixCard(finding, index, store));
  const shown = isChoice(fixes) ? 2 : 1;
  const titled = cards
    .slice(0, shown)
    .map((card, index) => [h("p", {}, h("b", {}, ...prose(fixes[index].title))), card]);
  const more = cards
    .slice(shown)
    .map((card, index) =>
      h("details", {}, h("summary", {}, "Or: ", ...prose(fixes[index + shown].title)), card),
    );
  if (shown === 1) return section(["Suggested fix"], ...titled[0], ...more);
  return section(
    ["Which did you mean?"],
    soft("These compute different things, and the first is likelier."),
    h("div", { class: "im-choice" }, ...titled.map((side) => h("div", {}, ...side))),
    ...more,
  );
}

/** @param {number} finding @param {number} index @param {Store} store */
function fixCard(finding, index, store) {
  const latest = () => store.summary.findings[finding].fixes[index];
  const fix = latest();
  const [status, offer] = [notice(), h("div", { class: "im-fix" })];
  const [explanation, verdict] = [h("p"), h("p", { role: "status" })];
  const copyable = fix.example || fix.changes.some(({ edits }) => edits.length);
  const editable = store.backend.live && fix.changes.length > 0;
  const applicable =
    editable && fix.changes.every(({ source }) => store.summary.sources[source].cell);
  // A warning has no failing backward whose true gradients an edit could be compared with.
  const verifiable = editable && store.summary.findings[finding].severity !== "warning";
  const { apply, undo } = applyButtons(fix, store, status, offer);
  const verify = new VerifyControls(store, finding, index);
  const hint = soft("Verify runs the cell again.");
  const outdated = soft("This was verified for code that you have edited since.");
  outdated.hidden = true;
  store.watch(["summary", "cells"], async () => {
    const notebook = latest().verdict === "verified" && (await store.backend.notebook());
    const edited = notebook ? await editedByHand(store, notebook).catch(() => []) : [];
    outdated.hidden = !edited.length;
    verdict.hidden = !outdated.hidden;
  });
  store.watch(["summary"], () => {
    const now = latest();
    const told = Boolean(now.reason) || now.verdict !== "not-run";
    fill(explanation, ...prose(now.explanation));
    fill(verdict);
    if (told) {
      verdict.dataset.verdict = now.verdict;
      fill(verdict, h("b", {}, VERDICTS[now.verdict]), ...prose(now.reason));
    }
    apply.hidden = now.verdict === "failed";
    hint.hidden = told;
  });
  return h(
    "div",
    { class: "im-fix" },
    ...fix.changes.flatMap((change) => diffOf(change, store)),
    !fix.changes.length && fix.example && codeBlock(fix.example),
    explanation,
    fix.scope === "structural" &&
      soft("This changes the structure of the code, so the choice is yours."),
    verdict,
    outdated,
    h(
      "div",
      { class: "im-row" },
      copyable && copyButton("Copy", () => newLines(fix, store), status),
      ...(verifiable ? [verify.start, applicable && apply, verify.cancel, hint] : []),
      !verifiable && applicable && apply,
      applicable && undo,
    ),
    verify.status,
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

/** @param {Fix} fix @param {Store} store */
async function newLines(fix, store) {
  const parts = fix.changes.map(async ({ source, edits }) => {
    if (fix.scope === "local") return edits.flatMap(({ lines }) => lines);
    // Its new lines alone would not tell where they go.
    return editedStretch(plainLines(await store.listings.atHand(source)), edits);
  });
  return (await Promise.all(parts)).flat().join("\n") || fix.example;
}

/** @param {string} name @param {() => Promise<string>} text @param {HTMLElement} status */
function copyButton(name, text, status) {
  const copy = async () => {
    await copyText(await text(), status);
    fill(status, "Copied.");
  };
  return button({ "data-action": "copy" }, () => attempt(status, copy), name);
}

/** @param {Fix} fix @param {Store} store @param {HTMLElement} status @param {HTMLElement} offer */
function applyButtons(fix, store, status, offer) {
  /** @type {Applied[]} */
  let applied = [];
  const applyIt = async () => {
    applied = [...applied, ...(await applyOrOffer(fix, store, status, offer))];
    undo.hidden = !applied.length;
  };
  const undoIt = async () => undoFix(applied);
  const apply = button(
    { "data-action": "apply", class: "im-primary" },
    () => attempt(status, applyIt),
    "Apply",
  );
  const undo = button({ "data-action": "undo", hidden: "" }, () => attempt(status, undoIt), "Undo");
  store.watch(["cells"], () => {
    if (!applied.length || applied.some(isStillThere)) return;
    applied = [];
    if (undo.matches(":focus")) apply.focus({ preventScroll: true });
    undo.hidden = true;
    fill(status);
  });
  return { apply, undo };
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
    const applied = await applyFix(fix, store, notebook);
    const lead = applied.length ? "Applied to" : "This fix is already in";
    fill(status, `${lead} ${labels.join(" and ")}. `, ...next);
    return applied;
  }
  const repaired = await Promise.all(
    fix.changes.map(async ({ source, edits }) =>
      withEdits(await store.listings.checkedLines(source, []), edits).join("\n"),
    ),
  );
  const paste = `Paste the repaired text over ${labels.join(" and ")}. `;
  fill(status, "This front end gives no access to its cells. ", paste, ...next);
  fill(
    offer,
    ...repaired.flatMap((text, index) => [
      codeBlock(text),
      copyButton(`Copy the repaired ${labels[index]}`, async () => text, status),
    ]),
  );
  return [];
}
