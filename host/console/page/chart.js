// Small charts.

import { h, isNumeric } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const BARS_MAX = 60;
// Samples further apart than this are not joined.
const GAP_SECONDS = 7;

/**
 * @param {number} share From 0 to 1.
 * @param {string} [tone]
 */
export function meter(share, tone = "") {
  const bar = h("div", "");
  bar.style.width = `${(100 * share).toFixed(1)}%`;
  return h("div", `meter ${tone}`, bar);
}

/**
 * Lines over the last `span` seconds, on one scale.
 * @param {number} span
 * @param {[number, number | null][][]} lines Each point is its age in seconds, and its value.
 */
export function spark(span, ...lines) {
  const top = Math.max(1, ...lines.flat().map(([, value]) => value ?? 0));
  const svg = document.createElementNS(SVG, "svg");
  for (const [name, value] of Object.entries({
    class: "spark",
    viewBox: `0 -4 ${span} 106`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  })) {
    svg.setAttribute(name, value);
  }
  for (const line of lines) {
    let last = Infinity;
    const steps = line.flatMap(([age, value]) => {
      if (value === null) return [];
      const step = `${last - age > GAP_SECONDS ? "M" : "L"}${(span - age).toFixed(1)} ${(100 - (100 * value) / top).toFixed(1)}h0`;
      last = age;
      return [step];
    });
    svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", steps.join(""));
  }
  return svg;
}

/**
 * A bar for each partition.
 * @param {number[]} values
 * @param {(at: number) => boolean} standsOut
 */
export function bars(values, standsOut) {
  const top = Math.max(1, ...values);
  const each = values.map((value, at) => {
    const bar = h("div", { className: standsOut(at) ? "warn" : "", title: `Partition ${at}: ${Math.round(value)}` });
    bar.style.height = `${((100 * value) / top).toFixed(1)}%`;
    return bar;
  });
  return h("div", "bars", ...each);
}

/**
 * The last column of numbers, by the first column.
 * @param {import("./api.js").Table} result
 */
export function chart({ columns, rows }) {
  const at = columns.findLastIndex(isNumeric);
  if (at < 0) return h("p", "quiet", "A chart needs a column of numbers.");
  const shown = rows.slice(0, BARS_MAX);
  const values = shown.map((row) => Number(row[at])).map((value) => (Number.isFinite(value) ? value : 0));
  const top = Math.max(...values.map(Math.abs)) || 1;
  const cells = shown.flatMap((row, number) => {
    const value = values[number] ?? 0;
    const label = at > 0 ? (row[0] ?? "null") : String(number + 1);
    return [
      h("span", "", label),
      meter(Math.abs(value) / top, value < 0 ? "bad" : ""),
      h("span", "number", row[at] ?? "null"),
    ];
  });
  const caption = `${columns[at]?.name}${at > 0 ? ` by ${columns[0]?.name}` : ""}${rows.length > BARS_MAX ? `, the first ${BARS_MAX}` : ""}`;
  return h("div", "stack", h("p", "quiet", caption), h("div", "chart", ...cells));
}
