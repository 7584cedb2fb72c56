import os
import subprocess
import sys
from contextlib import contextmanager

from lab.process import eventually
from laggard.agent.host import Rivals


def test_a_busy_outsider_on_the_same_core_is_named_and_the_engine_is_not():
    script = f"import os\nos.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])\nwhile True: pass"
    engine, hog = (subprocess.Popen([sys.executable, "-c", script]) for _ in range(2))
    try:
        rivals = Rivals()
        eventually(lambda: rivals.of(engine.pid, {engine.pid: "engine"}).endswith(f"(pid {hog.pid})"))
        assert str(hog.pid) not in rivals.of(engine.pid, {engine.pid: "engine", hog.pid: "worker0"})
    finally:
        for process in (engine, hog):
            process.kill()
            process.wait()


@contextmanager
def on_one_core(*scripts, cwd=None):
    pin = f"import os\nos.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])\n"
    children = []
    try:
        for script in scripts:
            if cwd and children:
                (cwd / "laggard.py").write_text(pin + script)
            words = ["-m", "laggard"] if cwd and children else ["-c", pin + script]
            children.append(subprocess.Popen([sys.executable, *words], cwd=cwd))
        yield [child.pid for child in children]
    finally:
        for child in children:
            child.kill()
            child.wait()


SPIN = "while True: pass"
IN_THREADS = """
import hashlib, threading
for _ in range(4):
    threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2**31 - 1)).start()
"""


def test_another_of_the_engines_processes_is_named_by_its_role_though_its_main_thread_sleeps():
    with on_one_core(SPIN, IN_THREADS) as (worker, core):
        rivals, roles = Rivals(), {worker: "worker0", core: "engine"}
        eventually(lambda: rivals.of(worker, roles) == "engine")


def test_a_process_is_its_own_rival_only_through_its_other_threads():
    with on_one_core(IN_THREADS + SPIN, SPIN) as (threaded, plain):
        rivals, roles = Rivals(), {threaded: "engine", plain: "worker0"}
        eventually(lambda: rivals.of(threaded, roles) == "engine")
        assert rivals.of(plain, {threaded: "", plain: "worker0"}) != "worker0"


def test_laggard_names_itself(tmp_path):
    with on_one_core(SPIN, IN_THREADS, cwd=tmp_path) as (worker, collector):
        rivals = Rivals()
        eventually(lambda: rivals.of(worker, {worker: "worker0"}) == f"Laggard (pid {collector})")
