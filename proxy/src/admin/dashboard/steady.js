// Keeps a list's rows where they are while the operator is at it.

/** A finger, unlike a mouse, leaves no sign that it is still near. */
const AFTER_TOUCH_MS = 10_000;

/**
 * Gives a function that says whether the pointer, a finger or the keyboard is at `area`.
 * @param {HTMLElement} area
 */
export function watchUse(area) {
  let touchedAt = -Infinity;
  area.addEventListener("touchstart", () => (touchedAt = performance.now()), { passive: true });
  // After a touch, `:hover` sticks.
  let hovers = true;
  area.onpointerover = (event) => (hovers = event.pointerType !== "touch");
  return () =>
    (hovers && area.matches(":hover")) ||
    area.querySelector("tbody :focus-visible") !== null ||
    performance.now() - touchedAt < AFTER_TOUCH_MS;
}

/**
 * The items of `shown` in their order, each as `fresh` has it, or else as `missing` makes it.
 * @template T
 * @param {T[]} shown
 * @param {T[]} fresh
 * @param {(item: T) => string} keyOf
 * @param {(item: T) => T} missing
 */
export function inPlace(shown, fresh, keyOf, missing) {
  const byKey = new Map(fresh.map((item) => [keyOf(item), item]));
  return shown.map((item) => byKey.get(keyOf(item)) ?? missing(item));
}
