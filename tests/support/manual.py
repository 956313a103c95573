"""The pages of the manual, the code blocks in them, and the comparison of shown output with real output."""

import re
import textwrap
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

ROOT = Path(__file__).parents[2]
WRITTEN_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GENERATED_PAGES = sorted(ROOT.glob("docs/reference/*.md"))
PAGES = WRITTEN_PAGES + GENERATED_PAGES
FENCED = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)
GAP = "..."

# What differs between two runs of one command.
_VARYING = {
    "TIME": r"(\d{4}-)?\d\d-\d\d[ T]\d\d:\d\d(:\d\d)?",
    "ID": r"\b[0-9a-f]{8,}\b",
    "DURATION": r"<?\d[\d,.]* m?s\b",
    "CHANGE IN DURATION": r"DURATION [+-]?\d+%( \([^)]*\))?",
    "LATENCY": r"(?m)^latency .*",
}
_NUMBER = re.compile(r"(?<![Ss]tep )\b\d[\d,.]*")  # a step's number is no count


@dataclass
class Example:
    """A command in a `console` block, with the output that is shown below it."""

    command: str
    output: list[str]

    def matches(self, real_output):
        shown, real = _masked(self.output), _masked(self.excerpt(real_output))
        if self.command.endswith("# counts vary"):
            return _NUMBER.sub("N", shown) == _NUMBER.sub("N", real)
        return shown == real

    def excerpt(self, real_output):
        """Cut real output as the shown output is cut, with the same number of lines between the gaps."""
        if GAP not in self.output:
            return real_output
        head, *middle, tail = _split_at_gaps(self.output)
        lines = real_output[: len(head)]
        for part in middle:
            lines += [GAP, *_most_similar(part, real_output)]
        return [*lines, GAP, *real_output[len(real_output) - len(tail) :]]


def _split_at_gaps(lines):
    parts = [[]]
    for line in lines:
        if line == GAP:
            parts.append([])
        else:
            parts[-1].append(line)
    return parts


def _most_similar(part, lines):
    """Find the stretch of `lines` that is most like `part`, and has the same length."""
    stretches = [lines[start : start + len(part)] for start in range(len(lines))]
    return max(stretches, key=lambda stretch: SequenceMatcher(None, _masked(part), _masked(stretch)).ratio())


def _masked(lines):
    text = "\n".join(" ".join(line.split()) for line in lines)
    for placeholder, pattern in _VARYING.items():
        text = re.sub(pattern, placeholder, text)
    return text


@dataclass
class Block:
    """A fenced code block."""

    language: str
    text: str

    @property
    def file(self):
        """The file that the block is the content of, or None."""
        if self.language == "csv":
            return "tasks.csv"
        comment = re.match(r"(?:#|//) (\S+\.(?:toml|py|mjs))\n", self.text)
        return comment[1] if comment else None

    @property
    def commands(self):
        """The commands of an `sh` block."""
        lines = self.text.replace("\\\n", " ").splitlines()
        return [line for line in lines if line.strip() and not line.startswith("#")]

    @property
    def examples(self):
        """The commands of a `console` block, each with its output."""
        examples = []
        for line in self.text.splitlines():
            if line.startswith("$ "):
                examples.append(Example(line.removeprefix("$ "), []))
            else:
                examples[-1].output.append(line)
        return examples


def read_blocks(page):
    found = FENCED.findall(page.read_text("utf-8"))
    return [Block(language, textwrap.dedent(text)) for _, language, text in found]


def write_examples(page, blocks):
    """Replace the page's `console` blocks. `blocks` has a list of examples for each of them, in order."""
    remaining = iter(blocks)

    def render(block):
        if block[2] != "console":
            return block[0]
        lines = []
        for example in next(remaining):
            lines += [f"$ {example.command}", *example.output]
        return "\n".join(["```console", *lines, "```"])

    page.write_text(FENCED.sub(render, page.read_text("utf-8")), "utf-8")
