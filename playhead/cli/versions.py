"""The `versions` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import open_store, stored_id
from playhead.cli.options import (
    AsJsonOption,
    CursorOption,
    ProjectOption,
    SessionOption,
    SinceOption,
    TagsOption,
    UntilOption,
    UserOption,
)
from playhead.render.terminal import print_json, print_message, print_result

if TYPE_CHECKING:
    from playhead.store.filters import Scope


def versions(
    version_id: Annotated[
        str, typer.Argument(metavar="VERSION", help="Compare this version with the previous one.")
    ] = "",
    module: Annotated[str, typer.Option("--module", metavar="NAME", help="Only versions that this module used.")] = "",
    tag: TagsOption = None,
    user: UserOption = "",
    session: SessionOption = "",
    project: ProjectOption = "",
    since: SinceOption = "",
    until: UntilOption = "",
    limit: Annotated[int, typer.Option(metavar="N", help="List at most this many versions, up to 200.")] = 50,
    cursor: CursorOption = "",
    as_json: AsJsonOption = False,
) -> None:
    """List prompt versions, and see which made runs worse.

    A version is one system prompt with one set of tools. The newest comes first. A prompt that was only tried in a
    replay or an experiment is not listed. Name a version to see its diff, and its failure rate, pass rate, tool errors,
    cost and latency beside those of the previous version.

    `worse` means that the runs establish a harm. `may be worse` means that a figure is much worse, but there are too
    few runs to rule out chance. With a filter on runs, Playhead lists the versions that those runs used, and counts
    only those runs, before and after.
    """
    from playhead.render.version_text import format_version_table
    from playhead.store.filters import Scope
    from playhead.store.versions import get_version_page

    scope = Scope(tag or (), since, until=until, user=stored_id(user), session=stored_id(session), project=project)
    if version_id:
        _show_version(version_id, scope, as_json)
        return

    with open_store() as store:
        page = store.read(get_version_page, module, limit, scope, cursor)
    if as_json:
        print_json(page)
    elif page.versions:
        print_result(format_version_table(page.versions))
        if page.next:
            print_message(f"To see older versions, add --cursor {page.next}")
    elif cursor or not scope.is_everything:
        print_message("No version matches.")
    elif module:
        print_message(f"No real run has a call of the module {module} with a system prompt or tools.")
    else:
        print_message("No real run has a call with a system prompt or tools.")


def _show_version(version_id: str, scope: "Scope", as_json: bool) -> None:
    from playhead.render.version_text import format_version
    from playhead.store.versions import get_version

    with open_store() as store:
        version = store.read(get_version, version_id, scope)
    if as_json:
        print_json(version)
    else:
        print_result(format_version(version))
