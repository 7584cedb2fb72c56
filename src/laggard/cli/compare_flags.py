"""The flags of `compare` and `whatif`."""

import argparse


def add_compare_flags(sub: argparse.ArgumentParser) -> None:
    pass


def add_whatif_flags(sub: argparse.ArgumentParser) -> None:
    pass
