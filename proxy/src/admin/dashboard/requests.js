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
import { inPlace, watchUse } from "./steady.js";

/**
 * @typedef {object} Entry
 * @property {string} key
 * @property {number} began_at
 * @property {number | null} ended_at
 * @property {string} id
 * @property {string} route
 * @property {string} model
 * @property {boolean} streamed
 * @property {string} upstream
 * @property {{upstream: string, error: string}[]} earlier
 * @property {string | null} why
 * @property {number | null} status
 * @property {string} outcome
 * @property {string} error
 * @property {number} attempts
 * @property {number} upload_ms
 * @property {number} queue_ms
 * @property {number | null} first_token_ms
 * @property {number} total_ms
 * @property {number | null} prompt_tokens
 * @property {number} output_tokens
 */

/**
 * @typedef {object} Found
 * @property {Entry[]} requests
 * @property {number} running
 * @property {boolean} more
 */

const SHOWN = 50;
const TYPING_PAUSE_MS = 150;
/** The proxy keeps no more of any text. */
const LONGEST_SEARCH = 200;
/** @type {Record<string, string>} */
const TONES = { ok: "good", cancelled: "off", rejected: "warn", overloaded: "warn", failed: "bad" };

const filter = findInput("#request-filter");
const body = find(document, "#requests");
const isInUse = watchUse(find(document, "#request-table"));
/** The tab for when nothing is searched for, and the tab of the search, which starts wide. */
const views = { browsing: "latest", searching: "all" };
/** @type {{query: string, requests: Entry[]}} */
let shown = { query: "", requests: [] };
let typing = 0;

function mode() {
  return filter.value.trim() ? "searching" : "browsing";
}

export function requestQuery() {
  const text = filter.value.trim().slice(0, LONGEST_SEARCH);
  return String(new URLSearchParams({ view: views[mode()], find: text, limit: String(SHOWN) }));
}

/** @param {Entry} request */
function keyOf(request) {
  return `${request.key} ${request.id}`;
}

/**
 * @param {Found} found
 * @param {string} query What it answers.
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

  const isHeld = isInUse() && query === shown.query && shown.requests.length > 0;
  const requests = isHeld
    ? inPlace(shown.requests, found.requests, keyOf, (request) => request)
    : found.requests;
  shown = { query, requests };
  fill(document, { "#request-note": note(found, isHeld) });
  const longest = Math.max(1, ...requests.map((request) => request.total_ms));
  const unwell = replicas.filter((replica) => severity(replica) > 0);
  const stateByName = new Map(unwell.map((replica) => [replica.name, labelOf(replica)]));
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
 * @param {Found} found
 * @param {boolean} isHeld
 */
function note(found, isHeld) {
  if (isHeld) return "Paused while you are at the list.";
  if (found.more) return `The first ${SHOWN}. A search covers the rest.`;
  if (found.requests.length > 0) return "";
  return mode() === "searching" ? "None here. Older requests are in the log." : "None.";
}

/**
 * @param {HTMLElement} row
 * @param {Entry} request
 * @param {string | undefined} ailment Its replica's state, if that is unwell.
 */
function fillRow(row, request, ailment) {
  const isRunning = request.ended_at === null;
  const prompt = request.prompt_tokens === null ? "" : `${count(request.prompt_tokens)} in, `;
  const attempts = request.attempts > 1 ? ` after ${request.attempts} attempts` : "";
  const status = (request.status ?? 0) >= 400 ? ` ${request.status}` : "";
  const tried = [...request.earlier.map(({ upstream }) => upstream), request.upstream];
  const failures = request.earlier.filter(({ error }) => error);
  const errors = [...failures.map(({ upstream, error }) => `${upstream}: ${error}`), request.error];
  const noToken = isRunning ? "not yet" : "none";
  fill(row, {
    ".id": request.id,
    ".when": `${timeOfDay(request.began_at * 1000)} ${request.route}`,
    ".model": request.model || "–",
    ".tokens":
      prompt || request.output_tokens ? `${prompt}${count(request.output_tokens)} out` : "",
    ".upstream": (tried.join(" → ") || "–") + (isRunning && ailment ? ` (${ailment})` : ""),
    ".why": request.why ?? "",
    ".state": request.outcome + status + (isRunning ? "" : attempts),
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
 * Where its time went. Time is "answer" only if an answer came.
 * @param {Entry} request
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
