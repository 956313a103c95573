// This is only compiled. It shows that the package's types fit those of the Vercel AI SDK and of Vitest.
import { openai } from "@ai-sdk/openai";
import { generateText, tool } from "ai";
import * as playhead from "playhead";
import { recorded } from "playhead/vitest";
import { expectTypeOf, test } from "vitest";
import { z } from "zod";

const inputSchema = z.object({ city: z.string() });
const tools = playhead.tools(
  { weather: tool({ inputSchema, execute: async ({ city }) => ({ city, degrees: 24 }) }) },
  { weather: { ignore: ["city"] } },
);
const result = await generateText({ model: openai("gpt-5"), prompt: "Hi", tools, headers: playhead.labels({ run: 7 }) });
expectTypeOf(result.staticToolResults[0].output).toEqualTypeOf<{ city: string; degrees: number }>();
// @ts-expect-error There is no such tool.
playhead.tools(tools, { wether: {} });

const single = playhead.tool("weather", ({ city }: { city: string }) => city.length);
expectTypeOf(single).toEqualTypeOf<(input: { city: string }) => Promise<number>>();
tool({ inputSchema, execute: single });
tool({ inputSchema, execute: playhead.tool("weather", async ({ city }) => city.toUpperCase()) });
const progress = playhead.tool(async function* progress() {
  yield 1;
});
expectTypeOf(progress()).toExtend<AsyncIterable<number>>();

expectTypeOf(playhead.labels({ tags: { plan: "free" } }, async () => 1)).toEqualTypeOf<Promise<number>>();
expectTypeOf(playhead.check("gate", 1)).toEqualTypeOf<Promise<boolean>>();

test("context", recorded(({ expect }) => expect(1).toBe(1), { ignore: [/\d+/], mocks: { weather: new Error("down") } }));
test.for(["Rome"])("%s", recorded((city) => expectTypeOf(city).toBeString()));
// @ts-expect-error The options have JavaScript's spelling.
test("options", recorded(() => {}, { allow_tools: [] }));
