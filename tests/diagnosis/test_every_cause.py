"""Apart from the tables of cases, since those import each other's helpers."""

from laggard.diagnosis.causes import BY_NAME
from tests.diagnosis import test_causes, test_cost_causes, test_inferred, test_legs, test_waits_causes


def test_every_cause_has_its_cases():
    modules = test_causes, test_cost_causes, test_inferred, test_legs, test_waits_causes
    assert {cause for module in modules for cause in module.CASES} == BY_NAME.keys()
