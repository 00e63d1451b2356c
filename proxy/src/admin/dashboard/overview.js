// A strip with one cell for each replica of a large fleet.

import { count, find, list, setTone } from "./page.js";
import { labelOf, severity, toneOf } from "./states.js";

/** With this many replicas or more, the cells are small. */
const DENSE = 150;

/**
 * @param {import("./replicas.js").Replica[]} replicas
 * @param {number} full The load that fills a cell.
 * @param {(name: string) => void} choose
 */
export function showOverview(replicas, full, choose) {
  const overview = find(document, "#overview");
  overview.hidden = replicas.length === 0;
  overview.classList.toggle("dense", replicas.length >= DENSE);
  list(
    overview,
    replicas,
    ({ name, url }) => `${name} ${url}`,
    () => document.createElement("i"),
    (cell, replica) => {
      const load = replica.in_flight + replica.others;
      const share = severity(replica) > 0 ? 1 : load / full;
      setTone(cell, toneOf(replica));
      cell.style.setProperty("--full", `${Math.round(100 * share)}%`);
      cell.title = `${replica.name}: ${labelOf(replica)}, load ${count(load)}`;
      cell.onclick = () => choose(replica.name);
    },
  );
}
