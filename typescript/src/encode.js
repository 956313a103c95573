// Encodes a value as plain JSON, which people and models read, and a recipe with the types that JSON would lose.
// decode.js restores it. Recipes are on users' tapes: you can add types and keys, but you must not change these.

import { types } from "node:util";

/**
 * @typedef {object} Recipe
 * @property {string} type The kind of value. It is "lost" for one that cannot be restored.
 * @property {Record<string, Recipe>} [parts] The recipes of those fields or items that need one.
 * @property {string[]} [keys] All keys of an object that has `undefined` fields, or an error's enumerable keys.
 * @property {string[]} [classes] The names of an error's class and of its base classes.
 * @property {string} [description] What a lost value was.
 *
 * @typedef {{ plain: any, recipe?: Recipe }} Encoded
 */

const MAX_DEPTH = 80;
const MAX_CYCLES = 100; // A densely linked graph has too many cycles to follow them all.

/**
 * The types that are written as one string or number.
 * @type {Record<string, { fits: (value: any) => boolean, encode: (value: any) => any, decode: (plain: any) => any }>}
 */
export const SCALARS = {
  undefined: { fits: (value) => value === undefined, encode: () => null, decode: () => undefined },
  "-0": { fits: (value) => Object.is(value, -0), encode: () => 0, decode: () => -0 },
  number: { fits: (value) => typeof value === "number" && !Number.isFinite(value), encode: String, decode: Number },
  BigInt: { fits: (value) => typeof value === "bigint", encode: String, decode: BigInt },
  Date: { fits: isDate, encode: (date) => date.toJSON(), decode: (text) => new Date(text ?? NaN) },
  URL: { fits: isInstance("URL"), encode: String, decode: (text) => new URL(text) },
  RegExp: { fits: isInstance("RegExp"), encode: String, decode: parseRegExp },
  Buffer: { fits: isInstance("Buffer"), encode: toBase64, decode: (text) => Buffer.from(text, "base64") },
  Uint8Array: { fits: isInstance("Uint8Array"), encode: toBase64, decode: fromBase64 },
  ArrayBuffer: { fits: isInstance("ArrayBuffer"), encode: toBase64, decode: (text) => fromBase64(text).buffer },
};
const SCALAR_ENTRIES = Object.entries(SCALARS);

/** Encodes one value, and remembers what it could not keep. */
export class ValueEncoder {
  /** The first part of the value that a replay cannot restore, or an empty string. */
  lost = "";
  /** Whether the JSON has all the value's data, so that a replay can tell it from another value. */
  isComparable = true;
  /** @type {Set<object>} */
  #ancestors = new Set();
  #cycles = 0;

  /**
   * @param {any} value
   * @returns {Encoded}
   */
  encode(value) {
    if (isJsonScalar(value)) return { plain: value };
    if (typeof value === "function" || typeof value === "symbol") return this.#lose(`a ${typeof value}`);
    for (const [type, scalar] of SCALAR_ENTRIES) {
      if (scalar.fits(value)) return { plain: scalar.encode(value), recipe: { type } };
    }

    if (this.#ancestors.has(value)) this.#cycles += 1;
    if (this.#ancestors.has(value) || this.#cycles > MAX_CYCLES) return this.#lose("a circular reference");
    if (this.#ancestors.size > MAX_DEPTH) return this.#lose(`more than ${MAX_DEPTH} levels of nesting`);
    this.#ancestors.add(value);
    try {
      return this.#encodeContainer(value);
    } catch {
      return this.#lose("a getter that throws");
    } finally {
      this.#ancestors.delete(value);
    }
  }

  /**
   * @param {any} value
   * @returns {Encoded}
   */
  #encodeContainer(value) {
    if (isPlainObject(value)) return this.#encodeObject(value);
    if (isError(value)) return this.#encodeError(value);
    const type = className(value);
    if (Array.isArray(value) && type === "Array") return this.#encodeItems(value, type);
    if ((types.isMap(value) && type === "Map") || (types.isSet(value) && type === "Set")) {
      return this.#encodeItems(value, type);
    }

    const description = `an instance of ${type}`;
    if (typeof value.toJSON !== "function") return this.#lose(description);
    this.lost ||= description;
    return { plain: this.encode(value.toJSON()).plain, recipe: { type: "lost", description } };
  }

  /**
   * @param {Iterable<unknown>} collection
   * @param {string} type
   * @returns {Encoded}
   */
  #encodeItems(collection, type) {
    const items = Array.from(collection, (item) => this.encode(item));
    const plain = items.map((item) => item.plain);
    const parts = recipesOf(Object.entries(items));
    if (type === "Array" && !parts) return { plain };
    return { plain, recipe: { type, parts } };
  }

  /**
   * Fields that are `undefined` stay out of the JSON, as they stay out of what the model is sent.
   * @param {object} object
   * @returns {Encoded}
   */
  #encodeObject(object) {
    const entries = Object.entries(object);
    const defined = entries.filter(([, value]) => value !== undefined);
    const { plain, parts } = this.#encodeFields(defined);
    const type = Object.getPrototypeOf(object) ? "Object" : "Object with no prototype";
    const keys = defined.length < entries.length ? entries.map(([key]) => key) : undefined;
    if (type === "Object" && !parts && !keys) return { plain };
    return { plain, recipe: { type, parts, keys } };
  }

