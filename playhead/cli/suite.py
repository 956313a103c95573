"""`playhead test`."""

import os
import signal
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import MODEL, JobsOption, ReportFileOption, SettingsFlags
from playhead.render.terminal import out, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.evals.suites.runner import CaseResult

_STDERR_LINES = 3


def run_suite(
    suite: Annotated[Path, typer.Argument(metavar="SUITE", help="A TOML file of tapes and their checks.")],
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results there, as JUnit XML.")] = None,
    model: Annotated[str | None, typer.Option(metavar="M", help=f"Run the checks live on: {MODEL}")] = None,
    update: Annotated[bool, typer.Option("--update", help="Record the failing cases again, with live calls.")] = False,
    keyword: Annotated[
        str, typer.Option("-k", metavar="TEXT", help="Only the cases whose name or tape has this.")
    ] = "",
    jobs: JobsOption = None,
    report: ReportFileOption = None,
    *,
    settings: SettingsFlags,
) -> None:
    """Replay a suite of tapes offline, and check each.

    Exits with 0 if all pass, with 1 if any fails, and otherwise with 3.
    """
    from playhead.analysis.formatting import counted
    from playhead.cli.options import check_outputs, write_file, write_report
    from playhead.evals.suites.file import load_cases
    from playhead.evals.suites.runner import SuiteRunner
    from playhead.render.junit import junit_of

    if model and update:
        raise PlayheadError("--update records what your agent's own model does, so it takes no --model. Leave one out.")
    known = load_cases(suite)
    if not (cases := [case for case in known if keyword.lower() in f"{case.name} {case.tape}".lower()]):
        raise PlayheadError(f"no case of {suite} has '{keyword}' in its name or tape. Check -k.")
    check_outputs({"--junit": junit, "--report": report}, [suite, *(suite.parent / case.tape for case in known)])
    here = Path("playhead.toml")
    surroundings = settings.surroundings(here if here.exists() else None)
    runner = SuiteRunner(
        path=suite, surroundings=surroundings, redact=surroundings.config().redact, model=model, updates=update
    )
    runner.check(cases)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cases under way are ended too
    results = runner.run(cases, jobs or min(os.cpu_count() or 1, 8), _tell, known)
    for warning in dict.fromkeys(warning for case in results.cases for warning in case.warnings):
        say(f"playhead: warning: {warning}")
    endings = (
        f"{count} {'not run' if ending == 'error' else ending}" for ending, count in results.counts.items() if count
    )
    out(f"\n{counted(len(cases), 'case')}: {', '.join(endings)}")
    write_report(report, results)
    if junit:
        write_file(junit, junit_of(results))
    raise typer.Exit(results.exit_status)


def _tell(case: "CaseResult") -> None:
    from playhead.analysis.formatting import duration
    from playhead.render.junit import details_of

    out(f"{case.result if not case.failures else case.result.upper():<7} {case.name} ({duration(case.seconds * 1000)})")
    if case.failures:
        is_explained = case.replay and (case.replay.misses or not case.replay.exit_code)
        said = [] if is_explained else case.stderr.strip().splitlines()[-_STDERR_LINES:]
        out(textwrap.indent("\n".join([details_of(case), *(f"stderr: {line[:300]}" for line in said)]), " " * 8))
