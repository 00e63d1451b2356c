// Calls to the admin port. Each error that they throw is a sentence for an operator.

const TIMEOUT_SECONDS = 5;

export class Unauthorized extends Error {}

/**
 * The token is kept for this tab and sent only by this script, so no other page can use it.
 * @template T
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function call(path, body) {
  const token = sessionStorage.getItem("token");
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
  const response = await fetch(path, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal,
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  }).catch(() => null);
  const json = await response?.json().catch(() => null);
  if (response?.status === 401) throw new Unauthorized("That token is not accepted.");
  if (response?.ok && json) return json;
  if (json?.error?.message) throw new Error(`The proxy says: ${json.error.message}`);
  if (signal.aborted) throw new Error(`The proxy does not answer within ${TIMEOUT_SECONDS} s.`);
  if (!response || response.ok) throw new Error("The proxy does not answer.");
  throw new Error(`The proxy does not answer: something in between gave ${response.status}.`);
}

/** @param {unknown} error From `call`. */
export function explain(error) {
  return /** @type {Error} */ (error).message;
}
