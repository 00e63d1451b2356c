// Drains or resumes a replica, after a dialog that asks for confirmation.

import { call, explain } from "./api.js";
import { count, fill, find, onSingleClick } from "./page.js";
import { isHealthy } from "./states.js";

/** @typedef {import("./replicas.js").Replica} Replica */

const dialog = /** @type {HTMLDialogElement} */ (find(document, "#ask"));
const confirm = /** @type {HTMLButtonElement} */ (find(dialog, ".confirm"));
onSingleClick(find(dialog, ".cancel"), () => dialog.close());

/** @param {Replica} replica */
export function actionFor(replica) {
  return replica.state === "draining" ? "Resume" : "Drain";
}

/**
 * @param {Replica} replica
 * @param {Replica[]} fleet
 * @param {() => Promise<void>} refresh
 */
export function askToChange(replica, fleet, refresh) {
  const action = actionFor(replica);
  const isDrain = action === "Drain";
  const fault = replica.fault ? `It is ${replica.fault}.` : "";
  fill(dialog, {
    h2: `${action} ${replica.name}?`,
    ".url": replica.url,
    ".effect": isDrain
      ? `It will get no new requests. Those in flight (${count(replica.in_flight)}) will finish.`
      : "It will get requests whenever it can serve.",
    ".warning": isDrain ? drainWarning(replica, fleet) : fault,
    ".confirm": action,
  });
  confirm.disabled = false;
  onSingleClick(confirm, async () => {
    const ownHandler = confirm.onclick;
    confirm.disabled = true;
    const failure = await call(action.toLowerCase(), { upstream: replica.name }).then(
      () => "",
      explain,
    );
    await refresh();
    // The operator may have gone on to another replica meanwhile.
    if (confirm.onclick !== ownHandler) return;
    confirm.disabled = false;
    fill(dialog, { ".warning": failure });
    if (!failure) dialog.close();
  });
  dialog.showModal();
}

/**
 * @param {Replica} replica
 * @param {Replica[]} fleet
 */
function drainWarning(replica, fleet) {
  const others = fleet.filter((other) => other.name !== replica.name && isHealthy(other.state));
  if (others.length === 0) return "No other replica is healthy.";
  const lost = (replica.models ?? []).filter(
    (model) => !others.some((other) => other.models?.includes(model) ?? true),
  );
  return lost.length > 0 ? `No other healthy replica serves ${lost.join(", ")}.` : "";
}
