// Knows which proxy the agent runs under, and what applies to the code that is running now.

import { AsyncLocalStorage } from "node:async_hooks";

/**
 * @typedef {object} Scope What asynchronous work inherits from the code that started it.
 * @property {import("./index.d.ts").Labels} [labels]
 * @property {string} [step] The step of the hooked call within which the code runs.
 * @property {() => void} [checkTest] Throws if the code belongs to an offline test that has ended.
 */

/**
 * Return a value that all copies of this package in a process share. A bundler or a test runner may load several.
 * @template Value
 * @param {string} name
 * @param {() => Value} create
 * @returns {Value}
 */
export function shared(name, create) {
  const globals = /** @type {Record<symbol, any>} */ (globalThis);
  return (globals[Symbol.for(`playhead.${name}`)] ??= create());
}

/** @type {AsyncLocalStorage<Scope>} */
const scopes = shared("scopes", () => new AsyncLocalStorage());

/**
 * The tools hooked so far. A replay under Vitest needs this, because it starts after the agent was imported.
 * @type {Set<string>}
 */
export const hookedNames = shared("hookedNames", () => new Set());

/** @returns {Scope} */
export function currentScope() {
  return scopes.getStore() ?? {};
}

/**
 * Run some work in the current scope, with these changes.
 * @template Result
 * @param {Scope} changes
 * @param {() => Result} work
 */
export function runInScope(changes, work) {
  return scopes.run({ ...currentScope(), ...changes }, work);
}

/**
 * Return the proxy's URL, or an empty string outside Playhead. A replay names its proxy again in `PLAYHEAD_REPLAY`,
 * because an agent may load its own `PLAYHEAD_URL` from a file.
 */
export function proxyUrl() {
  return process.env.PLAYHEAD_REPLAY || process.env.PLAYHEAD_URL?.trim() || "";
}

export function inReplay() {
  return Boolean(process.env.PLAYHEAD_REPLAY);
}
