"""Two made-up engines, one for prefill and one for decode, that share no id. Times are milliseconds."""

import random
from dataclasses import replace

from laggard.records.rows import REMOTE_KV, TABLES, Records, Wait
from laggard.sources.join.records import join_records
from tests.support.engine_model import ORIGIN, Engine, Job, ns


def apart(prefill=(), decode=(), jobs=(), router_ms=lambda at: 2, at_once=False, pauses=()):
    """Each leg as its own engine saw it. `at_once`, the router sends both legs together, as SGLang's does."""
    rng = random.Random(1)
    calls = [*(Job(f"r{at}", at, rng.randint(100, 300), rng.randint(10, 30)) for at in range(0, 8000, 100)), *jobs]
    first = Engine(**dict(prefill), rate=1e-9, jobs=[Job(f"p-{it.id}", it.at, it.prompt, 1) for it in calls]).run()
    done = {leg.id[2:]: (leg.end_ns - ORIGIN) / 1e6 for leg in first.requests}
    sent = {it.id: done[it.id] + router_ms(it.at) for it in calls}
    second = Engine(**dict(decode), rate=1e-9, jobs=[Job(it.id, sent[it.id], 1, it.output) for it in calls]).run()
    for leg in second.requests:
        call = next(each for each in calls if each.id == leg.id)
        leg.prompt_tokens = call.prompt
        if at_once:
            second.waits.append(Wait(leg.id, REMOTE_KV, ns(call.at + 1), leg.submitted_ns))
            leg.arrival_ns, leg.submitted_ns = ns(call.at), ns(call.at + 1)
    whole = Records(pauses=list(pauses))
    for name, own in (("prefill", first), ("decode", second)):
        for leg in own.requests:
            leg.leg, leg.leg_key = name, f"0123456789-{leg.id.removeprefix('p-')}"
            leg.start_ns, leg.observer, leg.sources = leg.arrival_ns, "server", ["recorder"]
        for table, rows in own.tables():
            getattr(whole, table).extend(replace(row, replica=name) for row in rows)
    return in_order(whole)


def together(records):
    join_records(joined := replace(records))
    return in_order(joined)


def in_order(records):
    for table, rows in records.tables():
        rows.sort(key=TABLES[table].identity)
    return records
