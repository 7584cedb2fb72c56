"""Gives each engine its replica's name: the host's for the first, and `HOST/2`, `HOST/3`, … for those beside it."""

import contextlib
import errno
import hashlib
import ipaddress
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from urllib.parse import urlsplit

import psutil
from cachetools import LRUCache

from laggard.agent.source import Source
from laggard.records.groups import grouped
from laggard.records.rows import MAX_LABEL_CHARS, PROXY
from laggard.runtime.config.settings import Settings

LOOK_AGAIN_S = 5  # For the process that listens on a port. Each look reads the host's table of connections.
MAX_ADDRESSES = 256

Engine = list[Source]


def numbered(name: str) -> Iterator[str]:
    """The slash is there because no host's name has one, as it may have `-2`."""
    yield name
    yield from (f"{name}/{number}" for number in count(2))


def is_numbered_from(name: str, first: str) -> bool:
    return name == first or name.startswith(f"{first}/")


class NameClaims:
    """Keeps a name from being given out twice on one host, whichever agent or user asks.

    A claim is a socket that is bound to the name in Linux's abstract namespace, and never listens. It needs no file,
    and the kernel frees it when the last process that holds it ends.
    """

    def __init__(self, kind: str, settings: Settings) -> None:
        """Only names that can meet in one store need to differ. A collector's host can be spelled in many ways."""
        collector = urlsplit(settings.collector_url)
        self._scope = f"{kind} {collector.port or collector.scheme}"
        # The agents of one engine share a name on purpose, so then only this agent's own engines need to differ.
        folder = settings.data_dir.stat()  # Its path may be the same in every container.
        self._own_scope = f"{kind} {folder.st_dev}:{folder.st_ino}"
        self._shared_name = settings.replica
        self.held: dict[str, socket.socket] = {}

    def take(self, name: str) -> bool:
        """False if another process holds it."""
        if name in self.held:
            return True
        shared = bool(self._shared_name) and is_numbered_from(name, self._shared_name)
        hashed = hashlib.sha256(f"{self._own_scope if shared else self._scope} {name}".encode()).hexdigest()
        claim = None
        try:
            claim = socket.socket(socket.AF_UNIX)
            claim.bind(f"\0laggard-{hashed[:32]}")
        except OSError as error:
            if claim:
                claim.close()
            return error.errno != errno.EADDRINUSE
        self.held[name] = claim
        return True

    def keep_only(self, names: Collection[str]) -> None:
        for name in self.held.keys() - names:
            self.held.pop(name).close()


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
        """The replica that a proxy forwards to or a scrape reads.

        If there are several such targets, `among_several` is this one's address, with its path if they share that.
        """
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


def engines_of(sources: Sequence[Source], unplaced: Collection[Source]) -> list[Engine]:
    """Processes are one engine unless two of them do the same job, as two schedulers or two ranks 0 do.

    Where that leaves a choice, a process goes with its nearest relatives. `sources` come oldest first. Those that have
    different names stay apart, unless one is `unplaced`.
    """
    engines = list(grouped(sources, lambda source: "" if has_fixed_name(source) else source.origin.family).values())

    def names(engine: Engine) -> set[str]:
        return {source.process.replica for source in engine if source not in unplaced}

    def share_a_name(one: Engine, other: Engine) -> bool:
        return bool(names(one) & names(other))

    def one_has_no_name(one: Engine, other: Engine) -> bool:
        return not (names(one) and names(other))

    for relatives in _relatives_nearest_first(sources):
        for may_join in (share_a_name, one_has_no_name):
            engines = _joined(engines, relatives, may_join)
    return engines


def has_fixed_name(source: Source) -> bool:
    """An older recorder says too little to be told from another engine's."""
    return bool(source.chosen_replica) or not source.origin.family


def _relatives_nearest_first(sources: Sequence[Source]) -> Iterator[frozenset[Source]]:
    descendants = defaultdict(list)
    for source in sources:
        for ancestor in source.origin.lineage:
            descendants[ancestor].append(source)
    yield from sorted(dict.fromkeys(frozenset(each) for each in descendants.values() if len(each) > 1), key=len)
    yield frozenset(sources)


def _joined(
    engines: list[Engine], relatives: frozenset[Source], may_join: Callable[[Engine, Engine], bool]
) -> list[Engine]:
    """Each engine among the `relatives` joins the oldest that has none of its jobs."""
    kept: list[Engine] = []
    candidates: list[Engine] = []
    for engine in engines:
        if relatives.isdisjoint(engine):
            kept.append(engine)
        elif older := next((each for each in candidates if may_join(each, engine) and _fit(each, engine)), None):
            older.extend(engine)
        else:
            kept.append(engine)
            candidates.append(engine)
    return kept


def _fit(one: Engine, other: Engine) -> bool:
    return not any(_are_of_two_engines(a, b) for a in one for b in other)


def _are_of_two_engines(a: Source, b: Source) -> bool:
    if a.origin.run and b.origin.run and a.origin.run != b.origin.run:
        return True
    if PROXY in (a.process.process, b.process.process):
        return False
    if a.scheduler is not None and a.scheduler == b.scheduler:
        return True
    same_name = a.process.process == b.process.process
    if a.serves and b.serves:  # One engine may have several front ends, each with a name of its own.
        return same_name or a.process.engine != b.process.engine or a.origin.run != b.origin.run
    return same_name and a.process.rank == b.process.rank and None in (a.scheduler, b.scheduler)
