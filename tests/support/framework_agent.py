"""An agent with hooked tools, on the framework that its argument names. A tool notes in effects.txt that it ran."""

import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

import playhead

TASK = "Book a hotel in the warmer of Paris and Rome."


class Weather(BaseModel):
    city: str
    degrees: int


@dataclass
class Booking:
    city: str
    nights: int


def ran(name):
    with Path("effects.txt").open("a") as file:
        print(name, file=file)


def functions(context, failure):
    """Each framework has its own type of context, and its own way for a tool to fail."""

    async def get_weather(ctx: context, city: str) -> Weather:
        """Get the weather.

        Args:
            city: Where to look.
        """
        ran("get_weather")
        return Weather(city=city, degrees=len(city))

    def book_hotel(city: str, nights: int = 1) -> Booking:
        """Book a room."""
        ran("book_hotel")
        if nights > 2:
            raise failure(f"no rooms for {nights} nights")
        return Booking(city, nights)

    return get_weather, book_hotel


def on_agents_sdk():
    from agents import Agent, OpenAIChatCompletionsModel, RunContextWrapper, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    bare = functions(RunContextWrapper, ConnectionError)
    plain, tools = [function_tool(one) for one in bare], [function_tool(playhead.tool(one)) for one in bare]
    schemas = [[(one.name, one.description, one.params_json_schema) for one in both] for both in (plain, tools)]
    assert schemas[0] == schemas[1]
    agent = Agent(name="trip", tools=tools, model=OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI()))
    return Runner.run_sync(agent, TASK).final_output


def on_pydantic_ai():
    from pydantic_ai import Agent, ModelRetry, RunContext, Tool

    bare = functions(RunContext, ModelRetry)
    tools = [Tool(playhead.tool(one)) for one in bare]
    assert [one.tool_def for one in tools] == [Tool(one).tool_def for one in bare]
    return Agent("openai-chat:gpt-4o-mini", tools=tools).run_sync(TASK).output


print({"agents": on_agents_sdk, "pydantic-ai": on_pydantic_ai}[sys.argv[1]]())
