"""The README and the pages under docs/, and the code blocks in them."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)


@dataclass
class Block:
    language: str
    text: str

    @property
    def file(self):
        """The file that its first line names."""
        named = re.match(r"# (\S+\.(?:toml|py))\n", self.text)
        return "tasks.csv" if self.language == "csv" else named and named[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [line for line in lines if line.strip() and not line.startswith("#")]


def blocks_of(path):
    return [Block(language, textwrap.dedent(text)) for _, language, text in FENCED.findall(path.read_text("utf-8"))]
