"""The agent's loop."""

import contextlib
import gc
import hashlib
import logging
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from weakref import WeakKeyDictionary

import psutil

from laggard.agent.clock import Clock
from laggard.agent.devices import Devices
from laggard.agent.export.exporter import Exporter
from laggard.agent.host import ProcessProbe, Rivals, cgroup_throttled_ns
from laggard.agent.join import Join
from laggard.agent.listener import Listener
from laggard.agent.replicas import NameClaims, Replicas, numbered
from laggard.agent.rest import Rest
from laggard.agent.scrape import Scraper
from laggard.agent.shipper import Shipper
from laggard.agent.source import RequestCounter, Source
from laggard.agent.spool import Spool
from laggard.agent.spool.shifting import shifted
from laggard.agent.traces import TracePicker
from laggard.records import wire
from laggard.records.cleaning import clean_records, clean_rows
from laggard.records.outcomes import Losses
from laggard.records.rows import PROXY, AgentStatus, Process, Records
from laggard.records.times import DESCRIBED_EVERY
from laggard.runtime.client import client_for
from laggard.runtime.config.settings import Settings
from laggard.runtime.folders import RECORDING_OFF, locked

HEARTBEAT_NS = 1_000_000_000
REPEAT_PROCESSES_EVERY = DESCRIBED_EVERY // HEARTBEAT_NS  # Heartbeats.
MAX_BATCH_ROWS = 20_000
STOP_WAIT_S = 8
YOUNG_OBJECTS = 20_000  # Rows have no cycles, so collecting them every 700 objects frees nothing.

log = logging.getLogger(__name__)


def run_agent(settings: Settings, stop: threading.Event, ready: Callable[[], None]) -> None:
    with locked(settings.data_dir, "agent"):
        agent = Agent(settings)
        log.info("listening on %s, shipping to %s", settings.socket_path, client_for(settings).url)
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        ready()
        agent.run(stop)


