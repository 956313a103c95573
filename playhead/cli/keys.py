"""The `keys` commands."""

from typing import Annotated

import typer

from playhead.cli.inputs import open_store
from playhead.cli.options import AsJsonOption
from playhead.render.terminal import (
    format_local_time,
    format_table,
    print_json,
    print_message,
    print_result,
    print_warning,
)
from playhead.schemas.callers import Role
from playhead.schemas.keys import KeySummary, NewKey

HELP = "Create, list and revoke the keys of a shared server."


def create(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The service or the person that the key is for.")],
    role: Annotated[
        Role,
        typer.Option(
            help="`send` relays calls and reports on runs. `view` reads and scores. "
            "`admin` does both, and also replays, stops, deletes and manages keys."
        ),
    ] = "send",
    project: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The only project that it can reach. By default, your own or `default`."),
    ] = None,
    day_budget: Annotated[
        float | None, typer.Option(metavar="USD", help="The most that the key's calls may cost in a day.")
    ] = None,
    month_budget: Annotated[
        float | None, typer.Option(metavar="USD", help="The most that the key's calls may cost in a month.")
    ] = None,
    as_json: AsJsonOption = False,
) -> None:
    """Create a key, and print it once.

    Playhead keeps only the key's hash. A project exists as soon as a key names it.
    """
    from playhead.operations.keys import create_key

    with open_store() as store:
        created = store.perform(create_key, NewKey(name, role, project, day_budget, month_budget))
    if as_json:
        print_json(created)
    else:
        print_result(created.key)
        print_message(
            f"Created the key {created.name}, with the role {created.role} in the project {created.project}. "
            "Copy it now, since Playhead cannot show it again."
        )
    if created.warning:
        print_warning(created.warning)


def list_(as_json: AsJsonOption = False) -> None:
    """List the keys, with their roles, projects and budgets."""
    from playhead.operations.keys import list_keys

    with open_store() as store:
        listed = store.perform(list_keys)
    if as_json:
        print_json(listed)
    elif listed.keys:
        heading = ["NAME", "ROLE", "PROJECT", "BUDGET", "CREATED", "STATUS"]
        print_result(format_table([heading, *map(_format_row, listed.keys)]))
    else:
        print_message("There are no keys. Create one with `playhead keys create NAME`.")
    if listed.warning:
        print_warning(listed.warning)


def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The key's name.")],
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="The key's project, if several have a key of that name.")
    ] = None,
    as_json: AsJsonOption = False,
) -> None:
    """Revoke a key for good.

    Every instance refuses it within seconds. Calls in flight finish, and its runs stay. Its name is free for a new key.
    """
    from playhead.operations.keys import revoke_key

    with open_store() as store:
        revoked = store.perform(revoke_key, name, project)
    if as_json:
        print_json(revoked)
    else:
        print_message(f"Revoked the key {revoked.name} of the project {revoked.project}.")
    if revoked.warning:
        print_warning(revoked.warning)


def _format_row(key: KeySummary) -> list[str]:
    status = "active"
    if key.revoked_at:
        status = f"revoked {format_local_time(key.revoked_at)}"
    return [key.name, key.role, key.project, key.describe_budgets(), format_local_time(key.created_at), status]
