"""Fires when work waits on a replica, or on one of its data-parallel engines, and nothing advances.

All times are on the scheduler's clock, so neither clock skew nor a late agent looks like a hang. The rule is silent for
an idle or paused engine, for a prefill or call whose length is usual for it, while recording is off, and during a cold
start.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from laggard.alerts.judgements import LANDING_NS, Judgement, Labels, Moment, Recovery, Rule, Trouble
from laggard.alerts.rules.suspects import UNKNOWN, Suspect, engine_count, handed_ns, live_engines, suspects
from laggard.diagnosis.causes.cold_start import FIRST_STEPS
from laggard.records.alerts import Alert
from laggard.records.engines import SCHEDULER
from laggard.records.rows import Gauge, Request
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE, PROCESS_SILENT, SECOND
from laggard.runtime.units import lasting, several
from laggard.store.queries.alerts import ReplicaHistory, ReplicaState, quiet_replicas, replica_state
from laggard.store.queries.alerts_engines import Scheduler, schedulers
from laggard.store.queries.progress import Agent, Progress, agents, is_heard

NAME = "EngineHung"
PATIENCE_NS, GAUGES_PATIENCE_NS = 15 * SECOND, 20 * SECOND
COLD_PATIENCE_NS, MAX_PATIENCE_NS = 5 * MINUTE, 10 * MINUTE
QUIET_NS = PATIENCE_NS - 2 * SECOND  # Then it is worth a closer look.
TIMES_USUAL = 3
MIN_CALLS = 3  # Seen from outside the engine, one or two may only be long.
FRESH_NS = 45 * SECOND
HISTORY_NS = HOUR
MAX_BEAT_GAP_NS = 5 * SECOND  # After a longer one, the agent may not yet have read what happened meanwhile.
MAX_LOOKED_AT = 20
_RESTART = "Take the replica out of service, save its stacks (py-spy dump), and restart it."


class _Stall(NamedTuple):
    time: TimeRange
    words: str
    culprit: str = ""
    advice: str = _RESTART


def _judge(moment: Moment) -> Iterator[Judgement]:
    most_lag_ns = _lag_ns(moment, [agent for agent in moment.ask(agents, PROCESS_SILENT) if not agent.stopping])
    quiet = moment.ask(quiet_replicas, moment.last(FRESH_NS + most_lag_ns), QUIET_NS)
    for replica in dict.fromkeys([*(alert.labels["replica"] for alert in moment.open), *quiet[:MAX_LOOKED_AT]]):
        yield from _judge_replica(moment, replica)


def _judge_replica(moment: Moment, replica: str) -> Iterator[Judgement]:
    state, labels = moment.ask(replica_state, moment.last(HISTORY_NS), replica), {"replica": replica}
    advanced_ns, incident, sources = _advanced_ns(state), moment.incident(labels), moment.progress(replica)
    fresh_from_ns = moment.now_ns - FRESH_NS - _lag_ns(moment, sources)
    # Beside a stopped process, other engines step on.
    stopped = _current(_stopped(state), fresh_from_ns, advanced_ns - MAX_BEAT_GAP_NS * (engine_count(state) > 1))
    of_engines = list(_judge_engines(moment, replica, state, sources, fresh_from_ns))
    # One hang has one alert, and a stopped process is about to get its own.
    is_told = incident or any(each.until_ns > fresh_from_ns for each in state.stopped)
    yield from (each for each in of_engines if not is_told or moment.incident(each.labels))
    stalls = [_current(find(state), fresh_from_ns, advanced_ns) for find in (_open_calls, _frozen_gauges)]
    is_named = any(isinstance(each, Trouble) for each in of_engines)
    if stall := stopped or (None if is_named else next(filter(None, stalls), None)):
        yield _trouble(labels, f"Replica {replica}", stall, state.waiting)
    elif incident and advanced_ns > incident.starts_ns - LANDING_NS:
        yield Recovery(labels, "Only some of its engines advance." if is_named else "It advances again.")


def _current(stall: _Stall | None, *after_ns: int) -> _Stall | None:
    return stall if stall and stall.time.end_ns > max(after_ns) else None


def _judge_engines(
    moment: Moment, replica: str, state: ReplicaState, sources: list[Progress], fresh_from_ns: int
) -> Iterator[Judgement]:
    own = [alert for alert in moment.open if alert.labels["replica"] == replica]
    incidents = {alert.labels["engine"]: alert for alert in own if "engine" in alert.labels}
    if state.history.last_step is None or not (state.waiting or incidents):
        return
    # An engine on another host is not quiet because its agent is behind.
    sent_ns = [each.until_ns for each in sources if each.kind == "agent" and each.gone_by_ns is None]
    until_ns = min([state.waiting_ns[-1] if state.waiting else moment.now_ns, *sent_ns])
    found = moment.ask(schedulers, moment.last(HISTORY_NS), replica, until_ns - QUIET_NS)
    engines = live_engines(found, state.processes)
    for suspect in suspects(state, engines, until_ns - QUIET_NS) if state.waiting else []:
        if stall := _current(_engine_stall(state, engines, suspect, until_ns), fresh_from_ns):
            name = suspect.names[0] if len(suspect.names) == 1 else UNKNOWN
            # It stays one incident as more or less is known of which engine it is.
            name = next((each for each in (*suspect.names, UNKNOWN) if incidents.pop(each, None)), name)
            subject = f"In replica {replica}, {stall.culprit}"
            yield _trouble({"replica": replica, "engine": name}, subject, stall, suspect.requests)
    for name, incident in incidents.items():
        if _has_recovered(state, engines, name, incident):
            yield Recovery(incident.labels, "It advances again.")


def _engine_stall(state: ReplicaState, engines: dict[str, Scheduler], suspect: Suspect, until_ns: int) -> _Stall | None:
    time = TimeRange(max(suspect.from_ns, _watched_from_ns(state)), until_ns + 1)
    patience_ns = _patience_ns(PATIENCE_NS, _usual_step_ms(state, time), suspect.is_cold)
    # Engines in lockstep stop together, and then one that holds requests may only be waiting for another.
    others_go_on = any(each.stepped_ns > time.start_ns + patience_ns / 2 for each in engines.values())
    if time.end_ns - time.start_ns < patience_ns or not others_go_on:
        return None
    culprit = "one of the engines" if UNKNOWN in suspect.names else f"the engine of {' or of '.join(suspect.names)}"
    return _Stall(time, f"it holds {several(suspect.holds, 'request')} and takes no step, while others do", culprit)


def _has_recovered(state: ReplicaState, engines: dict[str, Scheduler], name: str, incident: Alert) -> bool:
    stepping = [each for each, engine in engines.items() if engine.stepped_ns > incident.starts_ns - LANDING_NS]
    if name in engines:
        return name in stepping
    if name == UNKNOWN and len(stepping) >= max(len(engines), engine_count(state)):
        return True
    started_ns = state.history.started_ns or 0
    return (incident.seen_from_ns or 0) < started_ns < _advanced_ns(state)


def _lag_ns(moment: Moment, sources: Sequence[Agent | Progress]) -> int:
    """How old the latest data is, for the agent that is furthest behind among those that still report."""
    lags_ns = [moment.now_ns - each.until_ns for each in sources if is_heard(each)]
    return min(max([0, *lags_ns]), HISTORY_NS // 2)


def _advanced_ns(state: ReplicaState) -> int:
    """When the replica last got any work done."""
    history = state.history
    firsts = (request.first_chunk_ns or request.first_token_ns for request in state.waiting)
    changes = (after.t_ns for before, after in pairwise(state.gauges) if _work_done(before) != _work_done(after))
    return max(filter(None, [history.stepped_ns, history.completed_ns, *firsts, *changes]), default=0)


def _work_done(gauge: Gauge) -> tuple[object, ...]:
    return gauge.running, gauge.kv_usage, gauge.preemptions_total, gauge.prefix_queries_total


def _stopped(state: ReplicaState) -> _Stall | None:
    """This needs no waiting request, since a stopped front end cannot report the requests that wait for it."""
    latest_ns = max((each.until_ns for each in state.stopped), default=0)
    stopped = [each for each in state.stopped if each.until_ns - max(each.from_ns, state.resumed_ns) >= PATIENCE_NS]
    if not (stopped := [each for each in stopped if latest_ns - each.until_ns <= MAX_BEAT_GAP_NS]):
        return None
    alike = SCHEDULER if engine_count(state) > 1 else None
    names = ", ".join(f"{each.process} (pid {each.pid})" if each.process == alike else each.process for each in stopped)
    time = TimeRange(max(min(each.from_ns for each in stopped), state.resumed_ns), latest_ns + 1)
    words = f"its process {names} is stopped" if len(stopped) == 1 else f"its processes {names} are stopped"
    return _Stall(time, words, names, "Find what stopped it (a signal, a debugger), and continue it with kill -CONT.")


def _open_calls(state: ReplicaState) -> _Stall | None:
    if not state.waiting:
        return None
    history = state.history
    time = TimeRange(max(_watched_from_ns(state), _advanced_ns(state), state.resumed_ns), state.waiting_ns[-1] + 1)
    if history.last_step is not None and any(map(handed_ns, state.waiting)):
        usual_ms, words = _usual_step_ms(state, time), "no step has ended"
    else:
        # A younger one may have ended, in a row that has yet to land.
        overdue = [request for request in state.waiting if request.start_ns < time.end_ns - LANDING_NS]
        given_up = sum(end_ns > time.start_ns for end_ns in history.given_up_ns)
        if len(overdue) + given_up < MIN_CALLS:
            return None
        unanswered = given_up + sum(request.first_chunk_ns is None for request in overdue)
        usual_ms = (history.usual_answer_ms if unanswered >= MIN_CALLS else history.usual_e2e_ms) or 0
        words = "none has ended or begun to answer"
    if time.end_ns - time.start_ns < _patience_ns(PATIENCE_NS, usual_ms, _is_cold(history)):
        return None
    return _Stall(time, f"with {several(len(state.waiting), 'request')} open, {words}")


def _watched_from_ns(state: ReplicaState) -> int:
    """Since when every heartbeat has had a waiting request."""
    breaks_ns = [after for before, after in pairwise(state.waiting_ns) if after - before > MAX_BEAT_GAP_NS]
    return max([state.waiting_ns[0], *breaks_ns])


def _usual_step_ms(state: ReplicaState, time: TimeRange) -> float:
    """How long a step may take if it prefills the longest waiting prompt."""
    could_run = [each for each in state.waiting if each.start_ns <= time.start_ns + SECOND and not each.first_token_ns]
    tokens = max((request.prompt_tokens or 0 for request in could_run), default=0)
    return max(state.history.usual_step_ms or 0, tokens * (state.history.prefill_ms_per_token or 0))


def _is_cold(history: ReplicaHistory) -> bool:
    """It may be compiling its first steps."""
    started_ns = history.started_ns or 0
    stepped = (history.stepped_ns or 0) > started_ns and (history.last_step or 0) > FIRST_STEPS
    return not stepped and (history.completed_ns or 0) <= started_ns


def _frozen_gauges(state: ReplicaState) -> _Stall | None:
    """KV cache usage changes every few tokens. The other gauges may stand still in a healthy engine."""
    gauges = state.gauges
    if not gauges or gauges[-1].kv_usage is None or state.history.last_step is not None:
        return None
    idle_ns = [gauge.t_ns for gauge in gauges if not (gauge.running or gauge.waiting)]
    time = TimeRange(max(gauges[0].t_ns, *idle_ns, _advanced_ns(state), state.resumed_ns), gauges[-1].t_ns + 1)
    never_moved = len({gauge.kv_usage for gauge in gauges}) <= 2
    patience_ns = _patience_ns(GAUGES_PATIENCE_NS, state.history.usual_answer_ms or 0, never_moved)
    if time.end_ns - time.start_ns < patience_ns:
        return None
    held = several((gauges[-1].running or 0) + (gauges[-1].waiting or 0), "request")
    return _Stall(time, f"its metrics show {held}, and have not moved")


def _patience_ns(least_ns: int, usual_ms: float, cold: bool) -> float:
    return min(max(COLD_PATIENCE_NS if cold else least_ns, TIMES_USUAL * usual_ms * 1e6), MAX_PATIENCE_NS)


def _trouble(labels: Labels, subject: str, stall: _Stall, waiting: list[Request]) -> Trouble:
    replica = labels["replica"]
    oldest = next((request for request in waiting if request.end_ns >= stall.time.start_ns), None)
    return Trouble(
        labels,
        f"{subject} has hung for {lasting(stall.time.end_ns - stall.time.start_ns)}: {stall.words}.",
        stall.time,
        selection=Selection(replica=replica),
        description="Percentiles do not show this yet, since a request counts only when it ends.",
        cause="hang",
        culprit=stall.culprit or f"replica {replica}",
        advice=stall.advice,
        request=(oldest.id, oldest.end_ns) if oldest else None,
    )


RULE = Rule(
    NAME,
    _judge,
    every_ns=3 * SECOND,
    forget_ns=15 * MINUTE,
    settle_ns=15 * SECOND,
    woken_by=("running", "gauges", "host"),
)
