"""The flags with which `playhead why` asks a judge, proves a cause or tries a fix."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from playhead.cli.options import MODEL_HELP, BudgetOption, FreshOption, JobsOption, Repeated, SandboxOption


@dataclass(frozen=True)
class WhyFlags:
    """The flags of `playhead why` that concern model calls, apart from those that it shares with `playhead replay`."""

    judge: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Ask this model for suspects. Its answer is an opinion.")
    ] = None
    prove: Annotated[bool, typer.Option("--prove", help="Find the deciding step with replays.")] = False
    check: Annotated[
        str | None,
        typer.Option(metavar="CMD", help="Score each replay with this command, as `playhead compare --check` does."),
    ] = None
    evaluator: Annotated[
        Repeated,
        typer.Option(
            metavar="NAME", help="Score each replay with this evaluator, not those that failed the run. Repeatable."
        ),
    ] = None
    max_replays: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="End a proof after this many replays.")
    ] = 300
    model: Annotated[
        str | None, typer.Option("--model", metavar="M", help=f"Try this model as a fix. {MODEL_HELP}")
    ] = None
    tries: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="Replay this many times with a fix, and as many without.")
    ] = 20
    suite: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add a replay that passed with the fix to this suite, as a test."),
    ] = None
    budget: BudgetOption = None
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate the cost, and send nothing.")] = False
    fresh: FreshOption = False
    jobs: JobsOption = None
    allow_tool: Annotated[
        Repeated, typer.Option(metavar="NAME", help="Let this tool really run in the replays. Repeatable.")
    ] = None
    sandbox: SandboxOption = False
    allow_network: Annotated[
        Repeated, typer.Option(metavar="HOST", help="Let the command reach this host, or any with '*'. Repeatable.")
    ] = None
    allow_unverified: Annotated[
        bool, typer.Option("--allow-unverified", help="Count steps that cannot be verified as the same.")
    ] = False
    via: Annotated[
        Repeated, typer.Option(metavar="VAR=NAME", help="Point this variable at a recorded service. Repeatable.")
    ] = None
    timeout: Annotated[
        int, typer.Option(min=1, max=10**6, metavar="SECONDS", help="End the command after this long on one replay.")
    ] = 600
