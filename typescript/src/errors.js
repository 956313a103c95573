// The errors that a hooked function throws when Playhead does not let it run, and the warnings that it prints.

export class ReplayError extends Error {
  name = "ReplayError";
}

export class RunStoppedError extends Error {
  name = "RunStoppedError";
}

/** @param {string} message */
export function warn(message) {
  console.warn(`playhead: ${message}`);
}

/**
 * Say in a few words why something failed. A refused connection to `localhost` has only a code, and no message.
 * @param {any} error
 * @returns {string}
 */
export function describeFailure(error) {
  return error?.message || error?.code || "unknown error";
}
