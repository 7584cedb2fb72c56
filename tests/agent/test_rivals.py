import os
import subprocess
import sys

from lab.process import eventually
from laggard.agent.host import Rivals


def test_a_busy_outsider_on_the_same_core_is_named_and_the_engine_is_not():
    script = f"import os\nos.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])\nwhile True: pass"
    engine, hog = (subprocess.Popen([sys.executable, "-c", script]) for _ in range(2))
    try:
        rivals = Rivals()
        eventually(lambda: rivals.of(engine.pid, {engine.pid}).endswith(f"(pid {hog.pid})"))
        assert str(hog.pid) not in rivals.of(engine.pid, {engine.pid, hog.pid})
    finally:
        for process in (engine, hog):
            process.kill()
            process.wait()
