// `recorded`, which answers a Vitest test's calls from a tape. It takes all that it needs from the test's context and
// does not import Vitest, which a package that is installed from a folder could not find.

import { hookedNames, runInScope, shared } from "./context.js";
import { ValueEncoder, isError } from "./encode.js";
import { ReplayError, warn } from "./errors.js";
import { HelperProcess, testFailure } from "./helper-process.js";
import { TestRedirect } from "./test-redirect.js";

/**
 * @typedef {import("./vitest.d.ts").RecordedOptions} RecordedOptions
 * @typedef {{ task: any, onTestFinished(hook: () => Promise<void>): void }} TestContext
 *
 * @typedef {object} Worker What the recorded tests of one Vitest worker share.
 * @property {HelperProcess} helper
 * @property {TestRedirect} redirect
 * @property {Promise<void>} ready
 * @property {TestRun} [active] The run that has the proxy now.
 */

const worker = shared("vitestWorker", startWorker);
// Waiting at import keeps the helper's start out of the first test's timeout. If it fails, each test reports that.
await worker.ready.catch(() => {});

/** @returns {Worker} */
function startWorker() {
  const redirect = new TestRedirect();
  redirect.wrapFetch();
  const helper = new HelperProcess();
  return { helper, redirect, ready: helper.greet().then((guard) => redirect.loadGuard(guard)) };
}

/** @type {typeof import("./vitest.d.ts").recorded} */
export function recorded(body, options = {}) {
  if (typeof body !== "function") {
    throw new TypeError('recorded takes the body of a test, as in test("name", recorded(async () => ..., options)).');
  }
  /** @param {Parameters<typeof body>} args */
  async function recordedBody(...args) {
    const context = args.at(-1);
    checkTest(context, options);
    await worker.ready;
    await runTest(context, options, () => body(...args));
  }
  // Vitest reads a test's source to learn which fixtures it uses.
  return Object.assign(recordedBody, { toString: () => body.toString() });
}

/**
 * Refuse a test that cannot have a tape and a proxy to itself.
 * @param {any} context
 * @param {RecordedOptions} options
 */
function checkTest(context, options) {
  if (!context?.task || !context.onTestFinished) {
    throw testFailure("recorded() did not get the test's context. Pass it to test, or to test.for but not test.each.");
  }
  const { task } = context;
  if (task.concurrent) {
    throw testFailure("a recorded test changes process.env, so it cannot be concurrent. Files still run in parallel.");
  }
  const namesakes = (task.suite ?? task.file).tasks.filter((/** @type {any} */ other) => other.name === task.name);
  if (namesakes.length > 1 && !options.tape) {
    throw testFailure(`several tests are named '${task.name}', so they would share a tape. Rename one.`);
  }
}

/**
 * Replay or record a test. In the mode `update`, a test that fails on its tape runs a second time, to be recorded.
 * @param {TestContext} context
 * @param {RecordedOptions} options
 * @param {() => unknown} body
 */
async function runTest({ task, onTestFinished }, options, body) {
  let run = new TestRun(task, options);
  let isOver = false;
  // Vitest calls this after the afterEach hooks, and also when the test has timed out.
  onTestFinished(() => {
    isOver = true;
    return run.finish(task.result.state);
  });

  const earlierErrors = task.result.errors?.slice(); // those of earlier tries
  await run.start(false);
  let failure = await run.execute(body);
  if (failure && run.canBeUpdated) {
    await run.finish("fail");
    if (isOver) return;
    Object.assign(task.result, { state: "run", errors: earlierErrors }); // This forgets a failed `expect.soft`.
    run = new TestRun(task, options);
    await run.start(true);
    failure = await run.execute(body);
  }
  if (failure && "error" in failure) throw failure.error;
}

/** One run of a test's body, with its own proxy. */
class TestRun {
  /** Whether a failure of this run is to be followed by a recording. */
  canBeUpdated = false;
  #task;
  #options;
  #isRecording = false;
  #isExecuting = false;
  #isFinished = false;
  #undoRedirect = () => {};

  /**
   * @param {any} task
   * @param {RecordedOptions} options
   */
  constructor(task, options) {
    this.#task = task;
    this.#options = options;
  }

