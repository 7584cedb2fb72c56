"""The `laggard` command. A command's module is imported only when it runs, so `--help` is quick."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from laggard.cli.extras import require_readers
from laggard.cli.parser import build_parser
from laggard.cli.terminal import say
from laggard.errors import LaggardError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        args = build_parser().parse_args(argv)
        if args.needs_readers:  # Its module cannot be imported without them.
            require_readers()
        module, _, function = args.handler.partition(":")
        return int(getattr(importlib.import_module(f"laggard.cli.{module}"), function)(args))
    except LaggardError as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        where = f"{str(error.filename)[:200]}: " if error.filename else ""
        say(f"{where}{error.strerror or error}; mend that and try again")
        return 2
