// The package's public names, which index.d.ts documents. The source is JavaScript with types in comments, so that the
// folder can be installed with no build step.

export { ReplayError, RunStoppedError } from "./errors.js";
export { check, handoff } from "./events.js";
export { tool, tools } from "./hook.js";
export { labels } from "./labels.js";
