"""The routes for the versions of prompts and of routing policies."""

from typing import Annotated

from fastapi import Path, Query
from msgspec import Struct

from playhead.dashboard.routing import AppServices, RouteRegistry, ScopeQuery
from playhead.schemas.events import PolicyUse
from playhead.schemas.stats import (
    Version,
    VersionDetail,
)
from playhead.store.read import get_policy, list_policies
from playhead.store.versions import get_version, list_versions

routes = RouteRegistry("Versions")


class PolicyList(Struct, frozen=True):
    """A list of routing policies."""

    policies: list[PolicyUse]
    """The policies, newest first."""


class VersionList(Struct, frozen=True):
    """A list of prompt versions."""

    versions: list[Version]
    """The versions, newest first."""


@routes.page("/versions", "versions.html", stable=True)
def versions(
    services: AppServices,
    scope: ScopeQuery,
    module: Annotated[str, Query(description="Only versions that this module used.")] = "",
    limit: Annotated[int, Query(description="Return at most this many versions, up to 200.")] = 50,
) -> VersionList:
    """List the versions of system prompts and tools, newest first."""
    return VersionList(list_versions(services.database(), module, limit, scope=scope))


@routes.page("/versions/{id}", "version.html", stable=True)
def version(
    services: AppServices, scope: ScopeQuery, id: Annotated[str, Path(description="A prompt version's id.")]
) -> VersionDetail:
    """Get a prompt version, with its text and its diff from the previous version."""
    return get_version(services.database(), id, scope)


@routes.get("/api/policies")
def policies(services: AppServices) -> PolicyList:
    """List the routing policies that recorded calls used, newest first."""
    return PolicyList(list_policies(services.database()))


@routes.page("/policies/{id}", "policy.html", stable=True)
def policy(services: AppServices, id: Annotated[str, Path(description="A routing policy's id.")]) -> PolicyUse:
    """Get a routing policy, with its text."""
    return get_policy(services.database(), id)
