import subprocess
import sys

from lab.process import LAGGARD


def test_the_outside_recordings_meet_every_target(shared):
    done = subprocess.run(
        [sys.executable, shared / "score.py", shared / "recordings", *LAGGARD], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
