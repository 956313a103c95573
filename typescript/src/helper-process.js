// Talks to `playhead vitest-helper`, which serves the tapes and judges the tests of one Vitest worker.
// playhead/evals/suites/vitest_helper.py documents the messages.

import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

/**
 * @typedef {object} Reply
 * @property {string | null} problem
 * @property {string[]} messages
 * @property {Record<string, string>} variables
 * @property {Record<string, string>} routes
 * @property {boolean} isRecording
 * @property {boolean} canBeUpdated
 */

const PROTOCOL_VERSION = 1;
const MAX_STDERR_LENGTH = 4000;

export class HelperProcess {
  #child = spawn("playhead", ["vitest-helper"]);
  #lines = createInterface({ input: this.#child.stdout })[Symbol.asyncIterator]();
  #stderr = "";
  /** @type {Promise<string>} Why the helper gives no more answers. */
  #ending;

  constructor() {
    this.#child.stdin.on("error", () => {}); // The missing reply reports it.
    this.#child.stderr.setEncoding("utf8").on("data", (/** @type {string} */ text) => {
      this.#stderr = (this.#stderr + text).slice(-MAX_STDERR_LENGTH);
    });
    this.#ending = new Promise((resolve) => {
      this.#child.on("error", (error) => {
        resolve(`cannot start the command playhead (${error.message}). Install Playhead, and put it on PATH.`);
      });
      this.#child.on("close", () => {
        resolve(`the command playhead has ended. Check that it is as new as its npm package.\n${this.#stderr}`);
      });
    });
  }

  /** Wait until the helper is ready, and return the path of the file that blocks the network. */
  async greet() {
    const { version, guard } = await this.#read();
    if (version !== PROTOCOL_VERSION) {
      throw testFailure("the command playhead and its npm package do not fit. Install both from the same release.");
    }
    // From here on, the helper must not keep the worker alive. It ends when the worker does.
    for (const handle of /** @type {any[]} */ ([this.#child, ...this.#child.stdio])) handle.unref();
    return String(guard);
  }

  /**
   * @param {object} request
   * @returns {Promise<Reply>}
   */
  async ask(request) {
    this.#child.stdin.write(`${JSON.stringify(request)}\n`);
    const reply = await this.#read();
    if (this.#stderr) console.warn(this.#stderr.trimEnd());
    this.#stderr = "";
    return reply;
  }

  async #read() {
    const line = await this.#lines.next();
    if (line.done) throw testFailure(await this.#ending);
    return JSON.parse(line.value);
  }
}

/**
 * Build the error with which a test fails. It has no stack, which would only point into this package.
 * @param {string} problem
 */
export function testFailure(problem) {
  return Object.assign(new Error(problem), { name: "playhead", stack: "" });
}
