// Freezes the order of a table's rows while the operator is pointing at it or touching it.

/** A touch freezes a table for this long, since a finger does not hover. */
const AFTER_TOUCH_MS = 10_000;

/**
 * Returns a function that says whether the pointer, a finger or the keyboard is in `area`.
 * @param {HTMLElement} area
 */
export function watchInteraction(area) {
  let touchedAt = -Infinity;
  area.addEventListener("touchstart", () => (touchedAt = performance.now()), { passive: true });
  // `:hover` stays set after a touch, so it counts only for a mouse or a pen.
  let hovers = true;
  area.onpointerover = (event) => (hovers = event.pointerType !== "touch");
  return () =>
    (hovers && area.matches(":hover")) ||
    area.querySelector("tbody :focus-visible") !== null ||
    performance.now() - touchedAt < AFTER_TOUCH_MS;
}

/**
 * Keeps the order of `shown`, and replaces each item by its match in `fresh`, or by `missing(item)`.
 * @template T
 * @param {T[]} shown
 * @param {T[]} fresh
 * @param {(item: T) => string} keyOf
 * @param {(item: T) => T} missing
 */
export function updateInPlace(shown, fresh, keyOf, missing) {
  const byKey = new Map(fresh.map((item) => [keyOf(item), item]));
  return shown.map((item) => byKey.get(keyOf(item)) ?? missing(item));
}
