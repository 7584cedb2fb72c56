"""A folder for an engine's PYTHONPATH: Laggard and its entry point, and none of the packages installed beside it."""

import argparse
import os
import shutil
from pathlib import Path

import laggard
from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.records import wire

_PACKAGE = Path(laggard.__file__).parent
_INFO = f"laggard-{laggard.__version__}.dist-info"
_MARK = ".laggard-recorder"  # Says that what is named laggard in this folder may be replaced.
_ENTRY_POINT = {
    Path(_INFO, "METADATA"): f"Metadata-Version: 2.1\nName: laggard\nVersion: {laggard.__version__}\n".encode(),
    Path(_INFO, "entry_points.txt"): b"[vllm.general_plugins]\nlaggard = laggard.engines.vllm:register\n",
}


def recorder(args: argparse.Namespace) -> int:
    folder = Path(args.folder).absolute()
    umask = os.umask(0o022)  # The engine is another user.
    try:
        _copy_into(folder)
    finally:
        os.umask(umask)
    say(f"an engine records when it has {folder} on its PYTHONPATH and {wire.SOCKET_ENV} set to an agent's socket")
    return 0


def link_into(folder: Path) -> None:
    """For an engine that sees this file system."""
    (folder / "laggard").symlink_to(_PACKAGE)
    _write(folder, _ENTRY_POINT)


def _copy_into(folder: Path) -> None:
    # The entry point goes first and comes last, so an engine never loads half a copy.
    wanted = _contents(_PACKAGE.parent, list(_PACKAGE.rglob("*.py"))) | _ENTRY_POINT
    earlier = [*folder.glob("laggard-*.dist-info"), *folder.glob("laggard")]
    if earlier and not (folder / _MARK).exists():
        raise LaggardError(f"{earlier[-1]} was not put there by `laggard recorder`; give a new or empty folder")
    if _contents(folder, [path for each in earlier for path in each.rglob("*")]) == wanted:
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    for each in earlier:
        shutil.rmtree(each)
    _write(folder, wanted)


def _contents(folder: Path, paths: list[Path]) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file() and path.suffix != ".pyc"}


def _write(folder: Path, files: dict[Path, bytes]) -> None:
    for name, content in files.items():
        draft = folder / name.with_suffix(".part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(folder / name)
