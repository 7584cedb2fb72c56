"""Records arrive, but late, so every other alert does too. Silent while a backlog drains soon after a start."""

from collections.abc import Iterator

from laggard.alerts.judgements import Judgement, Moment, Recovery, Rule, Trouble
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE, SECOND
from laggard.reports.completeness import behind
from laggard.reports.lacking import who_is_behind
from laggard.store.queries.progress import is_heard

NAME = "IngestBehind"
BEHIND_NS, CAUGHT_UP_NS = MINUTE, 20 * SECOND


def _judge(moment: Moment) -> Iterator[Judgement]:
    # The join is left out, since one old row makes it look far behind for a second. When it is, agents are refused.
    sources = moment.facts.progress(moment.now_ns, "")
    heard = [each for each in sources if each.kind == "agent" and is_heard(each)]
    late = behind(heard, TimeRange(), moment.now_ns, CAUGHT_UP_NS if moment.open else BEHIND_NS)
    if not late:
        yield Recovery({}, "Every source that is heard has caught up.")
    elif moment.open or moment.watched_ns >= BEHIND_NS:
        yield Trouble(
            {},
            f"Laggard's records are stored late: {who_is_behind(late)}.",
            TimeRange(late[0]["stored_until_ns"], moment.now_ns),
            "ticket",
            description="This says nothing of the engine. Reports lack its latest requests, and alerts come late.",
            cause="ingest_behind",
            advice="Give the collector more CPU, or a host of its own. `laggard doctor` shows each agent's backlog.",
            page="health",
        )


RULE = Rule(NAME, _judge, every_ns=10 * SECOND, forget_ns=HOUR, settle_ns=MINUTE)
