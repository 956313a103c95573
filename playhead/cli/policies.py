"""`playhead policies`."""

from typing import Annotated

import typer

from playhead.cli.options import AsJsonOption
from playhead.cli.terminal import out, out_json, say
from playhead.schemas.errors import NotFoundError


def policies(
    name: Annotated[str, typer.Argument(metavar="VERSION", help="Print this one's text.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """List the routing policies that calls were made under."""
    from playhead.cli.stored import open_store
    from playhead.cli.tables import local_time, table
    from playhead.store.policies import get_policy, list_policies

    with open_store() as database:
        found = [get_policy(database, name)] if name else list_policies(database)
    if as_json:
        out_json(found[0] if name else {"policies": found})
    elif name and found[0].text is None:
        raise NotFoundError(f"the policy {found[0].id} came with a tape. Its text is in the store that recorded it.")
    elif name:
        out(f"# policy {found[0].id}\n{found[0].text}".rstrip())
    elif found:
        rows = [(one.id, local_time(one.first_seen), local_time(one.last_seen), f"{one.calls:,}") for one in found]
        out(table([("POLICY", "FIRST SEEN", "LAST SEEN", "CALLS"), *rows]))
    else:
        say("No recorded call was made under [[routes]].")