  /**
   * @param {any} error
   * @returns {Encoded}
   */
  #encodeError(error) {
    const ownKeys = Object.getOwnPropertyNames(error).filter((key) => key !== "stack");
    const keys = [...new Set(["name", "message", ...ownKeys])];
    const { plain, parts } = this.#encodeFields(keys.map((key) => [key, error[key]]));

    const classes = [];
    for (let base = error; Object.getPrototypeOf(base); base = Object.getPrototypeOf(base)) {
      classes.push(className(base));
    }
    return { plain, recipe: { type: "Error", parts, classes, keys: Object.keys(error) } };
  }

  /** @param {[string, unknown][]} entries */
  #encodeFields(entries) {
    /** @type {[string, Encoded][]} */
    const fields = entries.map(([key, value]) => [key, this.encode(value)]);
    return { plain: Object.fromEntries(fields.map(([key, field]) => [key, field.plain])), parts: recipesOf(fields) };
  }

  /**
   * @param {string} description
   * @returns {Encoded}
   */
  #lose(description) {
    this.lost ||= description;
    this.isComparable = false;
    return { plain: `<${description}>`, recipe: { type: "lost", description } };
  }
}

/**
 * Collect the recipes of the parts that have one, or return undefined if none has.
 * @param {[string, Encoded][]} parts
 * @returns {Record<string, Recipe> | undefined}
 */
function recipesOf(parts) {
  const recipes = parts.filter(([, part]) => part.recipe).map(([key, part]) => [key, part.recipe]);
  return recipes.length > 0 ? Object.fromEntries(recipes) : undefined;
}

/** @param {unknown} value */
function isJsonScalar(value) {
  if (typeof value === "number") return Number.isFinite(value) && !Object.is(value, -0);
  return value === null || typeof value === "string" || typeof value === "boolean";
}

// The tests below avoid `instanceof`, which fails for a value from another realm, as in some test runners.

/**
 * @param {unknown} value
 * @returns {value is Record<string, unknown>}
 */
export function isPlainObject(value) {
  if (typeof value !== "object" || value === null) return false;
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || (Object.getPrototypeOf(prototype) === null && className(value) === "Object");
}

/**
 * @param {unknown} value
 * @returns {value is Error}
 */
export function isError(value) {
  return types.isNativeError(value) || value instanceof Error;
}

/**
 * A test's fake clock replaces the global `Date` with a subclass.
 * @param {unknown} value
 */
function isDate(value) {
  return types.isDate(value) && (className(value) === "Date" || Object.getPrototypeOf(value) === Date.prototype);
}

/** @param {string} name */
function isInstance(name) {
  return (/** @type {unknown} */ value) => typeof value === "object" && className(value) === name;
}

/**
 * @param {unknown} value
 * @returns {string}
 */
function className(value) {
  return Object.getPrototypeOf(value)?.constructor?.name || "a class with no name";
}

/** @param {any} bytes */
function toBase64(bytes) {
  return Buffer.from(bytes).toString("base64");
}

/** @param {string} text */
function fromBase64(text) {
  return new Uint8Array(Buffer.from(text, "base64"));
}

/** @param {string} text */
function parseRegExp(text) {
  const end = text.lastIndexOf("/");
  return new RegExp(text.slice(1, end), text.slice(end + 1));
}
