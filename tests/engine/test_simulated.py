"""Verdicts on the lab's simulated GPU, for one seed. `make lab ARGS="sim --seed 1"` shows their matrix."""

import json

import pytest

from lab.matrix import Matrix
from lab.sim.recording import record
from lab.sim.scenarios import SCENARIOS

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

SEED = 1
# Each of these runs must meet every target by itself. Naming a fault also plays its twin.
HEALTHY = ["in_process", "separate_workers", "data_parallel", "two_stages", "four_stages"]
FAULTS = [name for name in SCENARIOS if name not in HEALTHY]
TWINS = [f"{name}_twin" for name in FAULTS]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    record(folder, SEED)
    return folder


def marks_of(folder):
    matrix = Matrix()
    matrix.add(folder)
    assert not matrix.missed(), matrix.render()
    return matrix.marks


@pytest.mark.parametrize("name", FAULTS)
def test_the_victims_of_a_fault_are_told_its_cause(out, name):
    assert len(marks_of(out / name)["right cause"]) >= 5


@pytest.mark.parametrize("name", HEALTHY + TWINS)
def test_a_healthy_engine_is_explained_and_accused_of_nothing(out, name):
    assert len(marks_of(out / name)["bystanders given a fault"]) >= 8


@pytest.mark.parametrize("name", HEALTHY + TWINS)
def test_a_healthy_engine_has_a_busy_cache_and_evicts_nobody(out, name):
    labels = json.loads((out / name / "labels.json").read_text())
    lowest = 0 if name == "blocked_head_twin" else 0.5  # That fault is a wait with the cache under half full.
    assert lowest <= labels["cache_use"] <= 0.85
    assert labels["evicted"] == 0


def test_the_matrix_fails_a_wrong_cause_and_a_wrong_culprit(out, tmp_path):
    labels = json.loads((out / "burst" / "labels.json").read_text())
    for file in (out / "burst").iterdir():
        if file.name != "labels.json":
            (tmp_path / file.name).write_bytes(file.read_bytes())
    labels["windows"][0] |= {"expect": ["gc_pause"], "culprit": {"process": "api"}}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    matrix = Matrix()
    matrix.add(tmp_path)
    assert matrix.missed() == ["right cause", "right culprit", "wrong and marked measured"]
