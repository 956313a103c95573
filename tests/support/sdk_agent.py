"""The same two-turn tool loop on each real SDK. As a program: sdk_agent.py API [stream]."""

import sys

TASK = "What is the weather in Rome?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def chat(stream, **connection):
    import openai

    api = openai.OpenAI(**connection).chat.completions
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
    messages = [{"role": "user", "content": TASK}]

    def ask():
        if not stream:
            return api.create(model="gpt-4o-mini", messages=messages, tools=tools).choices[0].message
        options = {"include_usage": True}
        with api.stream(model="gpt-4o-mini", messages=messages, tools=tools, stream_options=options) as events:
            return events.get_final_completion().choices[0].message

    message = ask()
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "24C"}]
    return ask().content


def responses(stream, **connection):
    import openai

    api = openai.OpenAI(**connection).responses
    setup = {"model": "gpt-4o-mini", "tools": [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]}

    def ask(**turn):
        if not stream:
            return api.create(**setup, **turn)
        with api.stream(**setup, **turn) as events:
            return events.get_final_response()

    first = ask(input=TASK)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "24C"}
    return ask(input=[result], previous_response_id=first.id).output_text


def anthropic(stream, **connection):
    import anthropic

    api = anthropic.Anthropic(**connection).messages
    messages = [{"role": "user", "content": TASK}]
    setup = {"model": "claude-haiku-4-5", "max_tokens": 99, "tools": [{"name": "get_weather", "input_schema": SCHEMA}]}

    def ask():
        if not stream:
            return api.create(messages=messages, **setup).content
        with api.stream(messages=messages, **setup) as events:
            return events.get_final_message().content

    blocks = ask()
    result = {"type": "tool_result", "tool_use_id": blocks[0].id, "content": "24C"}
    messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    return ask()[0].text


def gemini(stream, base_url=None, api_key=None):
    from google import genai

    def get_weather(city: str) -> str:
        """The weather in a city."""
        return "24C"

    with genai.Client(api_key=api_key, http_options={"base_url": base_url} if base_url else None) as client:
        talk = client.chats.create(model="gemini-2.5-flash", config={"tools": [get_weather]})
        replies = talk.send_message_stream(TASK) if stream else [talk.send_message(TASK)]
        return "".join(part.text or "" for reply in replies for part in reply.parts or [])


AGENTS = {"openai-chat": chat, "openai-responses": responses, "anthropic": anthropic, "gemini": gemini}

if __name__ == "__main__":
    print(AGENTS[sys.argv[1]]("stream" in sys.argv[2:]))
