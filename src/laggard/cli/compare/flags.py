"""The flags of `compare` and `whatif`."""

import argparse


def add_compare_flags(sub: argparse.ArgumentParser) -> None:
    about = (
        "A file, a recording folder, a collector's URL or @BASELINE. Narrow it, or the local collector, with terms "
        "after commas: replica=a, label.version=2, run=3, 1h, 2h..1h, TIME..TIME"
    )
    sub.add_argument("before", metavar="BEFORE", help=about)
    sub.add_argument("after", nargs="?", metavar="AFTER", help="Likewise")
    about = "Keep the one side given as a baseline: @NAME from then on, or a file if NAME ends in .baseline"
    sub.add_argument("--pin", metavar="NAME", help=about)
    sub.add_argument("--data", metavar="DIR", help="The data folder, which holds the named baselines")


def add_whatif_flags(sub: argparse.ArgumentParser) -> None:
    for flag, metavar, about in (
        ("--fan-out", "N", "Wait for the slowest of N calls"),
        ("--hedge", "DELAY", "Send a second copy after a delay, such as 200ms or p95"),
        ("--without", "CAUSE|tenant=NAME", "Take away a cause, or a tenant and the time blamed on it"),
    ):
        sub.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{about} (repeatable)")
