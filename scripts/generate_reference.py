"""Generates the pages in docs/reference from the code. `make docs` runs it.

Names, types and defaults come from the running code. Descriptions come from help texts and docstrings, except those of
the SQL columns, which are in sql_views.toml because a released migration cannot be edited.

An argument names another folder to write to.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe
import msgspec
import typer
from msgspec import inspect as types

import playhead
from playhead.cli.checks import Check
from playhead.cli.commands import build_app
from playhead.config.home import Home
from playhead.dashboard.routes.docs import api_operations, build_openapi
from playhead.evals.compare import Estimate
from playhead.evals.comparison import Comparison
from playhead.evals.experiments.estimate import Forecast
from playhead.evals.experiments.file import ExperimentFile
from playhead.evals.experiments.report import ExperimentReport
from playhead.evals.suites.file import SuiteFile
from playhead.evals.suites.runner import SuiteReport
from playhead.evals.why.report import WhyEstimate, WhyReport
from playhead.policy.preview import RoutePreview
from playhead.replay.diff import Diff
from playhead.replay.mocks import Mocks
from playhead.replay.report import ReplayReport
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config
from playhead.schemas.why import FailureGroups
from playhead.store.connection import open_clickhouse
from playhead.store.user_sql import VIEWS, run_query

SCRIPTS = Path(__file__).parent
NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"
MISSING = "(no description)"

TOML_FILES = {
    "playhead.toml": Config,
    "Suite files": SuiteFile,
    "Experiment files": ExperimentFile,
    "Mocks files": Mocks,
}
REPORTS = {
    "playhead replay": ReplayReport,
    "playhead diff": Diff,
    "playhead test": SuiteReport,
    "playhead compare": Comparison,
    "playhead compare --dry-run": Estimate,
    "playhead why RUN": WhyReport,
    "playhead why RUN --dry-run": WhyEstimate,
    "playhead why with filters": FailureGroups,
    "playhead experiment": ExperimentReport,
    "playhead experiment --dry-run": Forecast,
    "playhead route": RoutePreview,
    "Each check of playhead doctor": Check,
}
SIMPLE_TYPES = {
    types.AnyType: "any",
    types.BoolType: "boolean",
    types.DateTimeType: "time",
    types.FloatType: "number",
    types.IntType: "integer",
    types.NoneType: "null",
    types.StrType: "string",
}
MAX_SHOWN_BOUND = 100_000  # larger bounds only guard against overflow

# A page is built as a series of Markdown blocks: headings, paragraphs and tables.
Blocks = Iterator[str]


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else SCRIPTS.parent / "docs" / "reference"
    pages = {
        "commands.md": commands_page(),
        "settings.md": settings_page(),
        "python.md": python_page(),
        "api.md": api_page(),
        "reports.md": reports_page(),
        "sql.md": sql_page(),
    }
    for name, blocks in pages.items():
        text = "\n\n".join([NOTICE, *filter(None, blocks)])
        (folder / name).write_text(text + "\n", "utf-8", newline="\n")


def commands_page() -> Blocks:
    yield "# Commands"
    app: Any = typer.main.get_command(build_app())
    yield format_docstring(app.help)
    yield "`playhead COMMAND --help` prints the same help as this page."
    yield ", ".join(link(name, f"playhead {name}") for name in app.commands)
    for name, command in app.commands.items():
        yield f"## playhead {name}"
        yield from command_section(command)
        for inner_name, inner_command in getattr(command, "commands", {}).items():
            yield f"### playhead {name} {inner_name}"
            yield from command_section(inner_command)


def command_section(command: Any) -> Blocks:
    yield format_docstring(command.help)
    rows = [[format_parameter(parameter), describe_parameter(parameter)] for parameter in command.params]
    if rows:
        yield table(["Argument or option", "Description"], rows)


def format_parameter(parameter: Any) -> str:
    words = [parameter.metavar]
    if parameter.param_type_name == "option":
        words.insert(0, ", ".join(parameter.opts + parameter.secondary_opts))
    usage = " ".join(filter(None, words))
    return f"`{usage}...`" if parameter.nargs == -1 else f"`{usage}`"


def describe_parameter(parameter: Any) -> str:
    description = parameter.help or MISSING
    if parameter.required:
        return f"{description} Required."
    if parameter.default:
        return f"{description} Default: `{parameter.default}`."
    return description


def settings_page() -> Blocks:
    yield "# Settings"
    yield "These are the keys of Playhead's TOML files. [Configuration](../configuration.md) says where settings go."
    yield ", ".join(link(title, title) for title in TOML_FILES)
    for title, struct in TOML_FILES.items():
        yield f"## {title}"
        yield from toml_sections(struct)
    yield "## Built-in upstreams"
    yield table(["Name", "URL"], [[f"`{name}`", f"`{url}`"] for name, url in BUILT_IN_UPSTREAMS.items()])


def toml_sections(root: type) -> Blocks:
    """Describe a file's top-level keys, and then each table in it."""
    structs = find_structs([types.type_info(root)])
    headings = {struct.cls: f"`{toml_header(path)}`" for path, struct in structs}
    for path, struct in structs:
        if path:
            yield f"### {headings[struct.cls]}"
        yield format_docstring(struct.cls.__doc__)
        docs = attribute_docstrings(struct.cls)
        rows = []
        for field in struct.fields:
            kind = format_type(field.type, headings).removesuffix(" or null")  # TOML has no null
            rows.append([f"`{field.encode_name}`", kind, format_default(field), docs.get(field.name, MISSING)])
        yield table(["Key", "Type", "Default", "Description"], rows)


