// Warning banners. They overlay the foot of the page, so that nothing moves as they come and go.

import { fill, find, fromTemplate, list } from "./page.js";

/** @type {Set<string>} */
let hidden = new Set();

/**
 * A problem shows for as long as it is in `problems`, or until the operator hides it.
 * @param {string[]} problems
 */
export function showProblems(problems) {
  hidden = new Set(problems.filter((problem) => hidden.has(problem)));
  list(
    find(document, "#problems"),
    problems.filter((problem) => !hidden.has(problem)),
    (problem) => problem,
    () => fromTemplate("#problem"),
    (banner, problem) => {
      fill(banner, { p: problem[0].toUpperCase() + problem.slice(1) });
      find(banner, "button").onclick = () => {
        hidden.add(problem);
        showProblems(problems);
      };
    },
  );
}
