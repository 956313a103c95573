"""A minimal Chat Completions client for the demo's agents.

It uses only the standard library, so that the agents need no SDK and start quickly.
"""

import contextlib
import functools
import http.client
import json
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
ToolFunctions = Mapping[str, Callable[..., str]]

LARGE_MODEL = "demo-large"
SMALL_MODEL = "demo-small"
OVERLOADED_MODEL = "demo-large-eu"  # always responds with 503

_MAX_RETRIES = 2
_RETRYABLE_STATUSES = (429, 503)
_MAX_TURNS = 50


class ProviderError(Exception):
    """The provider returned an error, and retrying did not help."""


class Chat:
    """One conversation with a model. `module` is the label under which Playhead records its calls."""

    def __init__(
        self, module: str, system: str, model: str = LARGE_MODEL, tools: Sequence[Json] = (), **options: int
    ) -> None:
        self._module = module
        self._messages: list[Json] = [{"role": "system", "content": system}]
        self._request: Json = {"model": model, "messages": self._messages, **options}
        if tools:
            self._request["tools"] = tools
        self._base_url = urlsplit(os.environ["OPENAI_BASE_URL"])
        self._connection = http.client.HTTPConnection(self._base_url.netloc, timeout=30)

    def send(self, text: str) -> str:
        """Send a user message, and return the model's text or its refusal."""
        self._messages.append({"role": "user", "content": text})
        message = self._complete()
        return str(message.get("content") or message.get("refusal") or "")

    def run_tool_loop(self, task: str | list[Json], functions: ToolFunctions) -> str:
        """Send a task, and run the tools that the model calls until it gives its answer."""
        self._messages.append({"role": "user", "content": task})
        for _ in range(_MAX_TURNS):
            message = self._complete()
            if not message.get("tool_calls"):
                return str(message["content"])
            with ThreadPoolExecutor() as pool:
                self._messages.extend(pool.map(functools.partial(_run_tool, functions), message["tool_calls"]))
        return f"No answer after {_MAX_TURNS} turns."

    def transfer(self, module: str, system: str, tools: Sequence[Json]) -> None:
        """Pass the conversation to another agent, which has its own system prompt and tools."""
        self._module = module
        self._messages[0] = {"role": "system", "content": system}
        self._request["tools"] = tools

    def cancel(self) -> None:
        """Abort the call that another thread has in flight, if any."""
        with contextlib.suppress(AttributeError, OSError):  # there is no socket, or it is closed
            self._connection.sock.shutdown(socket.SHUT_RDWR)

    def _complete(self) -> Json:
        """Get the model's next message, and add it to the conversation."""
        retries = 0
        while True:
            response = self._post(retries)
            body = json.loads(response.read())
            if response.status == 200:
                message: Json = body["choices"][0]["message"]
                self._messages.append(message)
                return message
            if response.status not in _RETRYABLE_STATUSES or retries == _MAX_RETRIES:
                raise ProviderError(f"{response.status}: {body['error']['message']}")
            time.sleep(int(response.headers.get("retry-after-ms", 200)) / 1000)
            retries += 1

    def _post(self, retries: int) -> http.client.HTTPResponse:
        headers = {
            "content-type": "application/json",
            "x-playhead-module": self._module,
            "x-playhead-tags": os.environ.get("DEMO_TAGS", ""),
            "x-playhead-token": os.environ.get("PLAYHEAD_TOKEN", ""),
            "x-retry-count": str(retries),
        }
        body = json.dumps(self._request).encode()
        self._connection.request("POST", f"{self._base_url.path}/chat/completions", body, headers)
        return self._connection.getresponse()


def _run_tool(functions: ToolFunctions, call: Json) -> Json:
    """Run one tool call, and return the message with its result. A malformed call gets an error as its result."""
    try:
        function = functions[call["function"]["name"]]
        result = function(**json.loads(call["function"]["arguments"]))
    except (KeyError, TypeError) as error:
        result = f"Error: {type(error).__name__}: {error}"
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def define_tool(name: str, description: str, **parameter_types: str) -> Json:
    """Return the definition of a tool whose parameters are all required."""
    schema = {
        "type": "object",
        "properties": {parameter: {"type": type_} for parameter, type_ in parameter_types.items()},
        "required": list(parameter_types),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
