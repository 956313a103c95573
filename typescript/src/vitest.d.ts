/** How one test is recorded and replayed. Paths are relative to the folder of the test's file. */
export interface RecordedOptions {
  /** The tape. By default, it is `tapes/FILE/TEST.jsonl`. */
  tape?: string;
  /** Regular expressions, in Python's syntax, for text that does not count when requests are compared. */
  ignore?: readonly (string | RegExp)[];
  /** Paths of values that do not count when requests are compared, such as `input[*].meta.create_time`. */
  ignorePaths?: readonly string[];
  /** A mocks file, or results by tool. An `Error` stands for an error that the tool throws. */
  mocks?: string | Readonly<Record<string, unknown>>;
  /** The variables that hold the URLs of other services to record. */
  via?: readonly string[];
  /** Tools that may really run in a replay, although they have side effects. */
  allowTools?: readonly string[];
  /** Hosts that a replay may reach, or `true` for any. */
  allowNetwork?: boolean | readonly string[];
  /** Whether steps that cannot be verified count as the same. */
  allowUnverified?: boolean;
}

/**
 * Wrap the body of a Vitest test, so that a tape answers its calls: `test("books", recorded(async () => { ... }))`.
 *
 * The test runs offline, and fails if the agent makes a call that is not on the tape or skips one that is, even if the
 * agent swallows the error. `PLAYHEAD_RECORD=update` records the tapes that are missing or whose test fails, and
 * `PLAYHEAD_RECORD=all` records them all. The command `playhead` must be on `PATH`.
 */
export function recorded<Args extends any[]>(
  body: (...args: Args) => unknown,
  options?: RecordedOptions,
): (...args: Args) => Promise<void>;
