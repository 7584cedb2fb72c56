"""The collector runs beside the engine, where threads that spin would take its cores."""

from lab.process import Laggard

SPY = """
import os, sys
def note(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        open("threads", "w").write(os.environ["OPENBLAS_NUM_THREADS"])
if sys.orig_argv[-1] == "collector":
    sys.addaudithook(note)
"""


def test_numpy_is_loaded_with_one_thread(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    env = {"PYTHONPATH": str(tmp_path), "OPENBLAS_NUM_THREADS": "8"}
    with Laggard(tmp_path, "up", "--gpu-hz", "0", env=env) as up:
        up.wait_for_log("laggard: up.")
    assert (tmp_path / "threads").read_text() == "1"
