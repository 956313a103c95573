// A Vercel AI SDK agent with one tool. Each real run of a tool is noted in ran.log.
import { appendFileSync } from "node:fs";

import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import * as playhead from "playhead";
import { z } from "zod";

async function getWeather({ city }) {
  appendFileSync("ran.log", "get_weather\n");
  if (process.env.BROKEN) throw new RangeError(`nothing is known of ${city}`);
  return { city, degrees: 24, at: new Date(0) };
}

async function* getWeatherWithProgress(input) {
  yield "asking the station";
  yield getWeather(input);
}

const execute = process.env.PROGRESS ? getWeatherWithProgress : getWeather;
const plainTools = { get_weather: tool({ inputSchema: z.object({ city: z.string() }), execute }) };
const tools = process.env.UNHOOKED ? plainTools : playhead.tools(plainTools);

function settings(prompt) {
  const model = process.env.CLAUDE ? anthropic("claude-haiku-4-5") : openai.chat("gpt-4o-mini");
  const system = `You are a ${process.env.STYLE ?? "brief"} assistant.`;
  return { model, system, prompt, tools, stopWhen: stepCountIs(5), maxRetries: 0 };
}

export async function ask(prompt) {
  if (process.env.CLAUDE) return streamText(settings(prompt)).text;
  return (await generateText(settings(prompt))).text;
}
