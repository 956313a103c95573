"""The options that `replay` and `compare` share, and the plan that they make."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from playhead.cli.options import IgnoreOption, Many
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.replay.plan import ReplayOptions


@dataclass(frozen=True)
class PlanFlags:
    only: Annotated[Many, typer.Option(metavar="MODEL|MODULE", help="Change only the calls that this names.")] = None
    mode: Annotated[str, typer.Option(metavar="loop|steps", help="`steps` sends each recorded context alone.")] = "loop"
    system: Annotated[Path | None, typer.Option(metavar="FILE", help="Use this system prompt.")] = None
    replace: Annotated[Many, typer.Option(metavar="OLD=NEW", help="Replace this text in live requests.")] = None
    set_: Annotated[Many, typer.Option("--set", metavar="NAME=VALUE", help="Set a parameter, as temperature=0.")] = None
    mock: Annotated[Many, typer.Option(metavar="TOOL=TEXT", help="Answer this tool's calls with this text.")] = None
    mocks: Annotated[Path | None, typer.Option(metavar="FILE", help="Mocked tools and faults, as TOML.")] = None
    ignore: IgnoreOption = None

    @property
    def files(self) -> list[Path | None]:
        return [self.system, self.mocks]

    def plan(self, **more: Any) -> "ReplayOptions":
        from playhead.replay.mocks.file import load_mocks
        from playhead.replay.plan import ReplayOptions
        from playhead.schemas.files import read_lines

        more["mode"] = self.mode  # any text, until `check` has seen it
        plan = ReplayOptions(
            only=tuple(self.only or ()),
            system="".join(read_lines(self.system)).rstrip() if self.system else None,
            replacements=tuple(map(_replacement, self.replace or ())),
            parameters=dict(map(_parameter, self.set_ or ())),
            mocks=load_mocks(self.mocks, self.mock or ()),
            ignore=tuple(self.ignore or ()),
            **more,
        )
        if self.system and not (plan.system or "").strip():
            raise PlayheadError(f"--system: {self.system} is empty. Write the prompt there.")
        plan.check()
        return plan


def _replacement(flag: str) -> tuple[str, str]:
    old, equals, new = flag.replace("\\=", "\0").partition("=")
    if not equals:
        raise PlayheadError("--replace takes OLD=NEW. Write \\= for an equals sign in OLD.")
    return old.replace("\0", "="), new.replace("\0", "=")


def _parameter(flag: str) -> tuple[str, Any]:
    from playhead.schemas import jsontext

    name, equals, text = flag.partition("=")
    if not equals:
        raise PlayheadError("--set takes NAME=VALUE, such as --set temperature=0.")
    try:
        return name, jsontext.loads(text)
    except ValueError:
        return name, float(text) if text.removeprefix(".").isdecimal() else text
