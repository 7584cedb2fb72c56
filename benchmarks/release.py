"""The last release's source, so that a benchmark can time it in the same run."""

import os
import subprocess
from pathlib import Path

COMMIT = "ca715b9"
ROOT = Path(__file__).parents[1]


def checkout() -> Path:
    """Made from this repository's history on first use."""
    folder = ROOT / "build" / COMMIT
    if not folder.exists():
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def environment() -> dict[str, str]:
    """In a process with these variables, `import laggard` gives the release."""
    return {**os.environ, "PYTHONPATH": str(checkout() / "src")}
