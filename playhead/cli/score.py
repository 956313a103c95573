"""`playhead score`."""

from typing import Annotated

import typer

from playhead.cli.options import AsJsonOption, RunNameArgument
from playhead.cli.terminal import out_json, say
from playhead.schemas.errors import PlayheadError


def score(
    run_name: RunNameArgument,
    passed: Annotated[bool, typer.Option("--pass", help="The run did what it should.")] = False,
    failed: Annotated[bool, typer.Option("--fail", help="It did not, whatever its calls look like.")] = False,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why.")] = "",
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="What was judged, or by whom.")] = "default",
    value: Annotated[float | None, typer.Option(metavar="NUMBER", help="A grade to keep with the verdict.")] = None,
    as_json: AsJsonOption = False,
) -> None:
    """Record a verdict on a run. A later one with the same name takes its place."""
    import msgspec

    from playhead.cli.stored import home_and_config, open_store
    from playhead.recorder.on_demand import record_score
    from playhead.schemas.events import Scored
    from playhead.store.listing import resolve_run
    from playhead.store.reading import get_run

    if passed == failed:
        raise PlayheadError('give either --pass or --fail, as in: playhead score last --fail --note "wrong city"')
    try:
        said = msgspec.convert({"ok": passed, "name": name, "note": note, "value": value}, Scored)
    except msgspec.ValidationError as error:
        raise PlayheadError(f"the score cannot be used. {str(error).replace('`$.', '`--')}.") from None
    with open_store() as database:
        id = resolve_run(database, run_name)
    home, config = home_and_config()
    record_score(home, id, said, config.redact)
    with open_store() as database:
        run = get_run(database, id)
    say(f"run {run.id} is scored as {'passed' if passed else 'failed'}; its status is {run.status}")
    if as_json:
        out_json(run.summary())
