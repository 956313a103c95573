"""A tool loop on the real clients of Bedrock. As a program, it takes the names of the loops to run."""

import functools
import json
import sys

import boto3

MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
TASK = "Is it warm in Rome?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CLAUDE_TOOLS = [{"name": "get_weather", "input_schema": SCHEMA}]


def converse(client, streams):
    tools = {"tools": [{"toolSpec": {"name": "get_weather", "inputSchema": {"json": SCHEMA}}}]}
    messages = [{"role": "user", "content": [{"text": TASK}]}]
    while True:
        request = {"modelId": MODEL, "system": [{"text": "Be brief."}], "messages": messages, "toolConfig": tools}
        if streams:
            block = _join_converse(client.converse_stream(**request)["stream"])
        else:
            [block] = client.converse(**request)["output"]["message"]["content"]
        if "text" in block:
            return block["text"]
        result = {"toolResult": {"toolUseId": block["toolUse"]["toolUseId"], "content": [{"json": {"celsius": 24}}]}}
        messages += [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]


def _join_converse(events):
    call, text = None, ""
    for event in events:
        call = event.get("contentBlockStart", {}).get("start", {}).get("toolUse", call)
        delta = event.get("contentBlockDelta", {}).get("delta", {})
        text += delta.get("text", "") + delta.get("toolUse", {}).get("input", "")
    return {"toolUse": call | {"input": json.loads(text)}} if call else {"text": text}


def invoke(client, streams):
    def ask(messages):
        body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 99, "messages": messages}
        request = {"modelId": MODEL, "body": json.dumps(body | {"tools": CLAUDE_TOOLS})}
        if not streams:
            return json.load(client.invoke_model(**request)["body"])["content"][0]
        block, text = {}, ""
        for wrapped in client.invoke_model_with_response_stream(**request)["body"]:
            event = json.loads(wrapped["chunk"]["bytes"])
            block = event.get("content_block", block)
            text += event.get("delta", {}).get("text", "") + event.get("delta", {}).get("partial_json", "")
        return block | ({"text": text} if "text" in block else {"input": json.loads(text)})

    return _claude_loop(ask)


def anthropic_sdk(_):
    from anthropic import AnthropicBedrock

    def ask(messages):
        request = {"model": MODEL, "max_tokens": 99, "messages": messages, "tools": CLAUDE_TOOLS}
        with AnthropicBedrock() as client, client.messages.stream(**request) as stream:
            return stream.get_final_message().content[0].model_dump(exclude_none=True)

    return _claude_loop(ask)


def _claude_loop(ask):
    messages = [{"role": "user", "content": TASK}]
    while (block := ask(messages))["type"] == "tool_use":
        result = {"type": "tool_result", "tool_use_id": block["id"], "content": "24"}
        messages += [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]
    return block["text"]


LOOPS = {
    "converse": functools.partial(converse, streams=False),
    "converse-stream": functools.partial(converse, streams=True),
    "invoke": functools.partial(invoke, streams=False),
    "invoke-stream": functools.partial(invoke, streams=True),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        print((LOOPS | {"anthropic": anthropic_sdk})[name](boto3.client("bedrock-runtime")))
