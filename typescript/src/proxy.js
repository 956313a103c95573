// Posts to the proxy's own routes under /_playhead/. It uses node:http with a connection of its own, which bypasses any
// HTTP_PROXY and whatever wraps the agent's `fetch`.

import http from "node:http";
import https from "node:https";
import { text } from "node:stream/consumers";

import { inReplay, proxyUrl, shared } from "./context.js";
import { secretsHeader } from "./secrets.js";

/** @typedef {Record<string, string>} Headers */

const TIMEOUT_MS = 5000;
const PAUSE_MS = 30_000;
const MAX_HELD_CONNECTIONS = 32; // An agent may have thousands of calls open, and needs its file descriptors itself.

class ProxyTimeoutError extends Error {}

/** Return the client for the proxy that the environment names now. */
export function currentProxy() {
  return shared(`proxy ${inReplay()} ${proxyUrl()}`, () => new ProxyClient(proxyUrl(), inReplay()));
}

export class ProxyClient {
  #url;
  #pausedUntil = 0;
  #heldConnections = 0;
  /** @type {Promise<unknown>} */
  #lastRequest = Promise.resolve();

  /**
   * @param {string} url
   * @param {boolean} isReplay
   */
  constructor(url, isReplay) {
    this.#url = url;
    this.isReplay = isReplay;
  }

  /**
   * Post a tool's call before it runs, and resolve with the head of the response. The caller destroys the response.
   * @param {string} body
   * @param {Headers} headers
   */
  beginCall(body, headers) {
    return this.#inTurn(async () => {
      if (this.#heldConnections >= MAX_HELD_CONNECTIONS) return this.#send("tools", body, headers);
      // The connection stays open while the tool runs, so that the proxy notices at once if this process dies.
      const response = await this.#send("tools", body, { ...headers, "x-playhead-hold": "1" });
      this.#heldConnections += 1;
      response.once("close", () => (this.#heldConnections -= 1));
      return response;
    });
  }

  /**
   * Post something about a tool that needs no answer.
   * @param {string} route
   * @param {string} body
   */
  report(route, body) {
    return this.#inTurn(async () => expectNoContent(await this.#send(route, body, {})));
  }

  /**
   * Post a check or a handoff.
   * @param {string} route
   * @param {string} body
   * @param {Headers} headers
   * @param {number} timeoutMs
   */
  async postEvent(route, body, headers, timeoutMs) {
    await expectNoContent(await post(this.#url, route, body, headers, timeoutMs));
  }

  /**
   * Send one request at a time, so that concurrent calls reach the proxy, and resume, in the order they were made.
   * @template Result
   * @param {() => Promise<Result>} request
   */
  #inTurn(request) {
    const result = this.#lastRequest.then(request);
    this.#lastRequest = result.catch(() => {});
    return result;
  }

  /**
   * After a timeout, fail at once for a while, so that a proxy that hangs does not delay every call.
   * @param {string} route
   * @param {string} body
   * @param {Headers} headers
   */
  async #send(route, body, headers) {
    if (performance.now() < this.#pausedUntil) throw new Error("the proxy has stopped answering");
    const timeoutMs = this.isReplay ? 0 : TIMEOUT_MS; // A replay waits for as long as it takes.
    try {
      return await post(this.#url, route, body, { ...headers, ...secretsHeader(body) }, timeoutMs);
    } catch (error) {
      if (error instanceof ProxyTimeoutError) this.#pausedUntil = performance.now() + PAUSE_MS;
      throw error;
    }
  }
}

/**
 * Post JSON, and resolve with the head of the response. `timeoutMs` bounds each silence, unless it is 0.
 * @param {string} baseUrl
 * @param {string} route
 * @param {string} body
 * @param {Headers} headers
 * @param {number} timeoutMs
 * @returns {Promise<http.IncomingMessage>}
 */
function post(baseUrl, route, body, headers, timeoutMs) {
  if (!/^https?:\/\//i.test(baseUrl) || !URL.canParse(baseUrl)) {
    throw new Error("PLAYHEAD_URL is not a URL. Set it like http://127.0.0.1:7410");
  }
  const { origin, pathname, protocol } = new URL(baseUrl);
  const url = `${origin}${pathname.replace(/\/$/, "")}/_playhead/${route}`;
  /** @type {Headers} */
  const allHeaders = { "content-type": "application/json", ...headers };
  const token = process.env.PLAYHEAD_TOKEN?.trim();
  if (token) allHeaders["x-playhead-token"] = token;

  return new Promise((resolve, reject) => {
    const client = protocol === "https:" ? https : http;
    const request = client.request(url, { method: "POST", headers: allHeaders, agent: false, timeout: timeoutMs });
    request.on("response", resolve);
    request.on("error", reject);
    request.on("timeout", () => request.destroy(new ProxyTimeoutError("the proxy did not answer in time")));
    request.end(body);
  });
}

/** @param {http.IncomingMessage} response */
async function expectNoContent(response) {
  if (response.statusCode !== 204) throw await refusalError(response);
  response.resume();
}

/**
 * Build an error with the status and the message of a response that refuses a request.
 * @param {http.IncomingMessage} response
 */
export async function refusalError(response) {
  const message = await readErrorMessage(response);
  return new Error(`${response.statusCode}, ${message.replace(/^playhead: /, "")}`);
}

/** @param {http.IncomingMessage} response */
export async function readErrorMessage(response) {
  const body = await text(response);
  try {
    return String(JSON.parse(body).error.message);
  } catch {
    return body.slice(0, 1000);
  }
}
