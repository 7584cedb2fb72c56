import os
import stat
import subprocess
import sys

import pytest

from laggard.cli import run

LOAD = """
from importlib.metadata import entry_points
for plugin in entry_points(group="vllm.general_plugins"):
    print(plugin.name, plugin.load().__code__.co_filename)
"""


def plugins(folder):
    """What a Python with no packages of its own finds there."""
    done = subprocess.run([sys.executable, "-S", "-c", LOAD], env={"PYTHONPATH": str(folder)}, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode().split()


def test_another_user_can_load_the_plugin_whatever_the_umask(cli, tmp_path):
    folder, umask = tmp_path / "volume/recorder", os.umask(0o077)
    try:
        assert cli("recorder", folder).code == 0
    finally:
        os.umask(umask)
    modes = {stat.filemode(path.lstat().st_mode) for path in folder.parent.rglob("*")}
    assert modes == {"drwxr-xr-x", "-rw-r--r--"}
    assert plugins(folder) == ["laggard", f"{folder}/laggard/engines/vllm/__init__.py"]


def test_a_second_run_touches_nothing_under_a_running_engine(cli, tmp_path):
    def stamps():
        return {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}

    cli("recorder", tmp_path)
    plugins(tmp_path)  # Leaves bytecode.
    before = stamps()
    assert cli("recorder", tmp_path).code == 0
    assert stamps() == before


def test_another_version_is_replaced_whole_and_its_neighbours_stay(cli, tmp_path):
    cli("recorder", tmp_path)
    next(tmp_path.glob("*.dist-info")).rename(tmp_path / "laggard-0.0.1.dist-info")
    for name in ("laggard/gone.py", "laggard/engines/vllm/__init__.py", "mine.py"):
        (tmp_path / name).write_text("raise SystemExit(1)")
    assert cli("recorder", tmp_path).code == 0
    assert [(tmp_path / name).exists() for name in ("laggard/gone.py", "mine.py")] == [False, True]
    assert len(list(tmp_path.glob("*.dist-info"))) == 1
    assert plugins(tmp_path)[0] == "laggard"


@pytest.mark.parametrize("last", ["channel", "entry_points"])
def test_a_copy_cut_short_is_not_loaded_and_the_next_mends_it(cli, tmp_path, monkeypatch, last):
    write = run.Path.write_bytes

    def until_full(path, content):
        if path.stem == last:
            write(path, content[:40])
            raise OSError(28, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(run.Path, "write_bytes", until_full)
        failed = cli("recorder", tmp_path)
    assert (failed.code, plugins(tmp_path)) == (2, [])
    assert "No space" in failed.err
    assert cli("recorder", tmp_path).code == 0
    assert plugins(tmp_path)[0] == "laggard"


def test_somebody_elses_laggard_is_never_removed(cli, tmp_path):
    (tmp_path / "laggard").mkdir()
    (tmp_path / "laggard/work.py").write_text("mine")
    done = cli("recorder", tmp_path)
    assert done.code == 2
    assert "give a new or empty folder" in done.err
    assert [path.name for path in tmp_path.rglob("*")] == ["laggard", "work.py"]
