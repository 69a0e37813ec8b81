// The server's answers, and asking for them.

/**
 * @typedef {{ rate: number, median: number | null, slow: number | null }} Sample
 * @typedef {{ name: string, zone: string | null, state: string }} Member
 * @typedef {Member & { address: string, leader: boolean, primaries: number, backups: number, pending: number,
 *   memory: [number, number] | null, diskRoom: number | null, history: [number, Sample][] }} GridNode
 * @typedef {{ summary: string, problems: string[], nodes: GridNode[], span: number }} Cluster
 * @typedef {{ name: string, parent: string | null }} Listed
 * @typedef {{ name: string, type: string }} Column
 * @typedef {{ columns: Column[], rows: (string | null)[][], cut: boolean }} Table
 * @typedef {{ table: Table, command: string, changed: number | null, notices: string[], micros: number }} Outcome
 * @typedef {{ inSync: string[], wanted: string[], rows: number | null, uses: number | null }} Partition
 * @typedef {{
 *   cluster: Cluster,
 *   caches: Listed[],
 *   cache: { columns: (Column & { marks: string[] })[], group: string, partitions: number, backups: number | null,
 *     memoryOnly: boolean, lifetimes: [string, string][], rows: number | null, groupBytes: number | null },
 *   placement: { group: string, key: string[], nodes: Member[], partitions: Partition[] },
 *   locate: { partition: number },
 *   rows: Outcome,
 *   sql: Outcome,
 *   jobs: {
 *     jobs: { name: string, writes: boolean, hash: string, bytes: number }[],
 *     triggers: { name: string, cache: string, job: string, state: string, pending: number, error: string | null }[],
 *     calls: { id: string, kind: string, what: string, nodes: string[], micros: number }[] },
 *   run: { results: { text: string, nodes: string[] }[], table: Table, rowsRead: number, bytesRead: number,
 *     bytesSent: number, micros: number },
 *   cancel: object,
 * }} Answers
 * @typedef {{ root: HTMLElement, show: (choice: string) => void, refresh: (cluster: Cluster) => Promise<void> }} Screen
 */

/**
 * @param {string} name
 * @param {object} body
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
export async function post(name, body, signal) {
  const request = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  };
  const response = await fetch(`api/${name}`, request).catch(() => {
    throw new Error(
      signal?.aborted ? "Stopped. A write may have applied." : "`wasmgrid console` does not answer; start it again.",
    );
  });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

/**
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<Answers[Name]>}
 */
export async function ask(name, body = {}, signal) {
  return (await post(name, body, signal)).json();
}
