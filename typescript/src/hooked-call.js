// Carries out one call of a hooked function.
//
// The call asks the proxy first. The proxy either has a recorded outcome, or tells the call to run the function and
// report the outcome. Two rules hold throughout: recording must never break the agent, and a replay must never run the
// function unless the proxy says so.

import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

import { outcomeBody, readOutcome, requestBody } from "./call-body.js";
import { runInScope } from "./context.js";
import { LostValueError, ValueDecoder } from "./decode.js";
import { ValueEncoder } from "./encode.js";
import { ReplayError, RunStoppedError, describeFailure, warn } from "./errors.js";
import { markRequests, scopeHeaders } from "./labels.js";
import { currentProxy, readErrorMessage, refusalError } from "./proxy.js";

/**
 * @typedef {import("./call-body.js").Outcome} Outcome
 * @typedef {import("node:http").IncomingMessage} Response
 *
 * @typedef {object} Hook What Playhead knows about one hooked function.
 * @property {string} name
 * @property {readonly string[]} ignore
 * @property {import("./decode.js").ErrorClasses} errors
 * @property {number} createdAt
 */

/**
 * The warnings that were printed, by tool and kind. An agent may hook its tools anew for every request.
 * @type {Set<string>}
 */
const printedWarnings = new Set();

export class HookedCall {
  #hook;
  #proxy = currentProxy();
  #step = "";
  #startedAt = 0;
  /** @type {import("./encode.js").Encoded[]} */
  #items = [];
  /** @type {Response | undefined} The permission to run, while the proxy waits for the outcome. */
  #permission;

  /** @param {Hook} hook */
  constructor(hook) {
    this.#hook = hook;
  }

  /**
   * Tell the proxy of the call. Resolve with the recorded outcome, or with undefined if the function is to run.
   * @param {unknown[]} args
   */
  async begin(args) {
    try {
      return await this.#askProxy(args);
    } catch (error) {
      this.#handleFailure(error);
      return undefined;
    } finally {
      this.#startedAt = performance.now();
    }
  }

  /**
   * Run the function's own code, so that its requests to the proxy name this call.
   * @template Result
   * @param {() => Result} work
   */
  within(work) {
    markRequests();
    return runInScope({ step: this.#step }, work);
  }

  /**
   * Keep an item that a generator yields, as it is now. The generator may change it and yield it again.
   * @param {unknown} item
   */
  noteItem(item) {
    if (this.#permission) this.#items.push(new ValueEncoder().encode(item));
  }

  /**
   * Report how the function ended. With no outcome, its caller gave up on it.
   * @param {Outcome} [outcome]
   */
  async end(outcome) {
    if (!this.#permission) return;
    try {
      if (outcome) {
        await this.#proxy.report(`tools/${this.#step}`, this.#encode(outcome));
      } else {
        await this.#proxy.report(`tools/${this.#step}?left=1`, "");
      }
    } catch (error) {
      this.#handleFailure(error);
    } finally {
      this.#permission.destroy();
    }
  }

  /** @param {unknown[]} args */
  async #askProxy(args) {
    const { json, uncompared } = requestBody(this.#hook.name, args, this.#hook.ignore);
    if (uncompared.length > 0) {
      const reason = `'${uncompared[0]}' is not plain data. If it does not matter, name it in the option ignore.`;
      this.#warnOnce("cannot be told apart by all its arguments", reason);
    }
    const hookAge = String(Math.round(performance.now() - this.#hook.createdAt));
    const response = await this.#proxy.beginCall(json, { ...scopeHeaders(), "x-playhead-hook-age-ms": hookAge });

    const { headers, statusCode } = response;
    if (headers["x-playhead-miss"]) throw new ReplayError(await readErrorMessage(response));
    if (headers["x-playhead-stopped"]) throw new RunStoppedError(await readErrorMessage(response));
    if (!headers["x-playhead-step"] || (statusCode !== 200 && statusCode !== 202)) throw await refusalError(response);
    this.#step = String(headers["x-playhead-step"]);

    let recorded;
    if (statusCode === 200) {
      recorded = await this.#readRecorded(response);
    } else {
      this.#permission = response;
      // The connection may stay open for as long as the tool runs, but must not keep the process alive.
      response.socket.setTimeout(0).unref();
      if (response.complete) response.resume();
    }
    const delayMs = Number(headers["x-playhead-delay-ms"] ?? 0);
    if (delayMs > 0) await sleep(delayMs);
    return recorded;
  }

  /** @param {Response} response */
  async #readRecorded(response) {
    if (!response.headers["content-length"]) {
      // The proxy keeps this response open for as long as the agent waited, so that the agent's timeout fires again.
      await text(response).catch(() => {});
      const reason = "it never returned when it was recorded, or its result was over the size limit";
      throw new ReplayError(`playhead: ${this.#hook.name} cannot be replayed: ${reason}`);
    }

    const json = await text(response);
    const decoder = new ValueDecoder(this.#hook.errors, (reason) => {
      throw this.#refuse(reason).error;
    });
    try {
      return readOutcome(json, decoder);
    } catch (problem) {
      let reason = "its outcome on the tape is damaged. Record the tape again";
      if (problem instanceof LostValueError) {
        reason = `its outcome held ${problem.message}. Return plain data, and record the tape again`;
      }
      const { error, reported } = this.#refuse(reason);
      await reported;
      throw error;
    }
  }

  /**
   * Tell the proxy that its outcome is of no use, so that the replay fails even if the agent swallows the error.
   * @param {string} reason
   */
  #refuse(reason) {
    const message = `${this.#hook.name} cannot be replayed: ${reason}`;
    const reported = this.#proxy.report(`tools/${this.#step}`, JSON.stringify({ unusable: message })).catch(() => {});
    return { error: new ReplayError(`playhead: ${message}`), reported };
  }

  /** @param {Outcome} outcome */
  #encode(outcome) {
    const durationMs = Math.max(0, performance.now() - this.#startedAt); // A test may have swapped the clock.
    const { json, lost } = outcomeBody(outcome, this.#items, Number(durationMs.toFixed(3)));
    if (lost) this.#warnOnce("is recorded, but cannot be replayed", `its result held ${lost}. Return plain data.`);
    return json;
  }

  /**
   * Turn a failure of Playhead's into a warning when recording, and into a `ReplayError` when replaying.
   * @param {unknown} error
   */
  #handleFailure(error) {
    if (error instanceof ReplayError || error instanceof RunStoppedError) throw error;
    const reason = describeFailure(error);
    if (!this.#proxy.isReplay) {
      this.#warnOnce("was not recorded", reason);
      return;
    }
    const state = this.#permission ? "ran, but its outcome is lost" : "was not run";
    throw new ReplayError(`playhead: ${this.#hook.name} ${state}, because the proxy failed: ${reason}`);
  }

  /**
   * @param {string} kind
   * @param {string} reason
   */
  #warnOnce(kind, reason) {
    const subject = `the tool '${this.#hook.name}' ${kind}`;
    if (printedWarnings.has(subject)) return;
    printedWarnings.add(subject);
    warn(`${subject}: ${reason}`);
  }
}
