// `tool` and `tools`, which put a hook in front of a function to record its calls, and to answer them in a replay.

import { currentScope, hookedNames, inReplay, proxyUrl } from "./context.js";
import { HookedCall } from "./hooked-call.js";
import { currentProxy } from "./proxy.js";

/**
 * @typedef {import("./hooked-call.js").Hook} Hook
 * @typedef {import("./index.d.ts").ToolOptions} ToolOptions
 * @typedef {(...args: any[]) => any} AnyFunction
 */

const MAX_NAME_LENGTH = 200;
const HOOKED = Symbol.for("playhead.hooked");

/**
 * @param {any[]} parameters A name, a function and options. The name may be left out if the function has one.
 * @returns {AnyFunction}
 */
export function tool(...parameters) {
  if (typeof parameters[0] === "function") parameters.unshift(parameters[0].name);
  const [name, run, options = {}] = parameters;
  if (typeof name !== "string" || !name || typeof run !== "function") {
    throw new TypeError(
      'playhead.tool takes a name and a function, as in tool("book_hotel", async (input) => ...). ' +
        "For the Vercel AI SDK's tools, use playhead.tools({ book_hotel }).",
    );
  }
  if (run[Symbol.toStringTag] === "GeneratorFunction") {
    throw new TypeError(`playhead.tool cannot record the generator ${name}. Make it an async function*.`);
  }

  const hook = createHook(name, options);
  const hooked = isAsyncGenerator(run) ? wrapGenerator(run, hook) : wrapFunction(run, hook);
  // Some frameworks name a tool after its function.
  return Object.defineProperties(hooked, { name: { value: run.name || name }, [HOOKED]: { value: true } });
}

/**
 * @param {Record<string, any>} toolSet
 * @param {Record<string, ToolOptions | undefined>} [options]
 */
export function tools(toolSet, options = {}) {
  const unknown = Object.keys(options).find((name) => !Object.hasOwn(toolSet, name));
  if (unknown) {
    throw new TypeError(`playhead.tools has no tool '${unknown}'. Give options by tool: { book_hotel: { ignore } }.`);
  }
  if (Array.isArray(toolSet) || Object.values(toolSet).some((definition) => typeof definition === "function")) {
    throw new TypeError("playhead.tools takes an object of tools by name. For a function, use playhead.tool.");
  }
  const entries = Object.entries(toolSet).map(([name, definition]) => {
    const execute = definition?.execute;
    if (typeof execute !== "function" || execute[HOOKED]) return [name, definition];
    return [name, { ...definition, execute: hookExecute(name, execute.bind(definition), options[name]) }];
  });
  return Object.fromEntries(entries);
}

/**
 * Hook the `execute` of a Vercel AI SDK tool.
 *
 * The SDK also takes a stream from an ordinary function, and sends the model its last item. A hook must promise its
 * result before the function has run, so under Playhead that item is all that such a function returns.
 * @param {string} name
 * @param {AnyFunction} execute
 * @param {ToolOptions} [options]
 */
function hookExecute(name, execute, options) {
  if (isAsyncGenerator(execute)) return tool(name, execute, options);

  const hooked = tool(name, (/** @type {unknown[]} */ ...args) => lastItem(execute(...args)), options);
  const executeOrHook = (/** @type {unknown[]} */ ...args) => (isWatched() ? hooked(...args) : execute(...args));
  return Object.defineProperty(executeOrHook, HOOKED, { value: true });
}

/** @param {any} run */
function isAsyncGenerator(run) {
  return run[Symbol.toStringTag] === "AsyncGeneratorFunction";
}

/** @param {any} result */
async function lastItem(result) {
  if (typeof result?.[Symbol.asyncIterator] !== "function") return result;
  let last;
  for await (const item of result) last = item;
  return last;
}

/**
 * @param {string} fullName
 * @param {ToolOptions} options
 * @returns {Hook}
 */
function createHook(fullName, { ignore = [], errors = [], ...rest }) {
  const name = fullName.slice(0, MAX_NAME_LENGTH);
  const isValid = isArrayOf(ignore, "string") && isArrayOf(errors, "function") && Object.keys(rest).length === 0;
  if (!isValid) {
    throw new TypeError(`${name} takes the options ignore, an array of names, and errors, an array of classes.`);
  }
  if (inReplay() && !hookedNames.has(name)) {
    // A replay holds back the model's call of a tool with side effects until it knows that the tool still has its hook.
    const announced = currentProxy().report("hooks", JSON.stringify({ name }));
    announced.catch(() => {});
  }
  hookedNames.add(name);
  return { name, ignore, errors, createdAt: performance.now() };
}

/**
 * @param {unknown} value
 * @param {string} type
 */
function isArrayOf(value, type) {
  return Array.isArray(value) && value.every((item) => typeof item === type);
}

/** Whether a call must go to the proxy. This throws in code that an offline test has left running. */
function isWatched() {
  currentScope().checkTest?.();
  return Boolean(proxyUrl());
}

/**
 * @param {AnyFunction} run
 * @param {Hook} hook
 */
function wrapFunction(run, hook) {
  return /** @this {unknown} */ async function (/** @type {unknown[]} */ ...args) {
    if (!isWatched()) return run.apply(this, args);

    const call = new HookedCall(hook);
    let outcome = await call.begin(args);
    if (!outcome) {
      try {
        outcome = { hasThrown: false, value: await call.within(() => run.apply(this, args)) };
      } catch (error) {
        outcome = { hasThrown: true, value: error };
      }
      await call.end(outcome);
    }
    if (outcome.hasThrown) throw outcome.value;
    return outcome.value;
  };
}

/**
 * Hook an `async function*`, with which a tool reports its progress before its result.
 * @param {AnyFunction} run
 * @param {Hook} hook
 */
function wrapGenerator(run, hook) {
  return /** @this {unknown} */ async function* (/** @type {unknown[]} */ ...args) {
    if (!isWatched()) {
      yield* run.apply(this, args);
      return;
    }

    const call = new HookedCall(hook);
    const recorded = await call.begin(args);
    if (!recorded) {
      yield* recordItems(run.apply(this, args), call);
      return;
    }
    yield* recorded.items ?? [];
    if (recorded.hasThrown) throw recorded.value;
    if (!recorded.items && recorded.value !== undefined) yield recorded.value; // A mock has only a result.
  };
}

/**
 * Pass on a generator's items as they come, and report them all at its end.
 * @param {AsyncGenerator} generator
 * @param {HookedCall} call
 */
async function* recordItems(generator, call) {
  const next = () => call.within(() => generator.next());
  let last;
  let outcome;
  try {
    for (let item = await next(); !item.done; item = await next()) {
      last = item.value;
      call.noteItem(last);
      yield last;
    }
    outcome = { hasThrown: false, value: last };
  } catch (error) {
    outcome = { hasThrown: true, value: error };
    throw error;
  } finally {
    await call.end(outcome);
    await generator.return(undefined);
  }
}
