// A map of one group's partitions, by node.

import { ask } from "./api.js";
import { bars } from "./chart.js";
import { badge, card, failure, fill, form, h, offer, stateBadge, whole } from "./dom.js";

// A partition stands out at this many times the mean, unless its figure is small anyway.
const TIMES_MEAN = 2;
const ROWS_MIN = 100;
const USES_MIN = 20;
const KINDS = { primary: "Primary", backup: "Backup", arriving: "Being copied", offline: "On a node that is down" };

/** @returns {import("./api.js").Screen} */
export function placement() {
  const cache = h("select", { onchange: () => (location.hash = `placement/${cache.value}`) });
  const [key, verdict, view] = [h("span", "row"), h("p", { role: "status" }), h("div", "stack")];
  const finder = form(locate, h("label", "", "Cache", cache), key, h("button", "", "Find key"));
  const legend = Object.entries(KINDS).map(([kind, text]) => h("span", "quiet", h("span", `cell ${kind}`), ` ${text}`));
  const root = h(
    "div",
    "stack",
    h("div", "card", h("div", "row ends", finder, h("span", "grow"), ...legend), verdict),
    view,
  );
  let [chosen, found] = ["", -1];
  /** @type {{ at: number, partitions: import("./api.js").Partition[] } | undefined} */
  let before;

  async function locate() {
    try {
      const values = [...key.querySelectorAll("input")].map((input) => input.value);
      found = (await ask("locate", { cache: cache.value, key: values })).partition;
      tellOwners();
    } catch (error) {
      found = -1;
      fill(verdict, failure(error));
    }
  }

  function tellOwners() {
    const owners = before?.partitions[found]?.inSync;
    if (!owners) return;
    const backups = owners.slice(1).join(" and ") || "no node";
    fill(verdict, `Partition ${found}: primary on ${owners[0] ?? "no node"}, backups on ${backups}.`);
  }

  async function refresh() {
    const names = (await ask("caches")).map((it) => it.name).toSorted();
    offer(cache, names);
    if (names.includes(chosen) && cache.value !== chosen) cache.value = chosen;
    const name = cache.value;
    if (!name)
      return fill(view, h("p", "quiet", "There is no cache yet. Make one under SQL, or with `wasmgrid load`."));
    const { key: columns, nodes, partitions } = await ask("placement", { cache: name });
    if (name !== cache.value) return;
    if (key.textContent !== columns.join(""))
      fill(key, ...columns.map((column) => h("label", "", column, h("input", { size: 12, required: true }))));
    const seconds = (performance.now() - (before?.at ?? 0)) / 1000;
    const uses = partitions.map((now, at) => {
      const old = before?.partitions[at];
      return old?.uses != null && now.uses !== null && old.inSync[0] === now.inSync[0]
        ? Math.max(0, now.uses - old.uses) / seconds
        : 0;
    });
    before = { at: performance.now(), partitions };
    tellOwners();
    const isWhole = partitions.every((it) => it.rows !== null);
    fill(
      view,
      h(
        "div",
        "cards",
        ...nodes
          .toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }))
          .map((node) => nodeCard(node, partitions, found)),
      ),
      h(
        "div",
        "cards",
        spread(
          "Rows in each partition",
          "skewed",
          partitions.map((it) => it.rows ?? 0),
          ROWS_MIN,
          isWhole,
        ),
        spread("Snapshots and commits a second", "hot", uses, USES_MIN, isWhole),
      ),
    );
  }

  /** @param {string} choice */
  function show(choice) {
    if (choice && choice !== chosen) {
      [chosen, found, before] = [choice, -1, undefined];
      fill(verdict);
    }
  }
  return { root, show, refresh };
}

/**
 * @param {import("./api.js").Member} node
 * @param {import("./api.js").Partition[]} partitions
 * @param {number} found
 */
function nodeCard({ name, zone, state }, partitions, found) {
  const kinds = partitions.map(({ inSync, wanted }) => {
    if (!inSync.includes(name) && !wanted.includes(name)) return undefined;
    if (state === "down") return "offline";
    return inSync[0] === name ? "primary" : inSync.includes(name) ? "backup" : "arriving";
  });
  const count = (/** @type {string} */ kind) => whole(kinds.filter((it) => it === kind).length);
  const cells = kinds.map((kind, at) =>
    h("span", {
      className: `cell ${kind ?? ""} ${kind && at === found ? "found" : ""}`,
      title: `Partition ${at}: ${kind ? KINDS[kind] : "elsewhere"}`,
    }),
  );
  return h(
    "section",
    state === "down" ? "card bad" : "card",
    h(
      "div",
      "row",
      h("h2", "", name),
      stateBadge(state),
      zone && badge(`zone ${zone}`),
      h("span", "quiet grow number", `${count("primary")} primary, ${count("backup")} backup`),
    ),
    h("div", "cells", ...cells),
  );
}

/**
 * @param {string} title
 * @param {string} word What a partition that stands out is called.
 * @param {number[]} values
 * @param {number} least
 * @param {boolean} isWhole
 */
function spread(title, word, values, least, isWhole) {
  if (!isWhole) return card(title, h("p", "quiet", "Not every primary answers."));
  const mean = values.reduce((sum, value) => sum + value, 0) / values.length;
  const standsOut = (/** @type {number} */ at) => (values[at] ?? 0) >= Math.max(least, TIMES_MEAN * mean);
  const [most, marked] = [Math.max(...values), [...values.keys()].filter(standsOut)];
  const list = marked.slice(0, 8).join(", ") + (marked.length > 8 ? "…" : "");
  const caption = h(
    "p",
    "row",
    h("span", "quiet", `Mean ${whole(mean)}, most ${whole(most)}`),
    list && badge(`${word}: ${list}`, "warn"),
  );
  return card(title, bars(values, standsOut), caption);
}