def toml_header(path: str) -> str:
    name = path.replace("[]", "").removeprefix(".")
    return f"[[{name}]]" if path.endswith("[]") else f"[{name}]"


def format_default(field: types.Field) -> str:
    if field.required:
        return "required"
    if field.default in (msgspec.NODEFAULT, None, (), "") or isinstance(field.default, msgspec.Struct):
        return ""
    return f"`{json.dumps(field.default)}`"


def reports_page() -> Blocks:
    yield "# Reports"
    yield (
        "These are the objects that `--report FILE` writes and `--json` prints. `null` means unknown, and rates are "
        "fractions. Commands that read stored runs print the objects of the [JSON API](api.md) instead."
    )
    yield ", ".join(link(title, title) for title in REPORTS)
    yield from json_sections(REPORTS.values(), titles={struct: title for title, struct in REPORTS.items()})


def json_sections(roots: Iterable[type], titles: dict[type, str]) -> Blocks:
    """Describe each object once. Those in `titles` start a section, and the others are named after their class."""
    structs = [struct for _, struct in find_structs(map(types.type_info, roots))]
    headings = {struct.cls: struct.cls.__name__ for struct in structs} | titles
    for struct in structs:
        level = "##" if struct.cls in titles else "###"
        yield f"{level} {headings[struct.cls]}"
        yield format_docstring(struct.cls.__doc__)
        docs = attribute_docstrings(struct.cls)
        rows = [
            [f"`{field.encode_name}`", format_type(field.type, headings), docs.get(field.name, MISSING)]
            for field in struct.fields
        ]
        yield table(["Field", "Type", "Description"], rows)


def api_page() -> Blocks:
    openapi = build_openapi()
    yield "# JSON API"
    yield (
        "The API is on the dashboard's port, and `/api/openapi.json` describes it. [Querying](../sql.md#use-http) has "
        "examples. If the server has a token, send it as `authorization: Bearer TOKEN`."
    )
    yield openapi["info"]["description"]
    yield (
        'An error is `{"error": {"message": "…"}}`, with the status 400, 401, 403, 404 or 413, or 503 while the store '
        "is down. Paths that start with `/_` are private."
    )
    yield "## Stable endpoints"
    yield "Later releases keep these working, and only add parameters and fields."
    bodies: list[type] = []
    unstable = []
    for route in api_operations():
        operation = openapi["paths"][route.path][route.method.lower()]
        endpoint = f"`{route.method} {route.path}`"
        description = format_docstring(f"{operation.get('summary', '')}\n{operation.get('description', '')}")
        parameters = operation.get("parameters", [])
        if not route.stable:
            names = [f"`{parameter['name']}`" for parameter in parameters if parameter["in"] == "query"]
            unstable.append([endpoint, ", ".join(names), description])
            continue
        yield f"### {endpoint}"
        yield description
        for verb, body in (("Takes", route.takes), (f"Responds with {route.status} and", route.returns)):
            if body and issubclass(body, msgspec.Struct):
                bodies.append(body)
                yield f"{verb} {link(body.__name__, body.__name__)}."
        yield table(["Parameter", "Default", "Description"], map(api_parameter_row, parameters))
    yield "## Unstable endpoints"
    yield "These return what a page of the dashboard shows, so their parameters and fields may change with that page."
    yield table(["Endpoint", "Parameters", "Description"], unstable)
    yield "## Objects"
    yield from json_sections(bodies, titles={})


def api_parameter_row(parameter: dict[str, Any]) -> list[str]:
    default = parameter["schema"].get("default", "")
    shown_default = "" if default == "" else f"`{json.dumps(default)}`"
    description = parameter.get("description", MISSING)
    if choices := parameter["schema"].get("enum"):
        description += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
    return [f"`{parameter['name']}`", shown_default, description]


def python_page() -> Blocks:
    yield "# Python"
    yield "These are the only public names in the `playhead` package."
    names = sorted(playhead.__all__, key=lambda name: name[0].isupper())  # functions first
    yield ", ".join(link(name, f"playhead.{name}") for name in names)
    for name in names:
        value = getattr(playhead, name)
        yield f"## playhead.{name}"
        if inspect.isfunction(value):
            yield format_signature(value)
        yield format_docstring(value.__doc__)
        if dataclasses.is_dataclass(value):
            yield from dataclass_members(value)


