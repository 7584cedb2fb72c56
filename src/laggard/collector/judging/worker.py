"""One judge with its replicas: it has their slots read, judged and stored."""

from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
from cachetools import LRUCache

from laggard.collector.judging import arrow
from laggard.collector.judging.job import MAX_REPLICAS, Judge, Judged
from laggard.collector.judging.judges import JudgeProcess
from laggard.collector.judging.lessons import lasting_part
from laggard.collector.judging.pieces import Pieces
from laggard.collector.judging.reading import ends_of, read_job
from laggard.diagnosis import VERSION
from laggard.records.evidence import HISTORY_NS, HISTORY_SLOTS, slot_of
from laggard.records.legs import leg_name
from laggard.records.rows import Verdict
from laggard.store.database import Database
from laggard.store.queries import evidence, slots
from laggard.store.queries.arrivals import Arrivals
from laggard.store.queries.evidence import Learned
from laggard.store.queries.slots import Slot
from laggard.store.write import revise


class _Left(NamedTuple):
    """The lessons that a replica's last run left for the slot that begins where it ended."""

    until_ns: int
    lessons: list[Learned]


class Worker:
    def __init__(self, database: Database, arrivals: Arrivals, in_a_process: bool) -> None:
        self._database, self._arrivals, self.in_a_process = database, arrivals, in_a_process
        self.pieces, self._left = Pieces(self._database, self._arrivals.has_rows), LRUCache[str, _Left](MAX_REPLICAS)
        self._judge = JudgeProcess() if self.in_a_process else Judge()

    def forget_lessons(self) -> None:
        """When another collector may have revised them."""
        self._left.clear()

    def close(self) -> None:
        self._judge.close()

    def begin(self, runs: list[list[Slot]], tail_only: bool) -> Callable[[], list[bool]]:
        """Reads their evidence and hands it to the judge, which can work while another job is read or stored.

        Returns the function that stores the verdicts. Call those in order, and before a replica's next job begins.
        Each says for each run whether it changed what all later slots learn, even beyond the reach of its own rows.
        """
        database, judge = self._database, self._judge
        # Read before the evidence, so that the verdict of a request that is withdrawn meanwhile is not missed.
        known = [slots.known(database, run[0].replica, ends_of(run)) if _has_verdicts(run) else [] for run in runs]
        learned = {run[0].replica: self._learned(run) for run in runs}
        earlier = {
            run[0].replica: [it.payload for it in learned[run[0].replica] if it.slot_ns < run[0].start_ns]
            for run in runs
        }
        with self._starting_afresh_on_error(judge):
            answer = judge.submit(read_job(database, self.pieces, runs, earlier, tail_only))

        def finish() -> list[bool]:
            with self._starting_afresh_on_error(judge):
                judged = answer()
            return self._keep(runs, judged, known, learned, tail_only)

        return finish

    @contextmanager
    def _starting_afresh_on_error(self, judge: Judge | JudgeProcess) -> Iterator[None]:
        """Which rows the judge has is then not known."""
        try:
            yield
        except Exception as error:
            self.pieces = Pieces(self._database, self._arrivals.has_rows)
            if isinstance(error, BrokenExecutor) and judge is self._judge:
                self.close()
                self._judge = JudgeProcess()
            raise

    def _keep(
        self,
        runs: list[list[Slot]],
        judged: list[Judged],
        known: list[list[slots.Known]],
        learned: dict[str, list[Learned]],
        tail_only: bool,
    ) -> list[bool]:
        database = self._database
        changed, left, lasting = list[Learned](), {}, []
        for run, own in zip(runs, judged, strict=True):
            before = {each.slot_ns: each for each in learned[run[0].replica]}
            new = [
                it for it in own.lessons if it.payload != (before[it.slot_ns].payload if it.slot_ns in before else "")
            ]
            now = sorted(each for each in (before | {it.slot_ns: it for it in new}).values() if each.payload)
            changed += new
            left[run[0].replica] = _Left(ends_of(run).end_ns, _still_taught(now, ends_of(run).end_ns))
            lasting.append(_lasting_part(learned[run[0].replica]) != _lasting_part(now))
        revision = database.now_s() if tail_only else database.next_revision()
        evidence.keep_learned(database, VERSION, changed, revision)
        self._store(runs, judged, known, revision)
        self._left.update(left)
        return lasting

    def _learned(self, run: list[Slot]) -> list[Learned]:
        left = self._left.pop(run[0].replica, None)
        if left and left.until_ns == run[0].start_ns and not _has_verdicts(run):
            return left.lessons
        return evidence.learned(self._database, run[0].replica, VERSION, run[0].start_ns, run[-1].start_ns)

    def _store(
        self, runs: list[list[Slot]], judged: list[Judged], known: list[list[slots.Known]], revision: int
    ) -> None:
        """With one insert for all, as each insert costs as much as hundreds of rows."""
        database, tables, gone = self._database, [], []
        for run, own, stored in zip(runs, judged, known, strict=True):
            # In a slot that was judged whole, a verdict that is not made again has lost its request.
            whole_ns = set() if revision < slots.PROVISIONAL_BELOW else {slot.start_ns for slot in run}
            if any(slot.prefill_legs or not slot.requests for slot in run):
                self._store_on_legs(
                    own.on_prefill_legs, slots.on_legs(database, run[0].replica, ends_of(run)), whole_ns
                )
            verdicts, orphans = _revised(arrow.from_bytes(own.verdicts), stored)
            tables.append(verdicts)
            withdrawn = (each for each in orphans if slot_of(each.end_ns) in whole_ns)
            gone += [Verdict(each.id, each.end_ns, VERSION, 0, 0, replica=run[0].replica) for each in withdrawn]
        if verdicts := pa.concat_tables(tables):
            database.insert(
                "verdicts", verdicts.combine_chunks().append_column("revision", pa.repeat(revision, len(verdicts)))
            )
        revise(database, "verdicts", gone, deleted=[True] * len(gone))

    def _store_on_legs(self, verdicts: list[Verdict], stored: list[Verdict], whole_ns: set[int]) -> None:
        """Only what has changed, since each has its call judged again."""
        old = {leg_name(each): each for each in stored}
        new = [verdict for verdict in verdicts if old.pop(leg_name(verdict), None) != verdict]
        gone = [each for each in old.values() if slot_of(each.end_ns) in whole_ns]
        revise(self._database, "leg_verdicts", new + gone, deleted=[False] * len(new) + [True] * len(gone))


