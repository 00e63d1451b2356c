// The four charts, drawn as SVG paths from one point for each second.

import { count, duration, fill, find, fromTemplate, list, setTone } from "./page.js";

/**
 * @typedef {object} Point The figures of one second.
 * @property {number} in_flight
 * @property {number} queued
 * @property {number} tokens
 * @property {number} streams
 * @property {number} first_token_sum_ms
 * @property {number} first_token_max_ms
 * @property {number} waiting Streams that had no first token yet.
 * @property {number} longest_wait_ms
 */

/**
 * @typedef {object} Caption
 * @property {string} aside
 * @property {string} [more] Follows `aside`, on a wide screen.
 * @property {string} detail
 * @property {boolean} [isAlarming]
 */

/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {number} window How many seconds each value covers.
 * @property {(window: Point[]) => number | null} value
 * @property {(window: Point[], now: Point) => Caption} caption
 * @property {(value: number | null) => string} format
 */

const WIDTH = 300;
const HEIGHT = 60;
const MIN_SPAN_SECONDS = 60;
/** A wait shorter than this raises no warning, however fast other streams were. */
const LONG_WAIT_MS = 2000;
const NO_EVENTS = { tokens: 0, streams: 0, first_token_sum_ms: 0, first_token_max_ms: 0 };

/**
 * @param {Point[]} points
 * @param {keyof Point} field
 */
function sum(points, field) {
  return points.reduce((total, point) => total + point[field], 0);
}

/** @param {Point[]} points */
function meanFirstToken(points) {
  const streams = sum(points, "streams");
  return streams ? sum(points, "first_token_sum_ms") / streams : null;
}

/**
 * The longest wait in progress, if first tokens have stopped coming and it exceeds their mean.
 * @param {Point[]} points
 */
function stalledWait(points) {
  const { streams, longest_wait_ms: wait } = points[points.length - 1];
  return streams === 0 && wait > (meanFirstToken(points) ?? 0) ? wait : null;
}

/** @type {Chart["caption"]} */
function firstTokenCaption(points, { waiting, longest_wait_ms: wait }) {
  const worst = Math.max(...points.map((point) => point.first_token_max_ms));
  const ofPast = sum(points, "streams")
    ? { aside: "mean", more: `; worst ${duration(worst)}` }
    : { aside: "none lately" };
  return {
    ...(stalledWait(points) === null ? ofPast : { aside: "so far" }),
    detail: waiting ? `${count(waiting)} waiting, up to ${duration(wait)}` : "no stream is waiting",
    isAlarming: wait > Math.max(worst, LONG_WAIT_MS),
  };
}

/** @type {Chart[]} */
const CHARTS = [
  {
    title: "Load",
    window: 1,
    value: (w) => sum(w, "in_flight") + sum(w, "queued"),
    caption: (_, now) => ({
      aside: "in total",
      detail: `${count(now.in_flight)} in flight, ${count(now.queued)} queued`,
    }),
    format: count,
  },
  {
    title: "Queue",
    window: 1,
    value: (w) => sum(w, "queued"),
    caption: () => ({ aside: "waiting", detail: "for a replica" }),
    format: count,
  },
  {
    title: "Time to first token",
    window: 10,
    value: (w) => stalledWait(w) ?? meanFirstToken(w),
    caption: firstTokenCaption,
    format: duration,
  },
  {
    title: "Output",
    window: 3,
    value: (w) => sum(w, "tokens") / w.length,
    caption: () => ({ aside: "tokens", detail: "each second" }),
    format: count,
  },
];

/**
 * @param {Point[]} past Oldest first, and empty in the proxy's first second.
 * @param {Omit<Point, keyof typeof NO_EVENTS>} present
 */
export function showCharts(past, present) {
  // The newest point is up to a second old, and would disagree with the tables.
  const history = [...past.slice(0, -1), { ...NO_EVENTS, ...past.at(-1), ...present }];
  const span = Math.max(history.length, MIN_SPAN_SECONDS);
  list(
    find(document, "#charts"),
    CHARTS,
    (chart) => chart.title,
    () => fromTemplate("#chart"),
    (figure, chart) => {
      const windows = history.map((_, index) =>
        history.slice(Math.max(index + 1 - chart.window, 0), index + 1),
      );
      const values = windows.map(chart.value);
      const peak = Math.max(...values.map((value) => value ?? 0));
      const caption = chart.caption(windows[windows.length - 1], history[history.length - 1]);
      setTone(figure, caption.isAlarming ? "warn" : "");
      fill(figure, {
        figcaption: chart.title,
        strong: chart.format(values[values.length - 1]),
        ".aside": caption.aside,
        ".more": caption.more ?? "",
        ".detail": caption.detail,
        ".axis :first-child": `last ${span} s`,
        ".axis :last-child": `peak ${chart.format(peak)}`,
      });
      draw(figure, values, span, peak || 1);
    },
  );
}

/**
 * The newest value is at the right edge, and a missing one leaves a gap.
 * @param {HTMLElement} figure
 * @param {(number | null)[]} values
 * @param {number} span
 * @param {number} top
 */
function draw(figure, values, span, top) {
  /** @type {number[][][]} */
  const runs = [];
  values.forEach((value, index) => {
    if (value === null) return;
    if ((values[index - 1] ?? null) === null) runs.push([]);
    const x = (WIDTH * (span - values.length + index)) / (span - 1);
    runs[runs.length - 1].push([x, HEIGHT - 1 - ((HEIGHT - 4) * value) / top]);
  });
  const lines = runs.map((run) => `M${run[0]} L${run.join(" ")}`);
  const areas = runs.map((run, index) => `${lines[index]} V${HEIGHT} H${run[0][0]} Z`);
  find(figure, ".line").setAttribute("d", lines.join(" "));
  find(figure, ".area").setAttribute("d", areas.join(" "));
}
