"""Tells a route who is calling, and refuses the callers whose role does not allow the route.

`AuthMiddleware` finds the caller. Each route then declares the permission that it needs, through `RouteRegistry`.
"""

import enum
from dataclasses import dataclass

from fastapi import HTTPException, Request

from playhead.schemas.callers import PERMISSIONS, Caller, Permission

_IDENTITY = "playhead.identity"


class Credential(enum.Enum):
    """How a caller has shown who they are."""

    NONE = enum.auto()  # the server asks for none
    BEARER = enum.auto()
    LOGIN = enum.auto()
    SIGN_ON = enum.auto()


@dataclass(frozen=True)
class Identity:
    """Who sent a request, and how Playhead knows."""

    caller: Caller
    credential: Credential
    choices: tuple[Caller, ...] = ()
    """For single sign-on, the same person in each project that they can switch to."""

    @property
    def is_from_cookie(self) -> bool:
        """Whether a browser attaches the credential by itself. A reverse proxy knows its users by a cookie too."""
        return self.credential in (Credential.LOGIN, Credential.SIGN_ON)


def set_identity(request: Request, identity: Identity) -> None:
    request.scope[_IDENTITY] = identity


def find_identity(request: Request) -> Identity | None:
    """Return who sent a request, or None if its path needs no login, as `/healthz` does."""
    identity: Identity | None = request.scope.get(_IDENTITY)
    return identity


def find_caller(request: Request) -> Caller | None:
    """Return the caller of a request, or None if its path needs no login."""
    identity = find_identity(request)
    return identity.caller if identity else None


def get_caller(request: Request) -> Caller:
    """Return the caller of a request to a path that needs a login."""
    identity: Identity = request.scope[_IDENTITY]
    return identity.caller


def check_permission(caller: Caller, permission: Permission) -> None:
    """Refuse a request with status 403, unless the caller's role has this permission."""
    if caller.may(permission):
        return
    roles = " or ".join(role for role, permissions in PERMISSIONS.items() if permission in permissions)
    raise HTTPException(
        403,
        f"the role of '{caller.name}' is {caller.role}, which may not {permission.value}. "
        f"Ask an admin for the role {roles}.",
    )


def default_permission(method: str) -> Permission:
    """Return what a route needs if it declares nothing. Only admins can use a new route that changes something."""
    if method == "GET":
        return Permission.READ
    return Permission.MANAGE


@dataclass(frozen=True)
class PermissionCheck:
    """The first dependency of a route, so that a refusal comes before the body is read."""

    permission: Permission

    async def __call__(self, request: Request) -> None:
        if caller := find_caller(request):
            check_permission(caller, self.permission)
