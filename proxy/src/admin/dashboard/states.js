// What each state of a replica means for the page.

/** @type {Record<string, string>} */
export const TONES = {
  ready: "good",
  busy: "good",
  warming: "warn",
  starting: "warn",
  suspect: "warn",
  draining: "off",
  ejected: "bad",
  down: "bad",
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
