// Restores a value from the plain JSON and the recipe that encode.js wrote.

import { SCALARS } from "./encode.js";
import { warn } from "./errors.js";

/**
 * @typedef {import("./encode.js").Recipe} Recipe
 * @typedef {NonNullable<import("./index.d.ts").ToolOptions["errors"]>} ErrorClasses
 */

const ERROR_CLASSES = [Error, AggregateError, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError];

/** A value was recorded without the data that it takes to restore it. The message says what the value was. */
export class LostValueError extends Error {}

/** Restores the outcomes of one tool. */
export class ValueDecoder {
  #errorClasses;
  #refuse;

  /**
   * @param {ErrorClasses} errorClasses The user's own classes. A tape cannot make any other code run.
   * @param {(reason: string) => never} refuse Fails the replay, if the agent reads a property that was not recorded.
   */
  constructor(errorClasses, refuse) {
    this.#errorClasses = [...errorClasses, ...ERROR_CLASSES];
    this.#refuse = refuse;
  }

  /**
   * @param {any} plain
   * @param {Recipe} [recipe]
   * @returns {any}
   */
  decode(plain, recipe) {
    if (!recipe) return plain;
    if (Object.hasOwn(SCALARS, recipe.type)) return SCALARS[recipe.type].decode(plain);
    switch (recipe.type) {
      case "Array":
        return this.#decodeItems(plain, recipe);
      case "Set":
        return new Set(this.#decodeItems(plain, recipe));
      case "Map":
        return new Map(this.#decodeItems(plain, recipe));
      case "Object":
        return this.#decodeObject(plain, recipe);
      case "Object with no prototype":
        return Object.setPrototypeOf(this.#decodeObject(plain, recipe), null);
      case "Error":
        return this.#decodeError(plain, recipe);
      default:
        throw new LostValueError(recipe.description ?? `a type that this version does not know, ${recipe.type}`);
    }
  }

  /**
   * @param {any[]} plain
   * @param {Recipe} recipe
   */
  #decodeItems(plain, recipe) {
    return plain.map((item, index) => this.decode(item, recipe.parts?.[index]));
  }

  /**
   * @param {Record<string, unknown>} plain
   * @param {Recipe} recipe
   */
  #decodeObject(plain, recipe) {
    const keys = recipe.keys ?? Object.keys(plain);
    return Object.fromEntries(keys.map((key) => [key, this.#decodeField(plain, recipe, key)]));
  }

  /**
   * @param {Record<string, unknown>} plain
   * @param {Recipe} recipe
   * @param {string} key
   */
  #decodeField(plain, { parts = {} }, key) {
    if (!Object.hasOwn(plain, key)) return undefined;
    if (!Object.hasOwn(parts, key)) return plain[key];
    return this.decode(plain[key], parts[key]);
  }

  /**
   * @param {Record<string, any>} plain
   * @param {Recipe} recipe
   */
  #decodeError(plain, recipe) {
    const classes = recipe.classes ?? [];
    const error = this.createError(classes, plain.name, plain.message);
    if (error.constructor.name !== classes[0]) {
      warn(`a replayed ${classes[0]} is only a stand-in. For instanceof to hold, add the class to its tool's errors.`);
    }
    for (const key of Object.keys(plain)) {
      Object.defineProperty(error, key, { configurable: true, ...this.#describeProperty(plain, recipe, key) });
    }
    return error;
  }

  /**
   * Build an error of the first of the named classes that is known, without running its constructor.
   * @param {string[]} classNames
   * @param {string} name
   * @param {string} message
   * @returns {Error}
   */
  createError(classNames, name, message) {
    if (classNames[0] === "DOMException") return new DOMException(message, name); // as from an AbortSignal
    const known = classNames.flatMap((className) => this.#errorClasses.filter((type) => type.name === className));
    const error = Reflect.construct(Error, [message], known[0] ?? Error);
    return Object.defineProperty(error, "name", { value: name, configurable: true, writable: true });
  }

  /**
   * An error is still of use without a property such as an HTTP response, so only reading that property fails.
   * @param {Record<string, unknown>} plain
   * @param {Recipe} recipe
   * @param {string} key
   * @returns {PropertyDescriptor}
   */
  #describeProperty(plain, recipe, key) {
    try {
      return { value: this.#decodeField(plain, recipe, key), writable: true, enumerable: recipe.keys?.includes(key) };
    } catch (problem) {
      if (!(problem instanceof LostValueError)) throw problem;
      const reason = `the agent read its error's '${key}', which held ${problem.message}. Throw plain data instead`;
      return { get: () => this.#refuse(reason) };
    }
  }
}
