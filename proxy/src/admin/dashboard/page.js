// Helpers for filling the page. Text goes in only through `textContent` and `title`, never as HTML.

/**
 * @param {ParentNode} parent
 * @param {string} selector
 * @returns {HTMLElement}
 */
export function find(parent, selector) {
  return /** @type {HTMLElement} */ (parent.querySelector(selector));
}

/** @param {string} selector */
export function findInput(selector) {
  return /** @type {HTMLInputElement} */ (find(document, selector));
}

/** @param {string} selector */
export function fromTemplate(selector) {
  const template = /** @type {HTMLTemplateElement} */ (find(document, selector));
  return /** @type {HTMLElement} */ (template.content.children[0].cloneNode(true));
}

/**
 * Leaves unchanged text alone, so that a selection in it survives.
 * @param {ParentNode} parent
 * @param {Record<string, string>} textBySelector
 */
export function fill(parent, textBySelector) {
  for (const [selector, text] of Object.entries(textBySelector)) {
    const element = find(parent, selector);
    if (element.textContent !== text) element.textContent = text;
  }
}

/**
 * Leaves an unchanged tone alone, since setting it would restyle the element.
 * @param {HTMLElement} element
 * @param {string} tone
 */
export function setTone(element, tone) {
  if (element.dataset.tone !== tone) element.dataset.tone = tone;
}

/**
 * @param {ParentNode} row
 * @param {Record<string, number>} amountByClass
 * @param {number} full The amount that fills the bar.
 */
export function fillBar(row, amountByClass, full) {
  for (const [name, amount] of Object.entries(amountByClass)) {
    find(row, `i.${name}`).style.width = `${(100 * Math.max(amount, 0)) / full}%`;
  }
}

/**
 * Gives `parent` one child for each item, in order. An item keeps its element between calls, so
 * that a button is not replaced under the pointer or the keyboard's focus.
 * @template T
 * @param {HTMLElement} parent
 * @param {T[]} items
 * @param {(item: T) => string} keyOf
 * @param {() => HTMLElement} create
 * @param {(element: HTMLElement, item: T) => void} update
 */
export function list(parent, items, keyOf, create, update) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  /** @type {Map<string, HTMLElement>} */
  const kept = new Map();
  for (const child of /** @type {HTMLElement[]} */ (Array.from(parent.children))) {
    const key = child.dataset.key ?? "";
    if (wanted.has(key)) kept.set(key, child);
    else child.remove();
  }
  let next = parent.firstElementChild;
  for (const [key, item] of wanted) {
    const element = kept.get(key) ?? create();
    if (!kept.has(key)) element.dataset.key = key;
    update(element, item);
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/**
 * @param {HTMLElement} parent
 * @param {{key: string, label: string, tone?: string}[]} choices
 * @param {string} chosen
 * @param {(key: string) => void} choose
 */
export function tabs(parent, choices, chosen, choose) {
  list(
    parent,
    choices,
    (choice) => choice.key,
    () => document.createElement("button"),
    (button, choice) => {
      if (button.textContent !== choice.label) button.textContent = choice.label;
      setTone(button, choice.tone ?? "");
      button.ariaPressed = String(choice.key === chosen);
      button.onclick = () => choose(choice.key);
    },
  );
}

/**
 * The second click of a double click lands on whatever the first has put there, so it is ignored.
 * @param {HTMLElement} element
 * @param {() => void} act
 */
export function onSingleClick(element, act) {
  element.onclick = (event) => {
    if (event.detail <= 1) act();
  };
}

/**
 * A row's texts are cut to keep its height fixed. A tooltip or a click shows them whole.
 * @param {string} template
 */
export function expandableRow(template) {
  const row = fromTemplate(template);
  row.onmouseover = ({ target }) => {
    if (target instanceof HTMLElement && target.matches("td > :not(button)"))
      target.title = target.textContent;
  };
  row.onclick = ({ target }) => {
    const isSelecting = getSelection()?.isCollapsed === false;
    if (!isSelecting && !(target instanceof HTMLButtonElement)) row.classList.toggle("open");
  };
  return row;
}

export const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" }).format;

const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** @param {number | null} value */
export function count(value) {
  return value === null ? "–" : wholeNumbers.format(value);
}

/** @param {number | null} milliseconds */
export function duration(milliseconds) {
  if (milliseconds === null) return "–";
  if (milliseconds < 999.5) return `${count(milliseconds)} ms`;
  return `${(milliseconds / 1000).toFixed(milliseconds < 9995 ? 2 : 1)} s`;
}
