// The nodes.

import { meter, spark } from "./chart.js";
import { badge, bytes, card, figures, fill, h, stateBadge, time, whole } from "./dom.js";

const SPAN_SECONDS_MIN = 60;

/** @returns {import("./api.js").Screen} */
export function cluster() {
  const root = h("div", "stack");
  /** @param {import("./api.js").Cluster} it */
  async function refresh({ problems, nodes, span }) {
    const oldest = Math.max(...nodes.map((node) => node.history[0]?.[0] ?? 0));
    const shown = Math.min(span, Math.max(1, Math.ceil(oldest / SPAN_SECONDS_MIN)) * SPAN_SECONDS_MIN);
    fill(
      root,
      problems.length > 1 && card("What to do", h("ul", "problems", ...problems.map((text) => h("li", "", text)))),
      h("div", "cards", ...nodes.map((node) => nodeCard(node, shown))),
    );
  }
  return { root, show() {}, refresh };
}

/**
 * @param {import("./api.js").GridNode} node
 * @param {number} span
 */
function nodeCard(node, span) {
  const { history, memory } = node;
  const last = memory ? history.at(-1)?.[1] : undefined;
  /** @type {(name: keyof import("./api.js").Sample) => [number, number | null][]} */
  const line = (name) => history.map(([age, sample]) => [age, sample[name]]);
  /** @type {(name: string, value: string) => HTMLElement} */
  const caption = (name, value) => h("p", "row", h("span", "quiet grow", name), value);
  return h(
    "section",
    node.state === "down" ? "card bad" : "card",
    h(
      "div",
      "row",
      h("h2", "", node.name),
      stateBadge(node.state),
      node.leader && badge("leads Raft"),
      node.zone && badge(`zone ${node.zone}`),
      h("span", "quiet grow number", node.address),
    ),
    figures([
      ["Primaries", whole(node.primaries)],
      ["Backups", whole(node.backups)],
      ["Pending", whole(node.pending)],
      ["Disk left", bytes(node.diskRoom)],
    ]),
    caption("Memory", memory ? `${bytes(memory[0])} of ${bytes(memory[1])}` : "–"),
    meter(memory ? memory[0] / memory[1] : 0),
    caption(`Requests a second, last ${span / 60} min`, whole(last?.rate ?? null)),
    spark(span, line("rate")),
    caption("Half, and 99%, answered within", last?.median ? `${time(last.median)}, ${time(last.slow)}` : "–"),
    spark(span, line("median"), line("slow")),
  );
}
