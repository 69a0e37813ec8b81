// Draws what EXPLAIN gives: some remarks, an empty line, and then operators that are indented below their users.

import { badge, h } from "./dom.js";

/** @param {string[]} lines */
export const isPlan = (lines) => lines.includes("") && /\(about \d+ rows\)$/.test(lines.at(-1) ?? "");

/** @param {string[]} lines */
export function plan(lines) {
  const remarks = lines.slice(0, lines.indexOf(""));
  const joins = remarks.flatMap((line) => {
    const [, join, how] = /^(.*): (local|shuffled), as /s.exec(line) ?? [];
    return join && how ? [{ join, how }] : [];
  });
  /** @type {HTMLElement[]} */
  const lists = [h("ul", "plan")];
  for (const line of lines.slice(remarks.length + 1)) {
    const [, indent = "", text = "", rows = ""] = /^( *)(.*) \((about \d+ rows)\)$/s.exec(line) ?? [];
    const how = /^(Shuffle by|Send to every node)/.test(text)
      ? "moves rows"
      : joins.find((it) => text.startsWith(`${it.join},`))?.how;
    const tone = how === "local" ? "good" : how ? "warn" : "";
    const inputs = h("ul", "");
    lists[indent.length / 2]?.append(
      h("li", "", h("div", `step ${tone}`, how && badge(how, tone), text, h("span", "quiet", rows)), inputs),
    );
    lists[indent.length / 2 + 1] = inputs;
  }
  return h("div", "stack", h("div", "", ...remarks.map((line) => h("p", "quiet", line))), lists[0]);
}
