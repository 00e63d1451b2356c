// The table of requests, with its search, its views and a bar for where the time went.

import {
  count,
  duration,
  expandableRow,
  fill,
  fillBar,
  find,
  findInput,
  list,
  setTone,
  tabs,
  timeOfDay,
} from "./page.js";
import { labelOf, severity } from "./states.js";
import { updateInPlace, watchInteraction } from "./freeze.js";

/**
 * @typedef {object} RequestView
 * @property {string} key
 * @property {number} began_at
 * @property {number | null} ended_at
 * @property {string} id
 * @property {string} route
 * @property {string} key_name
 * @property {string} model
 * @property {string} served_model
 * @property {boolean} streamed
 * @property {string} upstream
 * @property {{upstream: string, error: string}[]} earlier
 * @property {string | null} why
 * @property {number | null} status
 * @property {string} outcome
 * @property {string} error
 * @property {number} attempts
 * @property {number} moves
 * @property {number} upload_ms
 * @property {number} queue_ms
 * @property {number | null} first_token_ms
 * @property {number} total_ms
 * @property {number | null} prompt_tokens
 * @property {number} output_tokens
 */

/**
 * @typedef {object} SearchResults
 * @property {RequestView[]} requests
 * @property {number} running
 * @property {boolean} more
 */

const SHOWN = 50;
const TYPING_PAUSE_MS = 150;
/** The proxy truncates every text to this length, so a longer search could not match. */
const MAX_SEARCH_LENGTH = 200;
/** @type {Record<string, string>} */
const TONES = {
  ok: "good",
  cancelled: "off",
  rejected: "warn",
  limited: "warn",
  overloaded: "warn",
  failed: "bad",
};

const filter = findInput("#request-filter");
const body = find(document, "#requests");
const isInUse = watchInteraction(find(document, "#request-table"));
/** The chosen tab, without a search and with one. A new search starts on all matches. */
const views = { browsing: "latest", searching: "all" };
/** @type {{query: string, requests: RequestView[]}} */
let shown = { query: "", requests: [] };
let typing = 0;

function mode() {
  return filter.value.trim() ? "searching" : "browsing";
}

export function requestQuery() {
  const text = filter.value.trim().slice(0, MAX_SEARCH_LENGTH);
  return String(new URLSearchParams({ view: views[mode()], find: text, limit: String(SHOWN) }));
}

/** @param {RequestView} request */
function keyOf(request) {
  return `${request.key} ${request.id}`;
}

/**
 * @param {SearchResults} found
 * @param {string} query The query that `found` is the response to.
 * @param {import("./replicas.js").Replica[]} replicas
 * @param {() => void} refresh
 */
export function showRequests(found, query, replicas, refresh) {
  filter.oninput = () => {
    views.searching = "all";
    clearTimeout(typing);
    typing = setTimeout(refresh, TYPING_PAUSE_MS);
  };
  if (query !== requestQuery()) return;
  showViews(found.running, refresh);

  const isFrozen = isInUse() && query === shown.query && shown.requests.length > 0;
  const requests = isFrozen
    ? updateInPlace(shown.requests, found.requests, keyOf, (request) => request)
    : found.requests;
  shown = { query, requests };
  fill(document, { "#request-note": note(found, isFrozen) });
  const longest = Math.max(1, ...requests.map((request) => request.total_ms));
  const unhealthy = replicas.filter((replica) => severity(replica) > 0);
  const stateByName = new Map(unhealthy.map((replica) => [replica.name, labelOf(replica)]));
  list(
    body,
    requests,
    keyOf,
    () => expandableRow("#request"),
    (row, request) => {
      fillRow(row, request, stateByName.get(request.upstream));
      fillBar(row, phases(request), longest);
    },
  );
}

/**
 * @param {number} running
 * @param {() => void} refresh
 */
function showViews(running, refresh) {
  const choices = [
    ...(mode() === "searching" ? [{ key: "all", label: "All matches" }] : []),
    { key: "latest", label: "Latest" },
    { key: "running", label: `${count(running)} running` },
    { key: "troubled", label: "Failed or retried" },
    { key: "slowest", label: "Slowest" },
    { key: "slowest_start", label: "Slowest to start" },
  ];
  tabs(find(document, "#views"), choices, views[mode()], (key) => {
    views[mode()] = key;
    refresh();
  });
}

/**
 * @param {SearchResults} found
 * @param {boolean} isFrozen
 */
function note(found, isFrozen) {
  if (isFrozen) return "Paused while you are at the list.";
  if (found.more) return `The first ${SHOWN}. A search covers the rest.`;
  if (found.requests.length > 0) return "";
  return mode() === "searching" ? "None here. Older requests are in the log." : "None.";
}

/**
 * @param {HTMLElement} row
 * @param {RequestView} request
 * @param {string | undefined} upstreamState The state of the request's replica, if it is unhealthy.
 */
function fillRow(row, request, upstreamState) {
  const isRunning = request.ended_at === null;
  const prompt = request.prompt_tokens === null ? "" : `${count(request.prompt_tokens)} in, `;
  const attempts = request.attempts > 1 ? ` after ${request.attempts} attempts` : "";
  const moves = request.moves > 1 ? `, moved ${request.moves} times` : ", moved";
  const status = (request.status ?? 0) >= 400 ? ` ${request.status}` : "";
  const tried = [...request.earlier.map(({ upstream }) => upstream), request.upstream];
  const failures = request.earlier.filter(({ error }) => error);
  const errors = [...failures.map(({ upstream, error }) => `${upstream}: ${error}`), request.error];
  const noToken = isRunning ? "not yet" : "none";
  fill(row, {
    ".id": request.id,
    ".when": `${timeOfDay(request.began_at * 1000)} ${request.key_name} ${request.route}`,
    ".model": [...new Set([request.model || "–", request.served_model])]
      .filter(Boolean)
      .join(" → "),
    ".tokens":
      prompt || request.output_tokens ? `${prompt}${count(request.output_tokens)} out` : "",
    ".upstream":
      (tried.join(" → ") || "–") + (isRunning && upstreamState ? ` (${upstreamState})` : ""),
    ".why": request.why ?? "",
    ".state": request.outcome + status + (isRunning ? "" : attempts) + (request.moves ? moves : ""),
    ".error": [...new Set(errors)].filter(Boolean).join("; "),
    ".queued": duration(request.queue_ms),
    ".first-token":
      request.streamed && request.first_token_ms === null
        ? noToken
        : duration(request.first_token_ms),
    ".total": duration(request.total_ms),
  });
  setTone(row, TONES[request.outcome] ?? "live");
}

/**
 * Splits a request's time into phases. Time counts as "answer" only if output came.
 * @param {RequestView} request
 */
function phases(request) {
  const { queue_ms: queue, total_ms: total } = request;
  const wasNeverRead = request.upload_ms === 0 && request.attempts === 0 && queue === 0;
  const upload = wasNeverRead ? total : request.upload_ms;
  const isWholeAnswer = !request.streamed && request.outcome === "ok";
  const answer = isWholeAnswer
    ? total - (request.first_token_ms ?? upload + queue)
    : total - (request.first_token_ms ?? total);
  // A continued stream may also queue after its first token.
  const wait = total - answer - upload - queue;
  return { upload, queue, wait, answer: answer + Math.min(wait, 0) };
}