def dataclass_members(cls: Any) -> Blocks:
    docs = attribute_docstrings(cls)
    rows = [[f"`{field.name}`", docs.get(field.name, MISSING)] for field in dataclasses.fields(cls)]
    yield table(["Attribute", "Description"], rows)
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            yield f"### {cls.__name__}.{name}"
            yield format_signature(method)
            yield format_docstring(method.__doc__)


def format_signature(function: Any) -> str:
    """Show names and defaults only, because the annotations use private aliases."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"`{function.__name__}{inspect.Signature(bare)}`"


def sql_page() -> Blocks:
    yield "# SQL views"
    yield (
        "[Querying](../sql.md) shows how to use these views. Later releases only add columns. Times are UTC. NULL "
        "means unknown, and `sum` skips it. The views include replays and trials."
    )
    described = tomllib.loads((SCRIPTS / "sql_views.toml").read_text("utf-8"))
    for view, columns in read_view_columns().items():
        descriptions = described[view]["columns"]
        if stale := descriptions.keys() - columns.keys():
            sys.exit(f"sql_views.toml describes columns that the view {view} does not have: {sorted(stale)}")
        yield f"## {view}"
        yield described[view]["description"]
        rows = [[f"`{name}`", f"`{kind}`", descriptions.get(name, MISSING)] for name, kind in columns.items()]
        yield table(["Column", "Type", "Description"], rows)


def read_view_columns() -> dict[str, dict[str, str]]:
    """Return the type of each column of each view, as a new store has them."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(open_clickhouse(Home(Path(folder)), Config())) as database,
    ):
        return {view: dict(run_query(database, f"DESCRIBE {view}").rows) for view in VIEWS}


def find_structs(roots: Iterable[types.Type]) -> list[tuple[str, types.StructType]]:
    """List each struct that the roots contain, depth first, with the path at which it first appears."""
    found: dict[type, tuple[str, types.StructType]] = {}

    def visit(kind: types.Type, path: str) -> None:
        match kind:
            case types.StructType() if kind.cls not in found:
                found[kind.cls] = (path, kind)
                for field in kind.fields:
                    visit(field.type, f"{path}.{field.encode_name}")
            case types.UnionType():
                for member in kind.types:
                    visit(member, path)
            case types.CollectionType():
                visit(kind.item_type, f"{path}[]")
            case types.DictType():
                visit(kind.value_type, f"{path}.NAME")

    for root in roots:
        visit(root, "")
    return list(found.values())


def format_type(kind: types.Type, headings: dict[type, str]) -> str:
    """Describe a type in words. A struct becomes a link to its heading."""
    match kind:
        case types.StructType():
            return link(headings[kind.cls], headings[kind.cls])
        case types.UnionType():
            return " or ".join(format_type(member, headings) for member in kind.types)
        case types.CollectionType():
            return f"list of {format_type(kind.item_type, headings)}"
        case types.TupleType():
            return "[" + ", ".join(format_type(item, headings) for item in kind.item_types) + "]"
        case types.DictType():
            return f"map of {format_type(kind.value_type, headings)}"
        case types.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
        case types.EnumType():
            return ", ".join(f"`{member.value}`" for member in kind.cls)
        case types.IntType() | types.FloatType():
            return SIMPLE_TYPES[type(kind)] + format_bounds(kind)
    return SIMPLE_TYPES[type(kind)]


def format_bounds(kind: types.IntType | types.FloatType) -> str:
    bounds = {"≥": kind.ge, ">": kind.gt, "≤": kind.le, "<": kind.lt}
    shown = [f" {sign} {bound:,g}" for sign, bound in bounds.items() if bound is not None and bound <= MAX_SHOWN_BOUND]
    return " and".join(shown)


def attribute_docstrings(cls: type) -> dict[str, str]:
    """Return the string that follows each attribute in the source of a class and its bases."""
    docstrings = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("playhead."):
            continue
        for name, attribute in parse_module(base.__module__)[base.__name__].attributes.items():
            if attribute.docstring:
                docstrings[name] = attribute.docstring.value
    return docstrings


@functools.cache
def parse_module(name: str) -> griffe.Module:
    path = Path(inspect.getfile(sys.modules[name]))
    return griffe.visit(name, path, path.read_text("utf-8"))


def format_docstring(docstring: str | None) -> str:
    """Remove the indentation, and the marker by which a help text keeps its line breaks."""
    return inspect.cleandoc(docstring or "").replace("\b\n", "").strip() or MISSING


def link(text: str, heading: str) -> str:
    """Link to a heading on the same page, with the anchor that GitHub gives it."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Format a Markdown table, or nothing if there are no rows."""
    lines = ["| " + " | ".join(map(format_cell, row)) + " |" for row in rows]
    if not lines:
        return ""
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines])


def format_cell(text: str) -> str:
    """Put text on one line, and keep its paragraphs and list items apart."""
    text = re.sub(r"\s*\n\s*- ", "<br>• ", text).replace("\n\n", "<br>")
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    main()
