"""A scripted Ollama server, and an agent that calls it with the real client. Run this file to run the agent."""

import json

import ollama

MODEL = "qwen3:4b"
TASK = "Is Rome warm?"
ANSWER = "It is warm."
THINKING = "I need the weather."
CALL = {"function": {"name": "get_weather", "arguments": {"city": "Rome"}}}
ENDING = {"done": True, "done_reason": "stop", "prompt_eval_count": 31, "eval_count": 7}
NDJSON = {"content-type": "application/x-ndjson"}


def line(document):
    return json.dumps(document, ensure_ascii=False).encode() + b"\n"


def chat_line(model=MODEL, **message):
    return {"model": model, "message": {"role": "assistant", "content": ""} | message, "done": False}


def chat_stream(*messages, ending=ENDING):
    """The bytes of a stream that has one line for each message."""
    return b"".join(map(line, [*(chat_line(**message) for message in messages), chat_line() | ending]))


def scripted_ollama(request):
    """Call get_weather if it is offered and has not answered yet. Otherwise, give the answer."""
    if request.method == "GET":
        return 200, {}, {"models": []}
    body = request.json
    model = body["model"]
    if request.path == "/api/embed":
        return 200, {}, {"model": model, "embeddings": [[0.5, 0.25]], "prompt_eval_count": 3}
    if not body.get("prompt") and not body.get("messages"):
        return 200, {}, chat_line(model) | {"response": "", "done": True, "done_reason": "load"}

    if request.path == "/api/generate":
        whole = {"model": model, "response": ANSWER, "context": [*body.get("context", ()), 1, 2]} | ENDING
        lines = [{"model": model, "response": ANSWER, "done": False}, whole | {"response": ""}]
    elif body.get("tools") and body["messages"][-1]["role"] != "tool":
        whole = chat_line(model, thinking=THINKING, tool_calls=[CALL]) | ENDING
        lines = [chat_line(model, thinking=THINKING), chat_line(model, tool_calls=[CALL]), chat_line(model) | ENDING]
    else:
        whole = chat_line(model, content=ANSWER) | ENDING
        lines = [chat_line(model, content=ANSWER[:6]), chat_line(model, content=ANSWER[6:]), chat_line(model) | ENDING]
    if body.get("stream") is False:
        return 200, {"content-type": "application/json"}, whole
    return 200, NDJSON, (line(document) for document in lines)


def get_weather(city: str) -> str:
    """Tell the weather in a city."""
    return "24C"


def ollama_agent(stream, host=None):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TASK}]
    with ollama.Client(host) as client:
        while True:
            reply = client.chat(MODEL, messages, tools=[get_weather], stream=stream)
            pieces = [piece.message for piece in reply] if stream else [reply.message]
            text = "".join(piece.content or "" for piece in pieces)
            calls = [call for piece in pieces for call in piece.tool_calls or ()]
            if not calls:
                return text
            thinking = "".join(piece.thinking or "" for piece in pieces)
            messages.append({"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls})
            messages += [{"role": "tool", "content": get_weather(**call.function.arguments)} for call in calls]


if __name__ == "__main__":
    ollama.list()
    ollama.generate(MODEL, keep_alive="1h")  # This only loads the model.
    print(ollama_agent(stream=True))
