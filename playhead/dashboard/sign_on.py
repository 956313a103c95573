"""Reads who a person is from the headers of a trusted reverse proxy, and gives them the roles of their groups."""

import ipaddress
from collections.abc import Collection

from fastapi import HTTPException
from starlette.datastructures import Headers

from playhead.schemas.callers import OWNER, Caller, Role
from playhead.schemas.sign_on import ALL_PROJECTS, SignOnSettings

_MAX_NAME_LENGTH = 254  # that of the longest email address
_MAX_GROUPS_SHOWN = 10


def is_trusted_proxy(settings: SignOnSettings, peer: str) -> bool:
    """Return whether the other end of a connection is the reverse proxy. No header has a say in this."""
    try:
        address = ipaddress.ip_address(peer)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return any(address in ipaddress.ip_network(network) for network in settings.trusted_proxies)


def read_callers(settings: SignOnSettings, headers: Headers) -> list[Caller]:
    """Return the person as a caller in each project that their groups give them. The first is the default.

    Refuses the request with status 403 if they have none.
    """
    name = _read_name(settings, headers)
    groups = _read_groups(settings, headers)
    roles = _find_roles(settings, groups)
    if not roles:
        raise HTTPException(403, _explain_missing_role(settings, name, groups))

    callers = []
    if ALL_PROJECTS in roles:
        callers.append(Caller(name, roles.pop(ALL_PROJECTS), project=None))
        if callers[0].role == "admin":
            return callers
    return callers + [Caller(name, role, project) for project, role in roles.items()]


def _read_name(settings: SignOnSettings, headers: Headers) -> str:
    names = [_decode(value) for value in headers.getlist(settings.user_header)]
    if len(names) > 1:
        raise HTTPException(
            403, f"the header {settings.user_header} came twice. The reverse proxy must replace it, not add to it."
        )
    name = names[0]
    if name == OWNER.name or len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise HTTPException(
            403, f"{settings.user_header} has a name that Playhead cannot use. Set sign_on.user_header to an email."
        )
    return name


def _read_groups(settings: SignOnSettings, headers: Headers) -> set[str]:
    groups: set[str] = set()
    for value in headers.getlist(settings.groups_header):
        groups.update(group.strip() for group in _decode(value).split(settings.groups_separator))
    return groups - {""}


def _decode(value: str) -> str:
    """Read a header as UTF-8, which is what reverse proxies send. Starlette has read it as Latin-1."""
    return value.encode("latin-1").decode("utf-8", "replace").strip()


def _find_roles(settings: SignOnSettings, groups: Collection[str]) -> dict[str, Role]:
    """Return the highest role that these groups have in each project, in the order of the settings."""
    roles: dict[str, Role] = {}
    for group in settings.groups:
        if group.name in groups and roles.get(group.project) != "admin":
            roles[group.project] = group.role
    return roles


def _explain_missing_role(settings: SignOnSettings, name: str, groups: Collection[str]) -> str:
    if not groups:
        return (
            f"you are signed on as {name}, but the reverse proxy sent no groups in {settings.groups_header}. "
            "Ask an admin to add you to a group, or to have the proxy pass groups on."
        )
    shown = ", ".join(group[:100] for group in sorted(groups)[:_MAX_GROUPS_SHOWN])
    return (
        f"you are signed on as {name}, but none of your groups ({shown}) has a role in Playhead. "
        "Ask an admin to add one under [[sign_on.groups]] in the settings."
    )
