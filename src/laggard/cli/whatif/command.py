"""`laggard whatif`."""

import argparse
import json
from typing import cast

from laggard.cli.sources import collector_of, tell_what_is_lacking, time_range
from laggard.cli.whatif.text import render_whatif
from laggard.records.answers.whatif import WhatIf
from laggard.records.selection import Selection


def whatif(args: argparse.Namespace) -> int:
    if client := collector_of(args):
        asked = {name: "\n".join(getattr(args, name)) for name in ("fan_out", "hedge", "without")}
        span = time_range(args, client)._asdict()
        tell_what_is_lacking(client, span, on_stdout=not args.json)
        found = cast(WhatIf, client.get("whatif", **span, **asked))
    else:
        found = _of_files(args)
    print(json.dumps(found) if args.json else render_whatif(found))
    return 0


def _of_files(args: argparse.Namespace) -> WhatIf:
    from laggard.cli.files.opening import open_files
    from laggard.cli.files.timings import timings_of_files
    from laggard.records.summary import ALL_UP_TO
    from laggard.reports.timings.table import IN_MEMORY
    from laggard.reports.whatif.answer import needs_verdicts, what_if
    from laggard.reports.whatif.asked import parse_asked

    asked, time = parse_asked(args.fan_out, args.hedge, args.without), time_range(args)
    with open_files(args) as files:
        diagnosed = ALL_UP_TO if needs_verdicts(asked) else 0
        return what_if(*timings_of_files(files, time, Selection(), IN_MEMORY, diagnosed, in_detail=True), asked)
