"""The settings for single sign-on through a reverse proxy."""

import ipaddress
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from playhead.schemas.projects import is_project_name

ALL_PROJECTS = "*"

_HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]+\Z")]


class SignOnGroup(Struct, frozen=True):
    """What the members of one of your identity provider's groups may do."""

    name: Annotated[str, Meta(min_length=1)]
    """The group's name, exactly as the reverse proxy sends it."""
    role: Literal["view", "admin"]
    """The members' role."""
    project: str
    """The project in which they have that role, or `*` for all projects."""


class SignOnSettings(Struct, frozen=True):
    """Single sign-on: a reverse proxy logs people in, and tells the dashboard who they are.

    The defaults fit oauth2-proxy.
    """

    trusted_proxies: Annotated[tuple[str, ...], Meta(min_length=1)]
    """The addresses or networks from which the reverse proxy connects, such as `10.0.0.5` or `10.0.1.0/24`. Whatever
    connects from there can claim to be anyone. Playhead ignores `X-Forwarded-For`."""
    groups: tuple[SignOnGroup, ...]
    """The groups that may use the dashboard. List a group once for each of its projects."""
    user_header: _HeaderName = "X-Forwarded-Email"
    """The header that names the person. The reverse proxy must remove it from its clients' requests."""
    groups_header: _HeaderName = "X-Forwarded-Groups"
    """The header that lists the person's groups. The reverse proxy must remove it too."""
    groups_separator: Annotated[str, Meta(min_length=1)] = ","
    """What stands between two groups in that header."""
    logout_url: Annotated[str, Meta(pattern=r"^(/|https?://|\Z)")] = "/oauth2/sign_out"
    """Where the dashboard's **Log out** leads. An empty text hides it."""

    def find_problems(self) -> Iterator[str]:
        """Yield a message for each setting that has the right type but a wrong value."""
        for number, text in enumerate(self.trusted_proxies, 1):
            setting = f"sign_on.trusted_proxies[{number}]"
            try:
                network = ipaddress.ip_network(text)
            except ValueError:
                yield f"{setting} is not an IP address or a network. Write it like 10.0.0.5 or 10.0.1.0/24."
                continue
            if network.prefixlen == 0:
                yield f"{setting} would let anyone claim to be an admin. Give the reverse proxy's own address."
        if not self.groups:
            yield "sign_on.groups is empty, so nobody could sign on. Add a [[sign_on.groups]]."
        for number, group in enumerate(self.groups, 1):
            setting = f"sign_on.groups[{number}]"
            if group.project != ALL_PROJECTS and not is_project_name(group.project):
                yield f'{setting}.project cannot be a project\'s name. Use one such as "shop", or "*" for all.'
            if self.groups_separator in group.name:
                yield f"{setting}.name holds the groups_separator, so it would never match. Change one of them."
