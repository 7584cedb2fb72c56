"""Gives each engine its replica's name: the host's for the first, and `HOST/2`, `HOST/3`, … for those beside it."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Collection
from urllib.parse import urlsplit

import psutil
from cachetools import LRUCache

from laggard.agent.claims import NameClaims, is_numbered_from, numbered
from laggard.agent.engines import Engine, engines_of, has_fixed_name
from laggard.agent.source import Source
from laggard.records.groups import grouped
from laggard.records.rows import MAX_LABEL_CHARS, PROXY

LOOK_AGAIN_S = 5  # For the process that listens on a port. Each look reads the host's table of connections.
MAX_ADDRESSES = 256


class Replicas:
    def __init__(self, default: str = "", host: str = "", agent: str = "", claims: NameClaims | None = None) -> None:
        """`default` is the agent's `--replica`. What `laggard run` starts has a `--replica` of its own, or none."""
        self._default, self._host, self._agent, self._claims = default or host, host, agent, claims
        self._sources: dict[Source, str] = {}  # Oldest first, each with the name that it would have if alone.
        # By address. One that has gone stays, for the calls that then fail.
        self._listeners: LRUCache[str, Source] = LRUCache(MAX_ADDRESSES)
        self._looked_at_s: dict[str, float] = {}

    def arrived(self, source: Source) -> None:
        """A recorder remembers its name, so it keeps it when the agent is started again."""
        source.left_behind = source.origin.left_behind
        default = self._host if source.origin.run else self._default
        first_name = self._sources[source] = source.chosen_replica or default or source.process.replica
        remembered = not has_fixed_name(source) and is_numbered_from(source.origin.named, first_name)
        if _holds_a_name(source):
            source.process.replica = ""
        if remembered:
            source.process.replica = source.origin.named
        self._name_all(unplaced=() if remembered else [source])

    def changed(self, source: Source) -> None:
        """More is known of its job. One that only seemed to be an engine by itself may turn out to be a worker."""
        if source not in self._sources:
            return
        source.left_behind &= not source.serves
        only_a_rank = source.process.rank is not None and source.scheduler is None and not source.serves
        alone = all(each is source or each.process.replica != source.process.replica for each in self._sources)
        self._name_all(unplaced=[source] if only_a_rank and alone else ())

    def left(self, source: Source) -> None:
        """Workers that outlive their server must not keep its name from the server that replaces it."""
        del self._sources[source]
        if source.origin.lineage:
            for other in self._sources:
                other.left_behind |= not other.serves and source.origin.lineage[0] in other.origin.lineage[1:]
        self._name_all(unplaced=())

    def claim_of(self, source: Source) -> socket.socket | None:
        """Its recorder holds the claim too, so that the name stays taken while the agent is away."""
        return self._claims.held.get(source.process.replica) if self._claims and _holds_a_name(source) else None

    def replica_at(self, address: str, among_several: str = "", run: str = "") -> str:
        """The replica that a proxy forwards to or a scrape reads. `among_several` tells it from the others that do."""
        one_of_its_pages = among_several not in ("", address)
        if not one_of_its_pages and (listener := self._listener_at(address)):
            return listener.process.replica
        # No recorded engine is seen to listen there, but one may be behind a gateway, or hidden from the agent.
        engines = [each for each in self._sources if _holds_a_name(each)]
        of_the_run = {each.process.replica for each in engines if run and each.origin.run == run}
        names = of_the_run or {each.process.replica for each in engines if not each.chosen_replica and not run}
        if among_several or len(names) > 1:
            return f"{self._agent}@{among_several or address}"[-MAX_LABEL_CHARS:]
        return names.pop() if names else self._agent

    def name_proxies(self) -> None:
        """For the calls that no engine tells of, such as those that could not reach it."""
        proxies = [each for each in self._sources if each.upstream]
        for proxy in (each for each in proxies if not each.chosen_replica and not _is_named_here(each)):
            among_several = proxy.upstream if any(each.upstream != proxy.upstream for each in proxies) else ""
            name = self.replica_at(proxy.upstream, among_several)
            proxy.changed |= name != proxy.process.replica
            proxy.process.replica = name

    def _listener_at(self, address: str) -> Source | None:
        now_s, known = time.monotonic(), self._listeners.get(address)
        if known not in self._sources and now_s - self._looked_at_s.get(address, float("-inf")) >= LOOK_AGAIN_S:
            self._looked_at_s[address] = now_s
            if found := _listening_at(address, [each for each in self._sources if each.process.process != PROXY]):
                self._listeners[address] = found
        return self._listeners.get(address)

    def _name_all(self, unplaced: Collection[Source]) -> None:
        self._looked_at_s.clear()
        sources = [each for each in self._sources if _holds_a_name(each)]
        by_first_name = grouped(sources, self._sources.__getitem__)
        taken = {name for name, own in by_first_name.items() if any(map(has_fixed_name, own))}
        for first_name, own in by_first_name.items():
            nameless = []
            # Of two that were taken for one, the one that has served under the name keeps it.
            for engine in sorted(engines_of(own, unplaced), key=lambda engine: not any(each.serves for each in engine)):
                if name := self._kept_name(engine, first_name, taken):
                    self._give(engine, name, taken)
                else:
                    nameless.append(engine)
            for engine in nameless:
                free = (name for name in numbered(first_name) if name not in taken and self._take(name))
                self._give(engine, next(free), taken)
        if self._claims:
            self._claims.keep_only(taken)

    @staticmethod
    def _kept_name(engine: Engine, first_name: str, taken: set[str]) -> str:
        if any(map(has_fixed_name, engine)):
            return first_name
        names = (source.process.replica for source in sorted(engine, key=lambda source: not source.serves))
        return next((name for name in names if name and name not in taken), "")

    def _give(self, engine: Engine, name: str, taken: set[str]) -> None:
        taken.add(name)
        self._take(name)  # Its own recorders may hold it already, from an earlier agent.
        for source in engine:
            source.changed |= source.process.replica != name
            source.process.replica = name

    def _take(self, name: str) -> bool:
        return self._claims is None or self._claims.take(name)


def _is_named_here(source: Source) -> bool:
    """A proxy is no engine, but that of `laggard run` stands for one, even one that loads no recorder."""
    return not source.process.recording and (source.process.process != PROXY or bool(source.origin.run))


def _holds_a_name(source: Source) -> bool:
    return _is_named_here(source) and not source.left_behind


def _listening_at(address: str, sources: list[Source]) -> Source | None:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return None
    if not sources or not _is_this_host(host):
        return None
    for source in sorted(sources, key=lambda each: not each.serves):
        with contextlib.suppress(psutil.Error):
            connections = psutil.Process(source.process.pid).net_connections("tcp") if source.process.pid else []
            if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in connections):
                return source
    return None


def _is_this_host(host: str) -> bool:
    """No name is looked up, which could keep the agent waiting."""
    if host in ("localhost", socket.gethostname().lower()):
        return True
    with contextlib.suppress(ValueError):
        if (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified:
            return True
    return any(each.address == host for addresses in psutil.net_if_addrs().values() for each in addresses)
