/** @import { Store } from "./store.js" */
/** @import { Finding, Frame, Label, Moment } from "./types.js" */
import { attempt, button, fill, h, paragraphs, prose, section, soft, step } from "./dom.js";

const SEVERITIES = { error: "✕ Error ", warning: "▲ Warning ", latent: "▲ Latent " };

/** The headline, and a chip for each finding. @param {Store} store @param {HTMLElement} notice */
export function header(store, notice) {
  const headline = h("p", { class: "im-headline" });
  const chips = store.summary.findings.map(({ severity, chip }, finding) =>
    button(
      { class: "im-chip", "data-role": severity },
      () => attempt(notice, () => store.showFinding(finding)),
      h("b", {}, SEVERITIES[severity]),
      chip,
    ),
  );
  const row = chips.length > 0 && h("div", { class: "im-row im-chips" }, ...chips);
  const element = h("div", { class: "im-header" }, headline, row);
  store.watch(["finding"], () => {
    const { finding } = store;
    element.dataset.role = finding?.severity ?? "healthy";
    if (finding) fill(headline, h("b", {}, `${finding.lead}: `), ...prose(finding.message));
    else fill(headline, ...prose(store.summary.headline));
    chips.forEach((chip, index) => {
      chip.setAttribute("aria-pressed", String(index === store.scene.finding));
    });
  });
  return element;
}

/** The tensor's timeline, and the reason. @param {Store} store */
export function explanationPane(store) {
  const element = h("div");
  store.watch(["finding", "summary"], () => {
    const { finding } = store;
    if (!finding) return;
    fill(element, timeline(finding, store), paragraphs("Why it matters", finding.reasons));
  });
  return element;
}

/** The order of the forward, the backwards and the steps. @param {Store} store */
export function loopPane(store) {
  const element = h("div");
  store.watch(["finding"], () => {
    const rows = (store.finding?.loop ?? []).flatMap((row) => loopCells(row, store));
    const table = h("div", { class: "im-loop" }, ...rows);
    fill(element, rows.length > 0 && section(["What ran, in order"], table));
  });
  return element;
}

/** @param {Moment} row @param {Store} store */
function loopCells({ role, word, text, place }, store) {
  const link =
    place &&
    button(
      { class: "im-link", title: store.name(place) },
      () => store.selectLine(place),
      store.shortName(place),
    );
  const tone = role === "step" ? "write" : role === "needed" ? "error" : role;
  return [link || h("span"), h("b", { "data-role": tone }, word), h("span", {}, ...prose(text))];
}

/** The finding's further notes. @param {Store} store */
export function notesPane(store) {
  const element = h("div");
  store.watch(["finding", "summary"], () =>
    fill(element, paragraphs("Also", store.finding?.notes ?? [])),
  );
  return element;
}

/** The call stack of each step. @param {Store} store */
export function stacksPane(store) {
  const element = h("div");
  store.watch(["finding"], () => {
    const labels = (store.finding?.labels ?? []).filter(({ stack }) => stack.length);
    fill(
      element,
      labels.length > 0 &&
        section(["Call stacks"], ...labels.map((label) => callStack(label, store))),
    );
  });
  return element;
}

/** @param {Finding} finding @param {Store} store */
function timeline({ timeline: moments, variable, tensor }, store) {
  const heading = [
    moments.some(({ version }) => version !== null) ? "Versions of " : "History of ",
    variable ? h("code", {}, variable) : "the tensor",
    " ",
    tensor && h("code", {}, tensor),
  ];
  const cards = moments.map((moment) => momentCard(moment, store));
  return cards.length > 0 && section(heading, h("div", { class: "im-timeline" }, ...cards));
}

/** @param {Moment} moment @param {Store} store */
function momentCard({ role, number, text, version, place }, store) {
  return button(
    { class: "im-moment", "data-role": store.tone(role), title: place && store.name(place) },
    () => place && store.selectStep(number, place),
    h("b", {}, step(number), ...prose(version === null ? text : `version ${version}`)),
    version !== null && h("span", {}, ...prose(text)),
    place && soft(store.shortName(place)),
  );
}

/** @param {Label} label @param {Store} store */
function callStack({ role, name, number, place, stack }, store) {
  /** @type {Frame[][]} */
  const runs = [];
  for (const frame of stack) {
    const run = runs.at(-1);
    if (frame.library && run?.[0].library) run.push(frame);
    else runs.push([frame]);
  }
  const rows = runs.map((run) => {
    const frames = run.map((frame) => frameRow(frame, store));
    const summary = h(
      "summary",
      { class: "im-soft" },
      `${run.length} library frame${run.length > 1 ? "s" : ""}`,
    );
    return run[0].library
      ? h("details", {}, summary, h("div", { class: "im-stack" }, ...frames))
      : frames[0];
  });
  const summary = h(
    "summary",
    { "data-role": store.tone(role) },
    step(number),
    name,
    soft(` · ${store.name(place)}`),
  );
  return h("details", {}, summary, h("div", { class: "im-stack" }, ...rows));
}

/** @param {Frame} frame @param {Store} store */
function frameRow({ where, code, place }, store) {
  const link = place
    ? button({ class: "im-link" }, () => store.selectLine(place), where)
    : soft(where);
  return h("div", {}, link, h("p", { class: "im-code" }, code));
}
