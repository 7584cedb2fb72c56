import random

import pytest

from tests.fuzz.edits import edited
from tests.fuzz.targets import FINDINGS, TARGETS

EDITS = 40

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_read_and_edits_of_them_are_read_or_refused(name):
    target, rng = TARGETS[name], random.Random(name)
    for seed in (seeds := target.seeds()):
        target.read(seed)
    for _ in range(EDITS):
        target(edited(rng.choice(seeds), rng))


@pytest.mark.parametrize("path", sorted(FINDINGS.iterdir()), ids=lambda path: path.name)
def test_what_once_failed_is_read_or_refused(path):
    TARGETS[path.name.partition("-")[0]](path.read_bytes())
