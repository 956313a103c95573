"""Finds the answer in the reply of a judge or a simulator. Models often put more around it than they were asked for."""

import re

from playhead.schemas import jsontext

_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_WHOLE_CODE_FENCE = re.compile(r"\A```\w*\n(.*)```\Z", re.DOTALL)
_FIRST_CODE_FENCE = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
_JSON_START = re.compile(r"^[{\[]|(?<=: )[{\[]", re.MULTILINE)


def unwrap_reply(reply: str) -> str:
    """Remove the reasoning before an answer, and a code fence around it."""
    text = _REASONING.sub("", reply).strip()
    return _WHOLE_CODE_FENCE.sub(r"\1", text).strip()


def find_json_text(reply: str) -> str | None:
    """Return the JSON object or array in a reply, without the sentences around it. Return None if there is none."""
    text = unwrap_reply(reply)
    candidates = [text]
    if fenced := _FIRST_CODE_FENCE.search(text):
        candidates.append(fenced[1].strip())
    if start := _JSON_START.search(text):
        end = max(text.rfind("}"), text.rfind("]"))
        candidates.append(text[start.start() : end + 1])
    return next(filter(is_json, candidates), None)


def is_json(text: str) -> bool:
    """Whether a text is one JSON object or array."""
    return isinstance(jsontext.loads_or_none(text), dict | list)
