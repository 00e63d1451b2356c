// What each state of a replica means for the page.

/**
 * Worst first, so that on a phone their tabs are the ones in view.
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

/**
 * 0 if nothing is wrong, and higher for worse.
 * @param {string} state
 */
export function severity(state) {
  return ["starting", "suspect", "ejected", "down"].indexOf(state) + 1;
}
