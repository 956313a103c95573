// Checks that hooked functions give back what they would without a hook, whether they run or are replayed.
import assert from "node:assert/strict";

import { tool } from "playhead";

class BookingError extends Error {
  name = "BookingError";
  status = 409;
}

const values = [
  undefined,
  null,
  [NaN, -0, -Infinity, 1e21, 2n ** 70n, "", "错误 \ud800 \0", undefined],
  { first: undefined, at: new Date(5), nested: { url: new URL("http://127.0.0.1/a?b"), pattern: /a\/b/gi } },
  new Map([[{ id: 1n }, new Set([new Date(1), "x"])]]),
  [Buffer.from("bytes"), new Uint8Array([1, 2]), new Uint8Array([3]).buffer],
  Object.assign(Object.create(null), { constructor: 1, toString: undefined }),
  JSON.parse('{"__proto__": {"a": 1}, "type": "Date"}'),
  { error: null, skipped: [new TypeError("inside a result")] },
];
const thrown = [
  new BookingError("no rooms", { cause: new RangeError("full") }),
  new AggregateError([new Error("one")], "many"),
  new DOMException("too slow", "TimeoutError"),
  "only text",
  { code: 7n },
  undefined,
];

let runs = 0;
const give = tool("give", ({ index }) => (runs++, values[index]), { ignore: ["now", "1"] });
for (const [index, value] of values.entries()) {
  const result = await give({ index, now: Math.random() }, process.stdout);
  assert.deepEqual(result, value);
  assert.deepEqual(Object.keys(result ?? {}), Object.keys(value ?? {}));
}

function fail(index) {
  runs++;
  throw thrown[index];
}
const hookedFail = tool(fail, { errors: [BookingError] });
for (const [index, value] of thrown.entries()) {
  const [{ status, reason }] = await Promise.allSettled([hookedFail(index)]);
  assert.equal(status, "rejected");
  assert.deepEqual(reason, value);
  assert.deepEqual([reason?.message, reason?.cause, reason?.errors], [value?.message, value?.cause, value?.errors]);
}

const count = tool(async function* count() {
  runs++;
  const progress = { done: 0n };
  while (progress.done++ < 2n) yield progress;
});
const seen = [];
for await (const { done } of count()) seen.push(done);
assert.deepEqual(seen, [1n, 2n]);

// Equal calls that are open together each get their own result, also beyond those that hold a connection.
let ticket = 0;
const draw = tool("draw", async () => (runs++, ticket++));
assert.deepEqual(await Promise.all(Array.from({ length: 40 }, () => draw())), [...Array(40).keys()]);

console.log(`${runs} runs`);
