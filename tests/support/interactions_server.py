"""A scripted server of Gemini's Interactions API, and an agent that calls it with the real client."""

import json

from google import genai

MODEL = "gemini-2.5-flash"
TASK = "Is Rome warm?"
ANSWER = "It is warm."
THOUGHT = {"type": "thought", "summary": [{"type": "text", "text": "I need the weather."}], "signature": "c2lnbmVk"}
CALL = {"type": "function_call", "id": "k3x9w2ab", "name": "get_weather", "arguments": {"city": "Rome"}}
OUTPUT = {"type": "model_output", "content": [{"type": "text", "text": ANSWER}]}
USAGE = {"total_input_tokens": 100, "total_output_tokens": 10, "total_thought_tokens": 30, "total_tokens": 140}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "name": "get_weather", "parameters": CITY}


def interaction(*steps, id="v1_first", status="completed", **more):
    return {"id": id, "model": MODEL, "status": status, "steps": list(steps), "usage": USAGE} | more


def events_of(document):
    head = {name: value for name, value in document.items() if name != "steps"}
    yield {"event_type": "interaction.created", "interaction": {"id": head["id"], "status": "in_progress"}}
    for index, step in enumerate(document["steps"]):
        start = {"type": step["type"]}
        if step["type"] == "thought":
            deltas = [{"type": "thought_summary", "content": block} for block in step["summary"]]
            deltas.append({"type": "thought_signature", "signature": step["signature"]})
        elif step["type"] == "function_call":
            start = step | {"arguments": {}}
            text = json.dumps(step["arguments"])
            deltas = [{"type": "arguments_delta", "arguments": piece} for piece in (text[:5], text[5:])]
        else:
            text = step["content"][0]["text"]
            start["content"] = [{"type": "text", "text": text[:3]}]
            deltas = [{"type": "text", "text": text[3:]}]
        yield {"event_type": "step.start", "index": index, "step": start}
        yield from ({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas)
        yield {"event_type": "step.stop", "index": index}
    yield {"event_type": "interaction.completed", "interaction": head}


def encode(events):
    return "".join(f"event: {event['event_type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def stream_of(document):
    return encode(events_of(document)) + b"event: done\ndata: [DONE]\n\n"


def scripted_interactions(request):
    """Call get_weather if it is offered and has not answered yet. Otherwise, give the answer."""
    body = request.json
    if body.get("tools") and "function_result" not in request.text:
        document = interaction(THOUGHT, CALL, status="requires_action", model=body["model"])
    else:
        document = interaction(OUTPUT, id="v1_second", model=body["model"])
    if body.get("stream"):
        return 200, {"content-type": "text/event-stream"}, stream_of(document)
    return 200, {"content-type": "application/json"}, document


def connect(base_url):
    return genai.Client(api_key="not-a-real-key-0123456789", vertexai=False, http_options={"base_url": base_url})


def interactions_agent(stream, base_url):
    """Run a tool loop in which the provider keeps the history."""
    turn = {"input": TASK}
    with connect(base_url) as client:
        while True:
            reply = client.interactions.create(
                model=MODEL, system_instruction="Be brief.", tools=[TOOL], stream=stream, **turn
            )
            reply_id, text, calls = _read_stream(reply) if stream else _read_whole(reply)
            if not calls:
                return text
            results = [
                {"type": "function_result", "call_id": call.id, "name": call.name, "result": "24C"} for call in calls
            ]
            turn = {"input": results, "previous_interaction_id": reply_id}


def _read_whole(reply):
    return reply.id, reply.output_text, [step for step in reply.steps if step.type == "function_call"]


def _read_stream(reply):
    text = ""
    calls = []
    for event in reply:
        if event.event_type == "interaction.completed":
            reply_id = event.interaction.id
        elif event.event_type == "step.start" and event.step.type == "function_call":
            calls.append(event.step)
        elif event.event_type == "step.start" and event.step.type == "model_output":
            text += "".join(block.text for block in event.step.content or ())
        elif event.event_type == "step.delta" and event.delta.type == "text":
            text += event.delta.text
    return reply_id, text, calls