  /** @param {boolean} isSecondRun */
  async start(isSecondRun) {
    const started = await worker.helper.ask({
      type: "start",
      file: this.#task.file.filepath,
      names: namesOf(this.#task),
      folder: process.cwd(),
      environment: process.env,
      hooks: [...hookedNames],
      isSecondRun,
      ...encodeOptions(this.#options),
    });
    if (started.problem) throw testFailure(started.problem);
    if (this.#isFinished) throw testFailure("the test timed out before its tape was loaded.");
    started.messages.forEach(warn);
    this.#isRecording = started.isRecording;
    this.#undoRedirect = worker.redirect.apply(started);
    worker.active = this;
  }

  /**
   * Run the body, and have it judged. Resolves with undefined if all is well. A failure has no error to throw if
   * Vitest knows of it already, as with `expect.soft`.
   * @param {() => unknown} body
   * @returns {Promise<{ error?: unknown } | undefined>}
   */
  async execute(body) {
    let failure;
    this.#isExecuting = true;
    try {
      await runInScope({ checkTest: () => this.#refuseLeftOverWork() }, body);
    } catch (error) {
      failure = { error };
    }
    if (this.#isFinished) return undefined; // It timed out, and the helper may be serving the next test.
    this.#isExecuting = false;
    if (this.#task.result.pending) return failure; // It skipped itself.
    if (this.#task.result.state === "fail") failure ??= {};

    const { problem, canBeUpdated } = await worker.helper.ask({ type: "judge", hasFailed: Boolean(failure) });
    this.canBeUpdated = canBeUpdated && !this.#task.fails;
    // What the replay refused takes the place of the error that it led to, which is mostly the SDK's.
    if (problem) return { error: testFailure(problem) };
    return failure;
  }

  /**
   * Stop the proxy, and save the recording of a test that passed.
   * @param {string} state The test's state in Vitest.
   */
  async finish(state) {
    if (this.#isFinished) return;
    this.#isFinished = true;
    this.#undoRedirect();
    worker.active = undefined;
    const isSkipped = state === "skip" || Boolean(this.#task.fails);
    const { problem, messages } = await worker.helper.ask({ type: "finish", hasFailed: state === "fail", isSkipped });
    for (const message of messages) console.log(`playhead: ${message}`);
    if (problem) throw testFailure(problem);
  }

  /**
   * JavaScript cannot cancel what a test leaves running, as after a timeout, so this keeps that work from going live.
   * Something that a finished test only set up, such as a server, may go on to work for the next recorded test.
   */
  #refuseLeftOverWork() {
    if (!this.#isFinished || this.#isRecording) return;
    if (this.#isExecuting || !worker.active) {
      throw new ReplayError(`playhead: the offline test '${this.#task.name}' has ended, so its call was not made.`);
    }
  }
}

/**
 * Return the names of a test's suites, and then its own.
 * @param {any} task
 * @returns {string[]}
 */
function namesOf(task) {
  if (!task.suite || task.suite === task.file) return [task.name];
  return [...namesOf(task.suite), task.name];
}

/**
 * Write the options that JSON cannot hold, which are regular expressions and errors, in a form that it can.
 * @param {RecordedOptions} given
 */
function encodeOptions(given) {
  const options = { ...given };
  if (Array.isArray(given.ignore)) options.ignore = given.ignore.map(toPattern);

  /** @type {Record<string, [string, string]>} */
  const mockedErrors = {};
  for (const [tool, mock] of Object.entries(given.mocks ?? {})) {
    if (isError(mock)) {
      mockedErrors[tool] = [mock.name, mock.message];
    } else if (new ValueEncoder().encode(mock).recipe) {
      throw testFailure(`the mock of ${tool} is not a value that JSON can hold. Give plain JSON, or an Error.`);
    }
  }
  return { options, mockedErrors };
}

/** @param {string | RegExp} pattern */
function toPattern(pattern) {
  if (!(pattern instanceof RegExp)) return pattern;
  const flags = pattern.flags.replace(/[^ims]/g, "");
  return flags ? `(?${flags}:${pattern.source})` : pattern.source;
}
