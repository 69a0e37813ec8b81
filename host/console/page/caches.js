// The caches, as the tree that colocation makes, and one of them in full.

import { ask } from "./api.js";
import { badge, bytes, card, failure, figures, fill, h, resultTable, table, whole } from "./dom.js";

const PAGE_ROWS = 25;

/** @returns {import("./api.js").Screen} */
export function caches() {
  const search = h("input", {
    type: "search",
    placeholder: "Filter",
    ariaLabel: "Filter the caches",
    oninput: drawList,
  });
  const [list, about, rows] = [h("div", "list"), h("div", "stack"), h("div", "stack")];
  const root = h("div", "split", h("div", "card", search, list), h("div", "stack", about, rows));
  /** @type {import("./api.js").Listed[]} */
  let all = [];
  let [chosen, paged] = ["", ""];

  function drawList() {
    const children = Map.groupBy(
      all.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true })),
      (it) => it.parent,
    );
    /** @type {(parent: string | null, depth: number) => HTMLElement[]} */
    const under = (parent, depth) =>
      (children.get(parent) ?? []).flatMap(({ name }) => {
        const below = under(name, depth + 1);
        if (!below.length && !name.toLowerCase().includes(search.value.toLowerCase())) return [];
        const link = h(
          "a",
          { id: `cache-${name}`, href: `#caches/${name}`, ariaCurrent: name === chosen ? "true" : null },
          depth > 0 && h("span", { className: "quiet", ariaLabel: "colocated:" }, "└ "),
          name,
        );
        link.style.marginLeft = `${12 * Math.max(0, depth - 0.5)}px`;
        return [link, ...below];
      });
    fill(list, ...under(null, 0));
  }

  async function describe() {
    const cache = chosen;
    if (!cache) return;
    if (paged !== cache) void turn(cache, 0);
    const it = await ask("cache", { cache });
    if (cache !== chosen) return;
    const marks = (/** @type {string[]} */ texts) => h("span", "", ...texts.map((text) => badge(text)));
    fill(
      about,
      card(
        cache,
        figures([
          ["Rows", whole(it.rows)],
          ["Group", it.group],
          ["The group's memory, one copy", bytes(it.groupBytes)],
          ["Partitions", whole(it.partitions)],
          ["Backups", it.backups === null ? "on every node" : whole(it.backups)],
          ["On disk", it.memoryOnly ? "no" : "yes"],
          ...it.lifetimes,
        ]),
        table(
          ["Column", "Type", ""],
          it.columns.map((column) => [column.name, column.type, marks(column.marks)]),
        ),
      ),
    );
  }

  /**
   * @param {string} cache
   * @param {number} page
   */
  async function turn(cache, page) {
    if (paged !== cache) fill(rows);
    paged = cache;
    const made = await ask("rows", { cache, page }).then(({ table: result }) => {
      const [shown, first] = [result.rows.slice(0, PAGE_ROWS), page * PAGE_ROWS];
      /** @type {(text: string, to: number, disabled: boolean) => HTMLElement} */
      const button = (text, to, disabled) =>
        h("button", { id: `page-${text}`, disabled, onclick: () => turn(cache, to) }, text);
      const title = shown.length ? `Rows ${whole(first + 1)} to ${whole(first + shown.length)}` : "No rows";
      const head = h(
        "div",
        "row",
        h("h2", "grow", title),
        button("Reload", page, false),
        button("Previous", page - 1, page === 0),
        button("Next", page + 1, result.rows.length <= PAGE_ROWS),
      );
      return h("section", "card", head, resultTable({ ...result, rows: shown }));
    }, failure);
    if (cache === chosen) fill(rows, made);
  }

  async function refresh() {
    all = await ask("caches");
    if (!all.some((it) => it.name === chosen)) chosen = all[0]?.name ?? "";
    drawList();
    if (!chosen) {
      fill(about, h("p", "quiet", "There is no cache yet. Make one under SQL, or with `wasmgrid load`."));
      fill(rows);
    }
    await describe();
  }

  /** @param {string} choice */
  function show(choice) {
    [chosen, paged] = [choice || chosen, ""];
    drawList();
    describe().catch(() => {});
  }
  return { root, show, refresh };
}
