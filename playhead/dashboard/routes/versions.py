"""The routes for the versions of prompts and of routing policies."""

from typing import Annotated

from fastapi import Path, Query
from msgspec import Struct

from playhead.dashboard.routes.filters import FigureScope
from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.schemas.events import PolicyUse
from playhead.schemas.versions import VersionDetail, VersionList
from playhead.store.read import get_policy, list_policies
from playhead.store.versions import get_version, get_version_page

routes = RouteRegistry("Versions")


class PolicyList(Struct, frozen=True):
    """A list of routing policies."""

    policies: list[PolicyUse]
    """The policies, newest first."""


@routes.page("/versions", "versions.html", stable=True)
def versions(
    services: AppServices,
    scope: FigureScope,
    module: Annotated[str, Query(description="Only versions that this module used.")] = "",
    limit: Annotated[int, Query(description="Return at most this many versions, up to 200.")] = 50,
    cursor: Annotated[str, Query(description="The `next` of an earlier response, to get the following page.")] = "",
) -> VersionList:
    """List the versions of system prompts and tools, newest first, each with how it did against the previous one.

    A prompt that was only tried in a replay or an experiment, or used by a judge, is not listed.
    """
    return get_version_page(services.database(), module, limit, scope, cursor)


@routes.page("/versions/{id}", "version.html", stable=True)
def version(
    services: AppServices, scope: FigureScope, id: Annotated[str, Path(description="A prompt version's id.")]
) -> VersionDetail:
    """Get a prompt version, with its text, and its diff and figures against the previous version."""
    return get_version(services.database(), id, scope)


@routes.get("/api/policies")
def policies(services: AppServices) -> PolicyList:
    """List the routing policies that recorded calls used, newest first."""
    return PolicyList(list_policies(services.database()))


@routes.page("/policies/{id}", "policy.html", stable=True)
def policy(services: AppServices, id: Annotated[str, Path(description="A routing policy's id.")]) -> PolicyUse:
    """Get a routing policy, with its text."""
    return get_policy(services.database(), id)
