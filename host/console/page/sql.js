// The editor, its history, and a statement's result.

import { ask, post } from "./api.js";
import { chart } from "./chart.js";
import { card, counted, failure, fill, h, resultTable, time } from "./dom.js";
import { isPlan, plan } from "./plan.js";

const HISTORY_MAX = 50;

/** @returns {import("./api.js").Screen} */
export function sql() {
  const editor = h("textarea", {
    rows: 7,
    spellcheck: false,
    ariaLabel: "SQL",
    placeholder: "select * from sys.caches",
  });
  const stop = h("button", { disabled: true, onclick: () => running?.abort() }, "Stop");
  const [earlier, result] = [h("div", "list"), h("div", "stack")];
  const buttons = h(
    "div",
    "row",
    h("button", { className: "main", onclick: () => run("") }, "Run"),
    h("button", { onclick: () => run("explain ") }, "Explain"),
    stop,
    h("span", "quiet", "Ctrl+Enter runs"),
  );
  const root = h(
    "div",
    "split",
    card("History", earlier),
    h("div", "stack", h("div", "card", editor, buttons), result),
  );
  /** @type {AbortController | undefined} */
  let running;
  /**
   * Only this tab's, since a later program on the same port could read the origin's lasting storage.
   * @type {string[]}
   */
  let history = JSON.parse(sessionStorage.getItem("history") ?? "[]");

  editor.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      void run("");
    }
  });

  function drawHistory() {
    const recall = (/** @type {string} */ text) => () => {
      editor.value = text;
      editor.focus();
    };
    const items = history.map((text) => h("button", { title: text, onclick: recall(text) }, text));
    fill(earlier, ...(items.length ? items : [h("p", "quiet", "What you run is kept here.")]));
  }

  /** @param {string} prefix */
  async function run(prefix) {
    const text = editor.value.trim();
    if (!text || running) return;
    history = [text, ...history.filter((old) => old !== text)].slice(0, HISTORY_MAX);
    drawHistory();
    running = new AbortController();
    stop.disabled = false;
    fill(result, h("p", "quiet", "Running…"));
    fill(result, await ask("sql", { text: prefix + text }, running.signal).then((it) => outcome(text, it), failure));
    [running, stop.disabled] = [undefined, true];
    sessionStorage.setItem("history", JSON.stringify(history.filter((old) => old.length < 50_000)));
  }

  drawHistory();
  return { root, show() {}, async refresh() {} };
}

/**
 * @param {string} text
 * @param {import("./api.js").Outcome} it
 */
function outcome(text, { table, command, changed, notices, micros }) {
  const lines = table.rows.map((row) => row[0] ?? "");
  if (table.columns.length === 1 && isPlan(lines)) return card("Plan", plan(lines));
  const count = `${table.cut ? "the first " : ""}${counted(changed ?? table.rows.length, "row")}`;
  const hasRows = table.columns.length > 0;
  const summary = h(
    "p",
    { className: "grow", role: "status" },
    h("b", "", command),
    `${hasRows || changed !== null ? `: ${count}` : ""} in ${time(micros)}`,
  );
  const [view, trouble] = [h("div", ""), h("div", "stack")];
  const tabs = Object.entries({ Table: resultTable, Chart: chart }).map(([name, draw]) => {
    const choose = () => {
      for (const other of tabs) other.ariaPressed = String(other === tab);
      fill(view, draw(table));
    };
    /** @type {HTMLButtonElement} */
    const tab = h("button", { onclick: choose }, name);
    return tab;
  });
  const save = h(
    "button",
    { onclick: () => download(text).catch((error) => fill(trouble, failure(error))) },
    "Download CSV",
  );
  if (hasRows) tabs[0]?.click();
  return h(
    "section",
    "card",
    h("div", "row", summary, ...(hasRows ? tabs : []), hasRows && command === "SELECT" && save),
    ...notices.map((notice) => h("p", "quiet", notice)),
    trouble,
    hasRows && view,
  );
}

/**
 * Runs the query again for all its rows. Nothing is saved unless they all arrive.
 * @param {string} text
 */
async function download(text) {
  const href = URL.createObjectURL(await (await post("csv", { text })).blob());
  h("a", { href, download: "result.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