class Agent:
    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self._settings, self._clock, self._host = settings, clock or Clock(), socket.gethostname()
        self._off_file = settings.data_dir / RECORDING_OFF
        self._on = not self._off_file.exists()
        self._traces = TracePicker(settings.trace_sample, settings.trace_kb_per_s)
        self._spool = Spool(settings.data_dir / "spool", int(settings.spool_mb * 1e6))
        self._agent_claims, self._engine_claims = NameClaims("agent", settings), NameClaims("engine", settings)
        self._name = settings.replica or next(filter(self._agent_claims.take, numbered(self._host)))
        self._replicas = Replicas(settings.replica, self._host, self._name, self._engine_claims)
        counter = RequestCounter(self._spool.tallies)
        self._join = Join(self._clock, self._traces, settings.labels, counter, self._replicas)
        self._probes: WeakKeyDictionary[Source, ProcessProbe | None] = WeakKeyDictionary()
        self._listener = Listener(settings.socket_path, self._join, self._new_process, self._switch)
        self._shipper = Shipper(self._spool, client_for(settings, timeout_s=30), self._clock)
        self._gpus = Devices(settings, self._host, self._clock.steady_ns)
        replica_at = partial(self._replicas.replica_at, run=os.environ.get(wire.RUN_ENV, ""))
        self._scraper = Scraper(settings.scrape, settings.scrape_hz, replica_at, self._host, self._clock.steady_ns)
        self._exporter = Exporter(settings.collector_url, settings)
        self._rivals, self._rest = Rivals(), Rest()
        self._heartbeats = self._last_heartbeat_ns = 0
        self._spool_name = hashlib.sha256(bytes(settings.data_dir.resolve())).hexdigest()[:8]
        for line in self._spool.not_visible():
            log.warning("%s", line)

    def run(self, stop: threading.Event) -> None:
        self._gpus.start()
        self._scraper.start()
        self._exporter.start()
        now = self._clock.monotonic_ns
        sample_ns = int(1e9 / (self._settings.host_hz or 1))
        # Recorders get a heartbeat's time to hand over what they hold, and at the start to connect again.
        next_sample = self._last_heartbeat_ns = now()
        next_heartbeat = now() + HEARTBEAT_NS
        try:
            while not stop.is_set():
                self._listener.poll(min(0.1, max(0, min(next_sample, next_heartbeat) - now()) / 1e9))
                if now() >= next_sample:
                    next_sample = max(next_sample + sample_ns, now())
                    if self._on and self._settings.host_hz:
                        self._sample_host()
                if now() >= next_heartbeat:
                    next_heartbeat = now() + HEARTBEAT_NS
                    self._heartbeat()
                elif len(self._join.records) >= MAX_BATCH_ROWS:
                    self._join.settle()
                    self._spool_batch()
            deadline = now() + HEARTBEAT_NS
            while self._listener.poll(0) and now() < deadline:
                pass
            self._join.settle(everything=True)
            self._spool_batch()
            self._listener.acknowledge(self._spool.tallies, everything=True)
            self._exporter.stop()
            self._heartbeat(last=True)  # With the count of what could not be exported.
        finally:
            self._listener.close()
            self._gpus.stop()
            self._scraper.stop()
            self._join.endings.close()
            self._agent_claims.keep_only(())
            self._engine_claims.keep_only(())
        if not self._shipper.stop(STOP_WAIT_S):
            log.warning("some batches stay in the spool; they are sent when the agent next starts")

    def _new_process(self, pid: int) -> Process:
        return Process(self._clock.steady_ns(), "", self._name, self._host, pid or None)

    def _switch(self, on: bool | None) -> bool:
        if on is not None and on != self._on:
            self._on = on
            self._rest.interrupt()
            with contextlib.suppress(OSError):
                self._off_file.unlink() if on else self._off_file.touch()
            if not on:
                self._join.switched_off()
        return self._on

    def _probe(self, source: Source) -> ProcessProbe | None:
        if source not in self._probes:
            self._probes[source] = None
            # A played-back recording brings its own samples; its pid is the player's.
            if source.process.pid and not source.process.recording:
                with contextlib.suppress(psutil.Error):
                    probe = self._probes[source] = ProcessProbe(source.process.pid)
                    probe.started_ns += self._clock.first_offset_ns - self._clock.host_offset_ns  # Onto `steady_ns`.
        return self._probes[source]

    def _sample_host(self) -> None:
        throttled_ns = cache(cgroup_throttled_ns)  # An engine's processes share their cgroups.
        for source in self._join.sources:
            if source.process.process == PROXY or not (probe := self._probe(source)):
                continue
            if sample := probe.sample(self._clock.now_ns(), source.process, throttled_ns):
                if probe.starved and sample.pid:
                    own = (each.process for each in self._join.sources if each.process.replica == sample.replica)
                    roles = {each.pid: each.process for each in own if each.process != PROXY}
                    sample.rival = self._rivals.of(sample.pid, roles)
                self._join.records.host.append(sample)

    def _heartbeat(self, last: bool = False) -> None:
        join, clock, number = self._join, self._clock, self._heartbeats
        self._heartbeats, repeat = number + 1, number % REPEAT_PROCESSES_EVERY == 0
        self._adjust_clock()
        self._replicas.name_proxies()
        join.settle(everything=last)
        if repeat:
            join.forget_unclaimed()
        steady = Records()  # Rows whose times are those of `steady_ns`.
        steady.gpus, steady.gpu_events = self._gpus.drain([source.process for source in join.sources])
        self._scraper.drain_into(steady, list(steady.gpus))
        now = clock.monotonic_ns()
        ended = join.endings.take_ended(now, last)
        for source in dict.fromkeys((*join.sources, *join.departed, *ended)):
            self._complete(source)
            if source.changed or source in ended:
                self._rest.interrupt()
            if source.changed or repeat or source in ended:
                source.changed = False
                row = replace(source.process, t_ns=now + clock.first_offset_ns, ended=ended.get(source, ""))
                steady.processes.append(row)
        join.departed.clear()
        for name, rows in shifted(steady, clock.offset_ns - clock.first_offset_ns).tables():
            getattr(join.records, name).extend(rows)
        self._gpus.drop_others(join.records)
        running, join.records.running = join.running(now)
        status = AgentStatus(now + clock.offset_ns, self._name, self._on, running, self._spool.bytes, self._unseen())
        status.host, status.host_ns = self._host, now + clock.host_offset_ns
        if last and any(source.process.process != PROXY for source in join.sources):
            status.not_visible.append(f"The agent {self._name} was stopped while an engine ran, which went unrecorded.")
        status.spool, status.stopping = self._spool_name, last
        status.sent_until_ns, status.proxy_open_ns = join.progress(now if last else self._last_heartbeat_ns)
        self._last_heartbeat_ns = now
        join.records.agents.append(status)
        if last or join.losses.records:
            self._rest.interrupt()
        self._rest.note(join.records)
        if not self._rest.holds_all(number):
            self._spool_batch(self._rest.has_begun, self._rest.holds_host(number))
            self._listener.acknowledge(self._spool.tallies, everything=last)

    def _adjust_clock(self) -> None:
        """All rows of a batch are on one clock, so that the spool can move them together."""
        moved_ns = self._clock.adjust()
        self._join.records = shifted(self._join.records, moved_ns)
        if moved_ns and (ahead_s := (self._clock.host_offset_ns - self._clock.offset_ns) / 1e9):
            log.warning("this host's clock is %+.1f s from the collector's, whose time the rows now carry", ahead_s)

    def _complete(self, source: Source) -> None:
        """Adds what a process cannot say of itself."""
        process, probe = source.process, self._probe(source)
        process.started_ns = probe.started_ns if probe else process.started_ns
        gpu = self._gpus.gpu_of(process)
        source.changed |= gpu != process.gpu
        process.gpu = gpu

    def _unseen(self) -> list[str]:
        unseen = self._scraper.not_visible(self._gpus.not_visible())
        unseen += self._exporter.not_visible() + self._spool.not_visible()
        if any(not self._probe(source) and not source.process.recording for source in self._join.sources):
            unseen.append("Engine processes are hidden from the agent. In a pod, set shareProcessNamespace: true.")
        return unseen

    def _spool_batch(self, resting: bool = False, hold_host: bool = False) -> None:
        records, self._join.records = self._join.records, Records()
        if hold_host:
            self._join.records.host, records.host = records.host, []
        losses, self._join.losses = self._join.losses, Losses()
        losses.add("traces", "", self._traces.over_budget)
        self._traces.over_budget = 0
        losses.add("gpu_probes", "", self._gpus.take_dropped())
        losses.add("scrapes", "", self._scraper.take_dropped())
        clean_records(records)
        self._exporter.take(records)
        losses.add("otlp_out", "", self._exporter.take_dropped())
        now_ns = self._clock.now_ns()
        records.drops = losses.rows(now_ns)
        clean_rows(records.drops)
        if records:
            self._spool.add(records, self._join.tallies(), now_ns, self._clock.setting, may_wait=resting)
            self._shipper.wake()
