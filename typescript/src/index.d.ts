/** How one tool is recorded and replayed. */
export interface ToolOptions {
  /**
   * Arguments that are neither recorded nor compared, such as `"requestId"` or `"filter.since"`. If the first argument
   * is a plain object, its fields go by their names. Other arguments go by their position, from `"0"`.
   */
  ignore?: readonly string[];
  /**
   * Your own error classes, so that `instanceof` holds for an error that a replay throws again. Their constructors do
   * not run. Any other error comes back as its nearest built-in class, with its own name, message and properties.
   */
  errors?: readonly (abstract new (...args: any[]) => Error)[];
}

/** What a hooked function returns. It is always asynchronous, because it asks the proxy first. */
export type Hooked<Result> = 0 extends 1 & Result
  ? Promise<any>
  : [Result] extends [never]
    ? Promise<never>
    : [Result] extends [AsyncGenerator<infer Item, any, any>]
      ? AsyncGenerator<Item, void, undefined>
      : Promise<Awaited<Result>>;

/**
 * Record a function's calls, so that a replay can answer them without running it. `name` is the name by which the model
 * calls the tool. The function may be sync, async or an `async function*`.
 *
 * - Without `PLAYHEAD_URL`, the function runs and nothing is recorded.
 * - With it, Playhead records the arguments, the result or error, and the duration. If the proxy is down, or silent for
 *   5 seconds, the function still runs, and a warning is printed once.
 * - In a replay, the call returns the recorded result or throws the recorded error. If the tape has neither, it throws
 *   `ReplayError`. A replay compares the arguments, but not `this`, closures or the Vercel AI SDK's call options.
 * - In a run that is stopped, it throws `RunStoppedError`.
 *
 * A replay restores JSON's own types, `undefined`, `NaN`, `Infinity`, `BigInt`, `Date`, `URL`, `RegExp`, `Map`, `Set`,
 * `Buffer`, `Uint8Array`, `ArrayBuffer` and errors. Any other result, such as an instance of your own class, is
 * recorded with a warning, and fails the replay. A replay answers at once, so a timeout fires again only if the call
 * had thrown or had never returned.
 */
export function tool<Args extends any[], Result>(
  name: string,
  run: (...args: Args) => Result,
  options?: ToolOptions,
): (...args: Args) => Hooked<Result>;
/** Record a function's calls under the function's own name. */
export function tool<Args extends any[], Result>(
  run: (...args: Args) => Result,
  options?: ToolOptions,
): (...args: Args) => Hooked<Result>;

/**
 * Return a copy of a Vercel AI SDK tool set in which each `execute` is hooked under the tool's key, as by `tool`. Tools
 * with no `execute` stay as they are. `options` has the options of single tools, by the same keys.
 */
export function tools<ToolSet extends Record<string, object>>(
  toolSet: ToolSet,
  options?: { [Name in keyof ToolSet]?: ToolOptions },
): ToolSet;

/** What Playhead should know about an agent's calls. */
export interface Labels {
  /** The id of the run that the calls belong to: 1 to 200 printable characters, other than `last` or only dots. */
  run?: string | number;
  /** The part of your agent that makes the calls. */
  module?: string;
  /** Names and values by which you can filter runs and route calls. */
  tags?: Readonly<Record<string, string | number | boolean>>;
  /** Why the agent chose this model. Its first 1,000 characters are kept. */
  reason?: string;
  /** The id of the end user whom the agent is serving. */
  user?: string | number;
  /** The id of the session, such as a chat, that the run is part of. */
  session?: string | number;
}

/**
 * Run `work`, and label all that it does, however much later: hooked tools, checks, handoffs, and each `fetch` to the
 * proxy at `PLAYHEAD_URL`. Concurrent work keeps its own labels, and an inner `labels` adds to an outer one.
 */
export function labels<Result>(values: Labels, work: () => Result): Result;
/** Build the headers that label a call, as in `generateText({ headers: labels({ run: ticket }) })`. */
export function labels(values?: Labels): Record<string, string>;

/** Which run a check or a handoff is about. You need neither field under `playhead run`, or in `labels({ run })`. */
export interface EventOptions {
  /** The run's label. */
  run?: string | number;
  /** The `x-playhead-step` header of the response that is meant. By default, it is the run's latest model call. */
  step?: string;
}

/**
 * Report the result of a gate, which is a check that the agent makes of its own work. Resolves to `ok` as a boolean.
 * If the proxy is down, it takes at most two seconds and prints a warning.
 *
 * When a gate passes, its earlier failures count as recovered. So give a separate `name` to each item that it judges.
 */
export function check(name: string, ok: unknown, evidence?: unknown, options?: EventOptions): Promise<boolean>;

/**
 * Mark the run as needing a person, and have Playhead call the webhook. This does not stop the run. Resolves to whether
 * Playhead accepted the handoff. A failure only prints a warning.
 */
export function handoff(reason: unknown, options?: EventOptions): Promise<boolean>;

/** A replay has no result to give for a call of a hooked function, so the function did not run. */
export class ReplayError extends Error {}

/** A hooked function did not run, because a person stopped the run or the run reached a limit. */
export class RunStoppedError extends Error {}
