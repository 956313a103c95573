// `check` and `handoff`, with which an agent's own code reports on its run.

import { inspect } from "node:util";

import { proxyUrl } from "./context.js";
import { describeFailure, warn } from "./errors.js";
import { labels } from "./labels.js";
import { currentProxy } from "./proxy.js";

/** @typedef {import("./index.d.ts").EventOptions} EventOptions */

const TIMEOUT_MS = 2000;
const MAX_NAME_LENGTH = 200;
const MAX_TEXT_LENGTH = 50_000; // The proxy removes credentials, and then shortens the text further.

/** @type {typeof import("./index.d.ts").check} */
export async function check(name, ok, evidence, options = {}) {
  const passed = Boolean(await ok); // A promise itself is always truthy, and would pass every gate.
  if (!proxyUrl()) return passed;
  try {
    const fields = { name: String(name).slice(0, MAX_NAME_LENGTH), ok: passed, evidence: toText(evidence) };
    await post("checks", fields, options);
  } catch (error) {
    warn(`the check '${name}' was not recorded: ${describeFailure(error)}`);
  }
  return passed;
}

/** @type {typeof import("./index.d.ts").handoff} */
export async function handoff(reason, options = {}) {
  if (!proxyUrl()) return false;
  try {
    await post("handoffs", { reason: toText(reason).trim() || "the agent gave no reason" }, options);
  } catch (error) {
    warn(`the handoff was not recorded, so nobody is told: ${describeFailure(error)}`);
    return false;
  }
  return true;
}

/**
 * @param {string} route
 * @param {object} fields
 * @param {EventOptions} options
 */
function post(route, fields, { run, step }) {
  const headers = /** @type {Record<string, string>} */ (labels({ run }));
  return currentProxy().postEvent(route, JSON.stringify({ ...fields, step }), headers, TIMEOUT_MS);
}

/**
 * Turn any value into text, and cut the middle out of a long text.
 * @param {unknown} value
 */
function toText(value) {
  if (value === undefined || value === null) return "";
  const isReadable = typeof value === "string" || value instanceof Error;
  // A string that `inspect` has cut could end in half a key, which the proxy would not recognize.
  const text = isReadable ? String(value) : inspect(value, { depth: 4, maxStringLength: null });
  if (text.length <= MAX_TEXT_LENGTH) return text;
  const half = MAX_TEXT_LENGTH / 2;
  return `${text.slice(0, half)}\n…\n${text.slice(-half)}`;
}
