"""Turns statements for one node into those for a cluster.

There each table is a Distributed one, in front of a Replicated `NAME_local` on every node. All rows of a run are on one
shard, so that a row still replaces its earlier version.
"""

import re
from dataclasses import dataclass

_SHARDED_BY = {"runs": "id", "versions": "id", "migrations": "number", "news": "writer"}  # and any other by its run
_CREATE = re.compile(r"\s*CREATE TABLE IF NOT EXISTS (\w+) (.*)\bENGINE = (\w*MergeTree)(?:\((\w+)\))?(.*)", re.DOTALL)
_ALTER = re.compile(r"\s*ALTER TABLE (\w+)\s(.*)", re.DOTALL)
_VIEW = re.compile(r"\s*(CREATE (?:OR REPLACE VIEW|VIEW IF NOT EXISTS) \w+)\s(.*)", re.DOTALL)


@dataclass(frozen=True)
class Topology:
    cluster: str | None = None
    database: str = "default"

    @property
    def everywhere(self) -> str:
        return f" ON CLUSTER '{self.cluster}'" if self.cluster else ""

    def rows_of(self, table: str) -> str:
        """What ALTER TABLE names, to remove rows."""
        return f"{table}_local{self.everywhere}" if self.cluster else table

    def statements(self, sql: str) -> list[str]:
        if not self.cluster or sql.lstrip().startswith("INSERT"):
            return [sql]
        if created := _CREATE.fullmatch(sql):
            return self._tables(*created.groups())
        if altered := _ALTER.fullmatch(sql):
            table, changes = altered.groups()
            names = [self.rows_of(table), *[table + self.everywhere] * bool(re.match(r"\s*\w+ COLUMN\b", changes))]
            return [f"ALTER TABLE {name} {changes}" for name in names]
        if view := _VIEW.fullmatch(sql):
            return [f"{view[1]}{self.everywhere} {view[2]}"]
        raise ValueError(f"this statement has no form for a cluster: {sql[:80]}")

    def _tables(self, table: str, columns: str, engine: str, version: str | None, rest: str) -> list[str]:
        replica = [f"'/clickhouse/tables/{{shard}}/{{database}}/{table}'", "'{replica}'", *filter(None, [version])]
        key = _SHARDED_BY.get(table, "run")
        spread = f"'{self.cluster}', {literal(self.database)}, {table}_local, cityHash64({key})"
        local = f"{columns}ENGINE = Replicated{engine}({', '.join(replica)}){rest}"
        return [
            f"CREATE TABLE IF NOT EXISTS {self.rows_of(table)} {local}",
            f"CREATE TABLE IF NOT EXISTS {table}{self.everywhere} AS {table}_local ENGINE = Distributed({spread})",
        ]


def literal(text: str) -> str:
    """For a statement that takes no parameters. No character means anything in hex."""
    return f"x'{text.encode('utf-8', 'surrogatepass').hex()}'"


def identifier(name: str) -> str:
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
