"""Tells a route who is calling, and refuses the callers whose role does not allow the route.

`AuthMiddleware` finds the caller. Each route then declares the permission that it needs, through `RouteRegistry`.
"""

from dataclasses import dataclass

from fastapi import HTTPException, Request

from playhead.schemas.callers import PERMISSIONS, Caller, Permission

_CALLER = "playhead.caller"


def set_caller(request: Request, caller: Caller) -> None:
    request.scope[_CALLER] = caller


def find_caller(request: Request) -> Caller | None:
    """Return who sent a request, or None if its path needs no login, as `/healthz` does."""
    caller: Caller | None = request.scope.get(_CALLER)
    return caller


def get_caller(request: Request) -> Caller:
    """Return who sent a request to a path that needs a login."""
    caller: Caller = request.scope[_CALLER]
    return caller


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
