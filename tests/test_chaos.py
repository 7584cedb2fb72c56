"""The short form of `make chaos`: every fault at least once."""

import subprocess
import sys
from pathlib import Path

import pytest

from lab.chaos.__main__ import OWN_MOUNTS
from lab.chaos.audit import Audit

SOUND = {"sent": 10, "acknowledged": 8, "stored": 8, "missing": 0, "doubled": {}, "dropped": {"spool": 2}}
SOUND |= {"rollups_off": {}, "detail_dropped": 0, "unjudged": 0, "largest_batch": 1, "joined": 2, "mistimed": {}}


def test_each_request_is_stored_once_or_counted():
    if subprocess.run(["sh", "-c", " ".join([*OWN_MOUNTS, "true"])], capture_output=True, check=False).returncode:
        pytest.skip("its size-capped folders need a mount namespace, which this user may not make")
    short = ["--requests", "12000", "--rate", "600", "--calm-s", "10"]
    command = [sys.executable, "-m", "lab.chaos", *short]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "fault",
    [
        {"missing": 1},
        {"doubled": {"requests": 1}},
        {"rollups_off": {"rollup_hour": [(0, 1, 1)]}},
        {"stored": 7},
        {"stored": 9},
        {"mistimed": {"agents": 1}},
        {"unjudged": 1},
        {"joined": 0},
        {"unlike_in_order": ["the report's tail"]},
    ],
)
def test_the_audit_notices(fault):
    assert (Audit(**SOUND).failures(0), len(Audit(**SOUND | fault).failures(0))) == ([], 1)
