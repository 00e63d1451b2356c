// A strip with one cell for each replica of a large fleet.

import { count, find, list, setTone } from "./page.js";
import { TONES, severity } from "./states.js";

/** From here on the cells are small. */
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
      const share = severity(replica.state) > 0 ? 1 : load / full;
      setTone(cell, TONES[replica.state] ?? "off");
      cell.style.setProperty("--full", `${Math.round(100 * share)}%`);
      cell.title = `${replica.name}: ${replica.state}, load ${count(load)}`;
      cell.onclick = () => choose(replica.name);
    },
  );
}
