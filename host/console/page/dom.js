// Building the page. A string only ever becomes a text node, so no name or row is read as markup.

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties Or just its classes.
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...present(children));
  return element;
}

/** @param {Child[]} children */
const present = (children) => children.filter((child) => typeof child === "string" || child instanceof Node);

/**
 * Replaces what is in `parent`, unless it is the same. The focus goes to the element with the id that had it.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const [made, old] = [[...h("div", "", ...children).childNodes], parent.childNodes];
  if (made.length === old.length && made.every((node, at) => node.isEqualNode(old[at] ?? null))) return;
  const focused = parent.contains(document.activeElement) && document.activeElement?.id;
  parent.replaceChildren(...made);
  if (focused) document.getElementById(focused)?.focus();
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {unknown} error */
export const failure = (error) => h("p", { className: "failure", role: "alert" }, messageOf(error));

/**
 * @param {string} title
 * @param {Child[]} children
 */
export const card = (title, ...children) => h("section", "card", h("h2", "", title), ...children);

/**
 * @param {string} text
 * @param {string} [tone]
 */
export const badge = (text, tone = "") => h("span", `badge ${tone}`, text);

/** @param {string} state */
export const stateBadge = (state) =>
  badge(state, { up: "good", running: "good", down: "bad", failing: "bad" }[state] ?? "warn");

/** @param {[string, string][]} pairs */
export const figures = (pairs) =>
  h("dl", "figures", ...pairs.map(([name, value]) => h("div", "", h("dt", "", name), h("dd", "", value))));

/**
 * @param {string[]} heads
 * @param {Child[][]} rows
 * @param {boolean[]} [isNumber]
 */
export function table(heads, rows, isNumber = []) {
  const align = (/** @type {number} */ at) => (isNumber[at] ? "number" : "");
  const head = h("thead", "", h("tr", "", ...heads.map((name, at) => h("th", align(at), name))));
  const body = h("tbody", "", ...rows.map((row) => h("tr", "", ...row.map((cell, at) => h("td", align(at), cell)))));
  return h("div", { className: "scroll", tabIndex: 0 }, h("table", "", head, body));
}

/** @param {import("./api.js").Column} column */
export const isNumeric = (column) => /^(int|float|decimal)/.test(column.type);

/** @param {import("./api.js").Table} result */
export function resultTable({ columns, rows }) {
  const cells = rows.map((row) => row.map((cell) => cell ?? h("i", "quiet", "null")));
  return table(
    columns.map((column) => column.name),
    cells,
    columns.map(isNumeric),
  );
}

/** @param {number | null} count */
export const whole = (count) => (count === null ? "–" : Math.round(count).toLocaleString("en"));

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number | null} count */
export function bytes(count) {
  if (count === null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number | null} micros */
export function time(micros) {
  if (micros === null) return "–";
  return micros < 1e3
    ? `${micros} µs`
    : micros < 1e6
      ? `${(micros / 1e3).toFixed(1)} ms`
      : `${(micros / 1e6).toFixed(1)} s`;
}

/**
 * @param {HTMLSelectElement} select
 * @param {string[]} names
 */
export function offer(select, names) {
  const chosen = select.value;
  fill(select, ...names.map((name) => h("option", { value: name }, name)));
  if (names.includes(chosen) && select.value !== chosen) select.value = chosen;
}

/**
 * @param {() => unknown} submit
 * @param {Child[]} children
 */
export function form(submit, ...children) {
  const element = h("form", "row ends", ...children);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    submit();
  });
  return element;
}
