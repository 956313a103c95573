"""Projects: the groups of runs that a shared server keeps apart.

A run's id names its project, as in `@shop:ticket-1`. So two projects can use one label, and whatever is kept under a
run's id belongs to that run's project. Every table is sorted by the run's id, which keeps a project's rows together.
An id that names no project is in the default project, so a person who uses no keys never sees a project.
"""

import re

from playhead.schemas.errors import PlayheadError

DEFAULT_PROJECT = "default"

NAME_PATTERN = r"[a-z0-9][a-z0-9_-]{0,39}"

_SHORT_ID_LENGTH = 8
_PREFIX = re.compile(rf"@({NAME_PATTERN}):")


def is_project_name(name: str) -> bool:
    """Whether a project can have this name."""
    return re.fullmatch(NAME_PATTERN, name) is not None


def check_project_name(name: str) -> None:
    """Raise PlayheadError if this cannot be a project's name."""
    if not is_project_name(name):
        raise PlayheadError(
            f"'{name[:60]}' cannot be a project's name. Use up to 40 lower-case letters, digits, - and _, such as shop."
        )


def project_of(run_id: str) -> str:
    """Return the project that a run belongs to."""
    if prefix := _PREFIX.match(run_id):
        return prefix[1]
    return DEFAULT_PROJECT


def run_id_in(project: str, name: str) -> str:
    """Return the id of a project's run, given its label or its id. The result is always in that project."""
    label = name.removeprefix(f"@{project}:")
    if project == DEFAULT_PROJECT and not _PREFIX.match(label):
        return label
    return f"@{project}:{label}"


def short_run_id(run_id: str) -> str:
    """Shorten an id that Playhead has generated, so that commands still find its run."""
    label = without_project(run_id)
    return run_id.removesuffix(label) + label[:_SHORT_ID_LENGTH]


def without_project(run_id: str) -> str:
    """Return a run's id as the agent labelled it."""
    if prefix := _PREFIX.match(run_id):
        return run_id[prefix.end() :]
    return run_id