def _has_verdicts(run: list[Slot]) -> bool:
    return any(slot.has_verdicts for slot in run)


def _still_taught(lessons: list[Learned], slot_ns: int) -> list[Learned]:
    """As `evidence.learned` would choose them for that slot."""
    with_steps = [each for each in lessons[:-1] if each.has_steps and each.slot_ns >= slot_ns - HISTORY_NS]
    return with_steps[-HISTORY_SLOTS:] + lessons[-1:]


def _lasting_part(lessons: list[Learned]) -> dict[str, object]:
    return lasting_part(lessons[-1].payload if lessons else "")


def _revised(verdicts: Any, known: list[slots.Known]) -> tuple[Any, list[slots.Known]]:
    """The new verdicts that may replace stored ones, and the stored ones that can be revised and have no new one."""
    if not known:
        return verdicts, []
    old, replaces = {(each.end_ns, each.id): each for each in known}, []
    for new in verdicts.select(["end_ns", "id", "from_steps", "latency_ms"]).to_pylist():
        before = old.pop((new["end_ns"], new["id"]), None)
        # A verdict from steps outlives them.
        is_poorer = before and before.from_steps and not new["from_steps"] and before.latency_ms == new["latency_ms"]
        replaces.append(not before or bool(before.is_revisable and (before.is_provisional or not is_poorer)))
    return verdicts.filter(pa.array(replaces, pa.bool_())), [each for each in old.values() if each.is_revisable]
