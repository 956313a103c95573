"""Find stored runs with real results of the tools that a simulator may have to stand in for."""

from collections import defaultdict
from collections.abc import Sequence

from playhead.analysis.runs import read_prompt_versions, read_step_structure
from playhead.analysis.versions import PromptVersion
from playhead.formats.recording import Recording
from playhead.schemas.projects import project_of
from playhead.store.confinement import confine
from playhead.store.database import Database
from playhead.store.filters import Conditions
from playhead.store.id_filters import IDS_PER_QUERY
from playhead.store.read import get_recordings

_MAX_RUNS = 8
_MAX_STEPS = 200  # a longer run takes too long to read for one example
_RUNS_PER_TOOL = 2


def find_tool_examples(database: Database, recordings: Sequence[Recording]) -> list[Recording]:
    """Return a few recent real runs in which the tools of these recordings have worked.

    The tools that the recordings offer and never call come first, since nothing else shows what those return. A run
    with the same prompt version is preferred, because two agents may each have a tool of the same name.
    A run of another project is never returned.
    """
    projects = {project_of(recording.run) for recording in recordings}
    if len(projects) != 1:
        return []
    database = confine(database, projects.pop())

    versions: dict[str, PromptVersion] = {}
    called: dict[str, None] = {}
    for recording in recordings:
        versions |= read_prompt_versions(recording)
        called |= {step.tool.name: None for step in read_step_structure(recording) if step.tool}
    uncalled = {tool.name: None for version in versions.values() for tool in version.tools if tool.name not in called}
    tools = [*uncalled, *called][:IDS_PER_QUERY]
    own_runs = {recording.run for recording in recordings}
    runs_by_tool = _find_runs_by_tool(database, tools, list(versions)[:IDS_PER_QUERY], own_runs)

    # Every tool gets one run before any gets a second.
    chosen: dict[str, None] = {}
    for rank in range(_RUNS_PER_TOOL):
        for tool in tools:
            runs = runs_by_tool[tool]
            covering = [run for run in runs if run in chosen]
            if len(covering) <= rank < len(runs) and len(chosen) < _MAX_RUNS:
                chosen[next(run for run in runs if run not in chosen)] = None
    return list(get_recordings(database, list(chosen), verify=False).values())


def _find_runs_by_tool(
    database: Database, tools: Sequence[str], versions: Sequence[str], left_out: set[str]
) -> defaultdict[str, list[str]]:
    """Return the best runs for each tool, the best first."""
    where = Conditions("replay_of = ''", f"JSONExtractUInt(summary, 'step_count') <= {_MAX_STEPS}").only_real(tags=())
    where.is_in("tool.1", tools).add("tool.4 > tool.5")  # it returned more often than it failed
    has_same_version = f"id IN (SELECT run FROM steps WHERE setup IN {where.bind_texts(versions)})"
    rows = database.query(
        f"SELECT tool.1 AS name, id FROM runs FINAL ARRAY JOIN tools AS tool WHERE {where} "
        f"ORDER BY {has_same_version} DESC, ts DESC LIMIT {_RUNS_PER_TOOL + len(left_out)} BY name",
        where.parameters,
    )
    runs_by_tool = defaultdict[str, list[str]](list)
    for tool, run in rows:
        if run.decode() not in left_out:
            runs_by_tool[tool.decode()].append(run.decode())
    return runs_by_tool
