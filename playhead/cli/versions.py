"""`playhead versions`."""

from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, LimitOption
from playhead.cli.terminal import out, out_json, say

if TYPE_CHECKING:
    from playhead.schemas.stats import Version, VersionDetail


def versions(
    name: Annotated[str, typer.Argument(metavar="VERSION", help="Show this one's diff to the one before.")] = "",
    module: Annotated[str, typer.Option("--module", metavar="NAME", help="Only this module's.")] = "",
    limit: LimitOption = 50,
    as_json: AsJsonOption = False,
) -> None:
    """List the versions of system prompts and tools."""
    from playhead.cli.stored import open_store
    from playhead.store.versions import get_version, list_versions

    with open_store() as database:
        found = get_version(database, name) if name else list_versions(database, module, limit)
    if as_json:
        out_json({"versions": found} if isinstance(found, list) else found)
    elif not isinstance(found, list):
        out(_detail(found))
    elif found:
        out(_table(found))
    else:
        say(f"No recorded call{f' of the module {module}' * bool(module)} has a system prompt or tools.")


def _table(listed: "list[Version]") -> str:
    from playhead.cli.tables import local_time, table

    rows = [("VERSION", "FIRST SEEN", "CALLS", "MODULE", "AFTER", "WHAT")]
    for one in listed:
        before, what = f"{one.previous}{'?' * one.guess}" if one.previous else "", "; ".join(one.changes) or one.title
        rows.append((one.id, local_time(one.first_seen), f"{one.calls:,}", ", ".join(one.modules)[:40], before, what))
    return table(rows)


def _detail(version: "VersionDetail") -> str:
    from playhead.analysis.wording import counted
    from playhead.cli.tables import local_time

    of = f" of {', '.join(version.modules)}" if version.modules else ""
    used = f"first seen {local_time(version.first_seen)} in step {version.first_step}, {counted(version.calls, 'call')}"
    lines = [f"version {version.id}{of}: {used}"]
    if version.previous:
        why = " (the latest that is much like it)" if version.guess else ""
        lines += [f"  after {version.previous}{why}: {'; '.join(version.changes)}", "", version.diff]
    else:
        tools = (f"tool {tool.name}: {tool.description}" for tool in version.tools)
        lines += ["  no earlier version is like it", "", *filter(None, [version.system]), *tools]
    return "\n".join(lines)
