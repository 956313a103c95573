// `labels`, and the headers that tell the proxy which scope a request comes from.

import { subscribe } from "node:diagnostics_channel";

import { currentScope, proxyUrl, runInScope, shared } from "./context.js";

/** @typedef {import("./index.d.ts").Labels} Labels */

const LABEL_NAMES = ["run", "module", "tags", "reason", "user", "session"];
const MAX_REASON_LENGTH = 1000;
const RUN_ID = /^(?:[^\p{C}\p{Z}]| ){1,200}$/u;
const LOOPBACK_HOSTS = ["127.0.0.1", "localhost", "[::1]"];

/**
 * @param {Labels} [values]
 * @param {() => unknown} [work]
 */
export function labels(values = {}, work) {
  const merged = withOuterLabels(values);
  if (work === undefined) return toHeaders(merged);
  markRequests();
  return runInScope({ labels: merged }, work);
}

/**
 * Check the labels, and add those of the current scope that they do not replace.
 * @param {Labels} values
 * @returns {Labels}
 */
function withOuterLabels(values) {
  if (typeof values !== "object" || values === null) {
    throw new TypeError('playhead.labels takes an object, such as { run: "ticket-42" }.');
  }
  const unknown = Object.keys(values).find((name) => !LABEL_NAMES.includes(name));
  if (unknown) {
    throw new TypeError(`playhead.labels has no label '${unknown}'. Use ${LABEL_NAMES.join(", ")}.`);
  }
  if (values.run != null && !isRunId(String(values.run))) {
    throw new TypeError("a run's id is 1 to 200 printable characters, other than 'last' or only dots");
  }
  const outer = currentScope().labels;
  const given = Object.entries(values).filter(([, value]) => value != null);
  return { ...outer, ...Object.fromEntries(given), tags: { ...outer?.tags, ...values.tags } };
}

/** @param {string} text */
function isRunId(text) {
  return RUN_ID.test(text) && text !== "last" && !/^\.+$/.test(text);
}

/**
 * Write labels as headers. If any has text that a header cannot hold, all of them are percent-encoded.
 * @param {Labels} values
 * @returns {Record<string, string>}
 */
function toHeaders(values) {
  const texts = Object.entries({
    run: String(values.run ?? ""),
    module: String(values.module ?? ""),
    reason: String(values.reason ?? "").slice(0, MAX_REASON_LENGTH),
    user: String(values.user ?? ""),
    session: String(values.session ?? ""),
  });
  const tags = Object.entries(values.tags ?? {}).map(([key, value]) => [key, String(value)]);
  const isPlain = texts.every(([, text]) => fitsInHeader(text)) && tags.every(fitsInTagList);
  const encode = isPlain ? String : percentEncode;

  const headers = texts.map(([name, text]) => [`x-playhead-${name}`, encode(text)]);
  headers.push(["x-playhead-tags", tags.map(([key, value]) => `${encode(key)}=${encode(value)}`).join(",")]);
  if (!isPlain) headers.push(["x-playhead-encoding", "percent"]);
  return Object.fromEntries(headers.filter(([, text]) => text));
}

/**
 * A "%" does not fit, because it would be misread if other labels of the same call are encoded.
 * @param {string} text
 */
function fitsInHeader(text) {
  return /^[ -~]*$/.test(text) && text === text.trim() && !text.includes("%");
}

/** @param {string[]} tag */
function fitsInTagList([key, value]) {
  const hasSeparator = key.includes("=") || (key + value).includes(",");
  return fitsInHeader(key) && fitsInHeader(value) && !hasSeparator;
}

/** @param {string} text */
function percentEncode(text) {
  return encodeURIComponent(text.replace(/\p{Surrogate}/gu, "?"));
}

/** Return the headers for a request to the proxy from the current scope. */
export function scopeHeaders() {
  const scope = currentScope();
  const headers = toHeaders(scope.labels ?? {});
  // A replay that skips a tool must not expect the calls that the tool made.
  if (scope.step) headers["x-playhead-within"] = scope.step;
  return headers;
}

/**
 * From now on, add the scope's headers to each `fetch` that goes to the proxy. Node.js announces every such request on
 * this channel, so it also works for a client that took its own reference to `fetch` long ago.
 */
export function markRequests() {
  shared("isMarkingRequests", () => {
    subscribe("undici:request:create", markRequest);
    return true;
  });
}

/** @param {any} message */
function markRequest({ request }) {
  const headers = Object.entries(scopeHeaders());
  if (headers.length === 0 || !Array.isArray(request.headers) || !isProxy(String(request.origin))) return;

  /** @type {string[]} */
  const namesAndValues = request.headers;
  const ownNames = namesAndValues.filter((_, index) => index % 2 === 0).map((name) => name.toLowerCase());
  for (const [name, value] of headers) {
    if (!ownNames.includes(name)) request.addHeader(name, value);
  }
}

/** @param {string} origin */
function isProxy(origin) {
  if (!URL.canParse(origin) || !URL.canParse(proxyUrl())) return false;
  const target = new URL(origin);
  const proxy = new URL(proxyUrl());
  const areLoopback = LOOPBACK_HOSTS.includes(target.hostname) && LOOPBACK_HOSTS.includes(proxy.hostname);
  return target.origin === proxy.origin || (areLoopback && target.port === proxy.port);
}
