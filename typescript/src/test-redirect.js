// Sends the calls of a Vitest worker to the proxy of the test that is running.

import { createRequire } from "node:module";

import { currentScope } from "./context.js";

export class TestRedirect {
  /** @type {[string, string][]} Each real base URL with its URL on the proxy, the longest first. */
  #routes = [];
  /** @type {{ enforce(policy: unknown): void, watchConnections(): void } | undefined} */
  #guard;

  /**
   * A client that was created before its test, such as at import, already has its provider's address, so variables
   * cannot redirect it. The providers' SDKs all send through `fetch`, so this wraps it.
   */
  wrapFetch() {
    const realFetch = globalThis.fetch;
    globalThis.fetch = async (input, init) => {
      currentScope().checkTest?.();
      const rerouted = this.#reroute(input instanceof Request ? input.url : String(input));
      if (!rerouted) return realFetch(input, init);
      // The client's own dispatcher may lead to a company's proxy.
      const options = { ...init, dispatcher: undefined };
      return realFetch(input instanceof Request ? new Request(rerouted, input) : rerouted, options);
    };
  }

  /** @param {string} path The file that blocks the network. */
  loadGuard(path) {
    this.#guard = createRequire(path)(path);
    this.#guard?.watchConnections();
  }

  /**
   * Point this process at a test's proxy, and block the network if the test is offline. Returns what undoes that.
   * @param {import("./helper-process.js").Reply} started
   */
  apply({ variables, routes }) {
    const previous = Object.keys(variables).map((name) => ({ name, value: process.env[name] }));
    Object.assign(process.env, variables);
    this.#guard?.enforce(JSON.parse(variables.PLAYHEAD_OFFLINE ?? "null"));
    this.#routes = Object.entries(routes).map(([real, proxied]) => [real.replace(/\/$/, ""), proxied]);
    this.#routes.sort(([first], [second]) => second.length - first.length);

    return () => {
      this.#routes = [];
      this.#guard?.enforce(null);
      for (const { name, value } of previous) {
        if (value === undefined) {
          delete process.env[name];
        } else {
          process.env[name] = value;
        }
      }
    };
  }

  /** @param {string} url */
  #reroute(url) {
    for (const [real, proxied] of this.#routes) {
      if (url === real || url.startsWith(`${real}/`) || url.startsWith(`${real}?`)) {
        return proxied + url.slice(real.length);
      }
    }
    return undefined;
  }
}
