"""Agents with real instrumentation, which export their spans to wherever the OTEL_* variables say.

Usage: traced_agent.py SETUP... Each setup, such as `genai,stream,proxy`, is one trace, whose user is the setup's name.
With `proxy`, its calls go to PROXY_URL, and otherwise to PROVIDER_URL.
"""

import contextlib
import json
import os
import sys

import openai
from openinference.instrumentation.openai import OpenAIInstrumentor as OpenInferenceInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor as GenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

MODEL = "gpt-4o-mini"
TASK = "What is the weather in Rome?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
INSTRUMENTORS = {"openinference": OpenInferenceInstrumentor, "genai": GenAIInstrumentor}


def get_weather(city: str) -> str:
    return f"24C in {city}"


def ask(client, messages, streams):
    request = {"model": MODEL, "messages": messages, "tools": TOOLS}
    if not streams:
        return client.chat.completions.create(**request).choices[0].message
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion().choices[0].message


def run_sdk_agent(url, streams):
    client = openai.OpenAI(base_url=url)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TASK}]
    [call] = ask(client, messages, streams).tool_calls
    function = {"name": call.function.name, "arguments": call.function.arguments}
    result = get_weather(**json.loads(call.function.arguments))
    messages.append({"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    ask(client, messages, streams)


def run_pydantic_agent(url):
    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=url))
    Agent(model, instructions="Be brief.", tools=[get_weather]).run_sync(TASK)


def run(setup):
    words = setup.split(",")
    url = os.environ["PROXY_URL" if "proxy" in words else "PROVIDER_URL"]
    with contextlib.ExitStack() as stack:
        for name in INSTRUMENTORS.keys() & words:
            instrumentor = INSTRUMENTORS[name]()
            instrumentor.instrument()
            stack.callback(instrumentor.uninstrument)
        stack.enter_context(trace.get_tracer("app").start_as_current_span("answer", attributes={"user.id": setup}))
        if "pydantic" in words:
            run_pydantic_agent(url)
        else:
            run_sdk_agent(url, "stream" in words)


if __name__ == "__main__":
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    Agent.instrument_all()
    for argument in sys.argv[1:]:
        run(argument)
