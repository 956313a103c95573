"""Advice on a heavy system prompt or set of tools.

Providers report only the whole input, so a part's tokens are its share of that. Shares go by UTF-8 bytes, which follow
tokens across scripts far better than characters do.
"""

from collections.abc import Iterator

from playhead.analysis.setups import PromptVersion
from playhead.schemas.config import FindingSettings
from playhead.schemas.readings import StepFinding
from playhead.wire.dialect import Prompt

_SYSTEM_TOKENS, _TOOL_COUNT, _TOOL_TOKENS = 800, 15, 2000
_BYTES_PER_MESSAGE = 16  # the few tokens that frame it
_MOST_PER_BYTE = 1 / 2  # more than this is the provider's own preamble
_LEAST_PER_BYTE = 1 / 5


def text_bytes(prompt: Prompt, setup: PromptVersion) -> int | None:
    """None if the input holds more than the request's text: images, kept history or the provider's own tools."""
    sizes = [message.size for message in prompt.messages]
    is_hidden = prompt.continues or prompt.conversation or prompt.hidden_tools
    if is_hidden or None in sizes or any(tool.kind == "built_in" for tool in prompt.tools):
        return None
    return sum(filter(None, sizes)) + _BYTES_PER_MESSAGE * len(sizes) + setup.tool_bytes


def weight_notes(
    setup: PromptVersion, size: int | None, input_tokens: int | None, limits: FindingSettings
) -> Iterator[StepFinding]:
    shown = [tool.name for tool in setup.tools if not tool.deferred]
    if len(shown) > (most := limits.tool_count or _TOOL_COUNT):
        message = f"{len(shown)} tools are offered at once, more than {most}"
        yield StepFinding("heavy_prompt", "advice", message, ", ".join(shown)[:1000], "tool count")
    if size and input_tokens:
        per_byte, guess = min(input_tokens / size, _MOST_PER_BYTE), False
        basis = f"of the request's {size:,}, for which the provider counted {input_tokens:,} tokens"
    else:
        per_byte, guess, basis = _LEAST_PER_BYTE, True, "at five to a token, since the usage gives no scale"
    parts = (
        ("the system prompt is", setup.system_bytes, limits.system_tokens or _SYSTEM_TOKENS),
        ("the tools' descriptions are", setup.tool_bytes, limits.tool_tokens or _TOOL_TOKENS),
    )
    for what, part, most in parts:
        if (tokens := min(round(part * per_byte), input_tokens or part)) > most:
            message = f"{what} about {tokens:,} tokens, more than {most:,}"
            yield StepFinding("heavy_prompt", "advice", message, f"{part:,} bytes, {basis}", what, guess=guess)
