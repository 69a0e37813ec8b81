// Deployed jobs, triggers and what is running, and a form to run a job.

import { ask } from "./api.js";
import { meter } from "./chart.js";
import {
  bytes,
  card,
  counted,
  failure,
  fill,
  form,
  h,
  offer,
  resultTable,
  stateBadge,
  table,
  time,
  whole,
} from "./dom.js";

/** @returns {import("./api.js").Screen} */
export function jobs() {
  const [job, cache] = [h("select", { required: true }), h("select", { required: true })];
  const key = h("input", { placeholder: "all rows", size: 12 });
  const args = h("input", { placeholder: "null", spellcheck: false });
  const start = h("button", "main", "Run");
  const [result, running, trouble, known] = [h("div", "stack"), h("div", ""), h("div", "stack"), h("div", "cards")];
  const fields = form(
    run,
    h("label", "", "Job", job),
    h("label", "", "Cache", cache),
    h("label", "", "Affinity key", key),
    h("label", "grow", "Arguments, as JSON", args),
    start,
  );
  const root = h("div", "stack", card("Run a job", fields, result), card("Running", running, trouble), known);
  let isRunning = false;

  async function run() {
    if (isRunning) return;
    isRunning = true;
    fill(result, h("p", "quiet", "Running…"));
    const call = { job: job.value, cache: cache.value, key: key.value || null, args: args.value };
    fill(result, ...(await ask("run", call).then(outcome, (error) => [failure(error)])));
    isRunning = false;
  }

  /** @param {string} id */
  function cancel(id) {
    const onclick = () =>
      ask("cancel", { id }).then(
        () => fill(trouble),
        (error) => fill(trouble, failure(error)),
      );
    return h("button", { id: `cancel-${id}`, onclick }, "Cancel");
  }

  async function refresh() {
    const [all, caches] = await Promise.all([ask("jobs"), ask("caches")]);
    offer(
      job,
      all.jobs.map((it) => it.name),
    );
    offer(cache, caches.map((it) => it.name).toSorted());
    fill(
      running,
      listed(
        ["Kind", "What", "Nodes", "For", ""],
        "No job, query or transaction is running.",
        all.calls.map((it) => [it.kind, it.what, it.nodes.join(", "), time(it.micros), cancel(it.id)]),
      ),
    );
    fill(
      known,
      card(
        "Deployed jobs",
        listed(
          ["Job", "Does", "Module", "Size"],
          "None. Deploy one with `wasmgrid job deploy`.",
          all.jobs.map((it) => [it.name, it.writes ? "writes" : "reads", it.hash.slice(0, 12), bytes(it.bytes)]),
        ),
      ),
      card(
        "Triggers",
        listed(
          ["Trigger", "On", "Job", "State", "Keys waiting"],
          "None. Make one with `wasmgrid trigger create`.",
          all.triggers.map((it) => [it.name, it.cache, it.job, stateBadge(it.state), whole(it.pending)]),
        ),
        ...all.triggers.map((it) => it.error && h("p", "failure", `${it.name}: ${it.error}`)),
      ),
    );
  }
  return { root, show() {}, refresh };
}

/**
 * @param {string[]} heads
 * @param {string} none
 * @param {import("./dom.js").Child[][]} rows
 */
const listed = (heads, none, rows) => (rows.length ? table(heads, rows) : h("p", "quiet", none));

/** @param {import("./api.js").Answers["run"]} it */
function outcome({ results, table: rows, rowsRead, bytesRead, bytesSent, micros }) {
  const top = Math.max(1, bytesRead, bytesSent);
  /** @type {(name: string, count: number, tone: string) => HTMLElement[]} */
  const bar = (name, count, tone) => [h("span", "", name), meter(count / top, tone), h("b", "number", bytes(count))];
  return [
    h("p", { role: "status" }, `It read ${counted(rowsRead, "row")} in ${time(micros)}.`),
    h("div", "chart", ...bar("Read on the nodes", bytesRead, ""), ...bar("Sent back", bytesSent, "good")),
    h(
      "pre",
      { tabIndex: 0 },
      results.map((it) => (results.length > 1 ? `${it.nodes.join(", ")}: ${it.text}` : it.text)).join("\n"),
    ),
    rows.cut && h("p", "quiet", `The first ${counted(rows.rows.length, "row")} that it emitted:`),
    rows.rows.length > 0 && resultTable(rows),
  ];
}
