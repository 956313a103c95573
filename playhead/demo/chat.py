"""Just enough of a Chat Completions client for the demo's agents, which must need no SDK."""

import contextlib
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

LARGE, SMALL, DOWN = "demo-large", "demo-small", "demo-large-eu"
_RETRIES = 2
_MOST_TURNS = 50


class ProviderError(Exception):
    pass


class Chat:
    """One conversation."""

    def __init__(self, module: str, system: str, model: str = LARGE, tools: Sequence[Json] = (), **options: int):
        self.messages: list[Json] = [{"role": "system", "content": system}]
        self._module = module
        self._body: Json = {"model": model, "messages": self.messages, **options} | ({"tools": tools} if tools else {})
        self._url = urlsplit(os.environ["OPENAI_BASE_URL"])
        self._connection = http.client.HTTPConnection(self._url.netloc, timeout=30)

    def hand_over(self, module: str, system: str, tools: Sequence[Json]) -> None:
        self._module, self._body["tools"] = module, tools
        self.messages[0] = {"role": "system", "content": system}

    def say(self, text: str) -> str:
        self.messages.append({"role": "user", "content": text})
        reply = self._complete()
        return str(reply.get("content") or reply.get("refusal") or "")

    def work(self, task: str | list[Json], functions: Mapping[str, Callable[..., str]]) -> str:
        """Runs the tools that the model asks for, until it answers."""

        def use(call: Json) -> Json:
            try:
                result = functions[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            except (KeyError, TypeError) as error:
                result = f"Error: {type(error).__name__}: {error}"
            return {"role": "tool", "tool_call_id": call["id"], "content": result}

        self.messages.append({"role": "user", "content": task})
        for _ in range(_MOST_TURNS):
            if not (calls := self._complete().get("tool_calls")):
                return str(self.messages[-1]["content"])
            with ThreadPoolExecutor() as pool:
                self.messages += pool.map(use, calls)
        return f"No answer after {_MOST_TURNS} turns."

    def cancel(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._connection.sock.shutdown(socket.SHUT_RDWR)

    def _complete(self) -> Json:
        path, body = f"{self._url.path}/chat/completions", json.dumps(self._body).encode()
        headers = {"content-type": "application/json", "x-playhead-module": self._module}
        headers["x-playhead-tags"] = os.environ.get("DEMO_TAGS", "")
        headers["x-playhead-token"] = os.environ.get("PLAYHEAD_TOKEN", "")
        for attempt in range(_RETRIES + 1):
            self._connection.request("POST", path, body, headers | {"x-retry-count": str(attempt)})
            response = self._connection.getresponse()
            document = json.loads(response.read())
            if response.status == 200:
                self.messages.append(document["choices"][0]["message"])
                return self.messages[-1]
            if response.status not in (429, 503) or attempt == _RETRIES:
                break
            time.sleep(int(response.headers.get("retry-after-ms", 200)) / 1000)
        raise ProviderError(f"{response.status}: {document['error']['message']}")


def tool(name: str, description: str, **parameters: str) -> Json:
    properties = {key: {"type": kind} for key, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
