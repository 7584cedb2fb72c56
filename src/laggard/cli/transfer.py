"""`laggard import` and `laggard export`."""

import argparse
import json
from pathlib import Path

from laggard.cli.completeness import Waiting, incomplete
from laggard.cli.extras import require
from laggard.cli.parser import settings_of
from laggard.cli.sources import is_url, require_readers, time_range
from laggard.cli.stored_rows import StoredRows
from laggard.cli.terminal import Progress, plain
from laggard.errors import LaggardError
from laggard.reports.lacking import lacking_sentences
from laggard.runtime.client import client_for


def import_(args: argparse.Namespace) -> int:
    client = client_for(settings_of(args))
    if any(map(is_url, args.sources)):
        raise LaggardError("import reads files; name the collector with --collector URL")
    require_readers()
    from laggard.cli.files.opening import open_files
    from laggard.cli.files.upload import Upload

    upload = Upload(client)
    with open_files(args) as files:
        upload.send(files)
        files.say_notes()
    print(json.dumps(upload.counts()) if args.json else upload.sentences())
    return 0


def export(args: argparse.Namespace) -> int:
    client = client_for(settings_of(args))
    span = time_range(args, client)
    require("collector", "msgspec")
    from laggard.files.recording.write import write_recording

    lacking = Waiting(args).until_stored(client, span, {})
    if lacking["behind"] and not args.allow_incomplete:
        raise incomplete(lacking["behind"])
    with Progress() as progress:
        rows = StoredRows(client, progress)
        # A fixed end keeps the files in step with each other while traffic goes on.
        requests = write_recording(Path(args.folder), rows, span._replace(end_ns=min(span.end_ns, rows.last_ns + 1)))
    hint = "" if requests else " The range is empty: try a longer --since."
    text = plain(f"{lacking_sentences(lacking)} Wrote {requests:,} requests to {args.folder}.{hint}".strip())
    print(json.dumps({"requests": requests, "folder": args.folder, **lacking}) if args.json else text)
    return 0
