// The JSON bodies that describe a hooked call: the request with its arguments, and the response with its outcome.
// What only this package reads is under `restore.js`, so that hooks in other languages leave it alone.

import { ValueEncoder, isError, isPlainObject } from "./encode.js";

/**
 * @typedef {object} Outcome How a call ended.
 * @property {boolean} hasThrown
 * @property {unknown} value What the function returned or threw.
 * @property {unknown[]} [items] What a generator yielded when it was recorded. Its last item counts as its result.
 */

/**
 * Build the request. `uncompared` names the arguments of which it has only the type.
 * @param {string} name
 * @param {unknown[]} args
 * @param {readonly string[]} ignored
 */
export function requestBody(name, args, ignored) {
  const encoded = [];
  const uncompared = [];
  for (const [key, value] of Object.entries(ignored.reduce(withoutPath, nameArguments(args)))) {
    if (value === undefined) continue;
    const encoder = new ValueEncoder();
    encoded.push([key, encoder.encode(value).plain]);
    if (!encoder.isComparable) uncompared.push(key);
  }
  /** @type {Record<string, unknown>} */
  const fields = { name, arguments: Object.fromEntries(encoded) };
  if (uncompared.length > 0) fields.uncompared = uncompared;
  if (ignored.length > 0) fields.ignored = ignored;
  return { json: JSON.stringify(fields), uncompared };
}

/**
 * Name the arguments as a model would: the fields of a leading object by their keys, and the rest by position.
 * @param {unknown[]} args
 * @returns {Record<string, unknown>}
 */
function nameArguments(args) {
  const byPosition = Object.entries(args).filter(([, value]) => !isCallOptions(value));
  const [first] = args;
  const later = byPosition.filter(([position]) => position !== "0");
  if (isPlainObject(first) && !later.some(([position]) => Object.hasOwn(first, position))) {
    return { ...first, ...Object.fromEntries(later) };
  }
  return Object.fromEntries(byPosition);
}

/**
 * Whether a value is what the Vercel AI SDK passes after the model's arguments. It holds the whole conversation.
 * @param {unknown} value
 */
function isCallOptions(value) {
  return isPlainObject(value) && "toolCallId" in value && "messages" in value;
}

/**
 * Return a copy without the value at a dotted path. A path that reaches an array applies to each item.
 * @param {any} value
 * @param {string} path
 * @returns {any}
 */
function withoutPath(value, path) {
  if (Array.isArray(value)) return value.map((item) => withoutPath(item, path));
  const [key, ...rest] = path.split(".");
  if (!isPlainObject(value) || !Object.hasOwn(value, key)) return value;
  if (rest.length === 0) return { ...value, [key]: undefined };
  return { ...value, [key]: withoutPath(value[key], rest.join(".")) };
}

/**
 * Build the response. `lost` describes a part of the result that a replay cannot restore.
 * @param {Outcome} outcome
 * @param {import("./encode.js").Encoded[]} items What the function yielded, if it is a generator.
 * @param {number} durationMs
 */
export function outcomeBody({ hasThrown, value }, items, durationMs) {
  const encoder = new ValueEncoder();
  /** @type {Record<string, unknown>} */
  const restore = {};
  /** @type {Record<string, unknown>} */
  const fields = { duration_ms: durationMs };
  if (items.length > 0) restore.items = items;

  if (hasThrown) {
    const thrown = new ValueEncoder().encode(value);
    restore.thrown = thrown;
    fields.error = summarizeError(value, thrown.plain);
  } else {
    const { plain, recipe } = encoder.encode(value);
    fields.result = plain;
    if (recipe) restore.recipe = recipe;
  }
  if (Object.keys(restore).length > 0) fields.restore = { js: restore };
  return { json: JSON.stringify(fields), lost: encoder.lost };
}

/**
 * JavaScript can throw any value, and not only an error.
 * @param {unknown} thrown
 * @param {unknown} plain
 */
function summarizeError(thrown, plain) {
  if (isError(thrown)) {
    return { type: String(thrown.name), message: String(thrown.message), traceback: String(thrown.stack ?? "") };
  }
  return { message: typeof plain === "string" ? plain : JSON.stringify(plain) };
}

/**
 * Read the response that a tape or a mock has for a call.
 * @param {string} json
 * @param {import("./decode.js").ValueDecoder} decoder
 * @returns {Outcome}
 */
export function readOutcome(json, decoder) {
  const body = JSON.parse(json);
  const restore = body.restore?.js ?? {};
  const items = restore.items?.map((/** @type {any} */ item) => decoder.decode(item.plain, item.recipe));
  if (!body.error) {
    if (!("result" in body)) throw new TypeError("the outcome has neither a result nor an error");
    return { hasThrown: false, value: decoder.decode(body.result, restore.recipe), items };
  }

  const { type, message, traceback } = body.error;
  let value;
  if (restore.thrown) {
    value = decoder.decode(restore.thrown.plain, restore.thrown.recipe);
  } else {
    value = decoder.createError([type], type || "Error", message);
  }
  if (isError(value) && traceback) value.stack = traceback;
  return { hasThrown: true, value, items };
}
