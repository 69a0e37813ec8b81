// Chooses the screen, and keeps it and the line of health new.

import { ask } from "./api.js";
import { caches } from "./caches.js";
import { cluster } from "./cluster.js";
import { fill, h, messageOf } from "./dom.js";
import { jobs } from "./jobs.js";
import { placement } from "./placement.js";
import { sql } from "./sql.js";

const REFRESH_MILLISECONDS = 1000;

/** @type {Record<string, import("./api.js").Screen>} */
const screens = { Cluster: cluster(), Placement: placement(), Caches: caches(), SQL: sql(), Jobs: jobs() };
const part = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const [nav, health, main] = [part("nav"), part("#health"), part("main")];

/** @type {import("./api.js").Screen | undefined} */
let current;
/** @type {import("./api.js").Cluster | undefined} */
let known;
/** @type {Set<import("./api.js").Screen>} */
const refreshing = new Set();

function route() {
  const [wanted, choice = ""] = location.hash.slice(1).split("/");
  const name = Object.keys(screens).find((it) => it.toLowerCase() === wanted) ?? "Cluster";
  const link = (/** @type {string} */ it) =>
    h("a", { id: `to-${it}`, href: `#${it.toLowerCase()}`, ariaCurrent: it === name ? "page" : null }, it);
  fill(nav, ...Object.keys(screens).map(link));
  document.title = `${name} · wasmgrid`;
  current = screens[name];
  if (current && main.firstChild !== current.root) main.replaceChildren(current.root);
  current?.show(choice);
  void refresh();
}

async function refresh() {
  const screen = current;
  if (!screen || !known || refreshing.has(screen)) return;
  refreshing.add(screen);
  // If it fails for want of the cluster, the line of health says so.
  await screen.refresh(known).catch(() => {});
  refreshing.delete(screen);
}

async function look() {
  try {
    known = await ask("cluster");
    const more = known.problems.length > 1 ? ` (${known.problems.length - 1} more under Cluster)` : "";
    const isDown = known.nodes.some((node) => node.state === "down");
    say(isDown ? "bad" : known.problems.length ? "warn" : "good", known.summary + more);
    main.classList.remove("stale");
    void refresh();
  } catch (error) {
    say("bad", `The cluster is lost, and what is shown is old. Trying again. ${messageOf(error)}`);
    main.classList.add("stale");
  }
  setTimeout(look, REFRESH_MILLISECONDS * (document.hidden ? 10 : 1));
}

/**
 * @param {string} tone
 * @param {string} text
 */
function say(tone, text) {
  health.className = tone;
  fill(health, text);
}

addEventListener("hashchange", route);
route();
void look();
