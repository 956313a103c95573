"""Sets up the guards for one offline replay, and collects what they have blocked."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from playhead.replay.offline.gateway import Gateway
from playhead.replay.offline.preload.playhead_network_guard import NetworkPolicy, is_loopback, with_preloads

_DIRECT = "localhost,127.0.0.1,::1"
_LONGEST_LOG = 2**20


class OfflineNetwork:
    def __init__(self, policy: NetworkPolicy, gateway: Gateway) -> None:
        self.policy = policy
        self._gateway = gateway
        self._blocked: list[str] = []

    def blocked_hosts(self) -> list[str]:
        """So far, each once. It still knows them once the replay has ended."""
        with contextlib.suppress(OSError), Path(self.policy.log).open(encoding="utf-8", errors="replace") as file:
            self._blocked = [line[:300] for line in dict.fromkeys(file.read(_LONGEST_LOG).splitlines())]
        return self._blocked

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Those that make a command load a guard, or else send its requests to the gateway."""
        gateway = self._gateway
        proxies = {f"{scheme}_proxy": gateway.url_for(scheme) for scheme in ("http", "https", "all")}
        proxies["no_proxy"] = _DIRECT
        java = [f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={gateway.port}" for scheme in ("http", "https")]
        options = {name: environment[name] for name in ("PYTHONPATH", "NODE_OPTIONS") if name in environment}
        return {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            **with_preloads(options),
            "PLAYHEAD_OFFLINE": self.policy.as_json(),
            "JAVA_TOOL_OPTIONS": " ".join([environment.get("JAVA_TOOL_OPTIONS", ""), *java]).strip(),
        }


@contextlib.contextmanager
def offline_network(gateway: Gateway, allowed: Sequence[str], closed_ports: Iterable[int]) -> Iterator[OfflineNetwork]:
    """`allowed` are hosts as --allow-network takes them."""
    places = [urlsplit(f"//{host}") for host in allowed]
    with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
        hosts = [(place.hostname or "", place.port) for place in places]
        policy = NetworkPolicy(hosts, sorted(set(closed_ports) - {gateway.port}), str(Path(folder, "blocked")))
        network = OfflineNetwork(policy, gateway)
        gateway.policy = policy
        try:
            yield network
        finally:
            gateway.policy = None
            network.blocked_hosts()


def loopback_ports(urls: Iterable[str]) -> set[int]:
    ports = set()
    for url in urls:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            if parts.hostname and is_loopback(parts.hostname):
                ports.add(parts.port or (443 if parts.scheme == "https" else 80))
    return ports
