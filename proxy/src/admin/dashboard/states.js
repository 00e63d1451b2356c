// What each state of a replica means for the page.

/**
 * Each state's colour. The worst states come first, so that on a phone their tabs are in view.
 * @type {Record<string, string>}
 */
export const TONES = {
  down: "bad",
  ejected: "bad",
  suspect: "warn",
  starting: "warn",
  draining: "off",
  warming: "warn",
  busy: "good",
  ready: "good",
};

/** @param {string} state */
export function isHealthy(state) {
  return ["ready", "busy", "warming"].includes(state);
}

/** @typedef {Pick<import("./replicas.js").Replica, "state" | "fault">} Condition */

/** @param {Condition} replica */
export function labelOf({ state, fault }) {
  return fault ? `${state}, ${fault}` : state;
}

/** @param {Condition} replica */
export function toneOf({ state, fault }) {
  return TONES[fault ?? state] ?? "off";
}

/**
 * Returns 0 if nothing is wrong, and a higher number for a worse state.
 * @param {Condition} replica
 */
export function severity({ state, fault }) {
  return ["starting", "suspect", "ejected", "down"].indexOf(fault ?? state) + 1;
}
