import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.runtime.config.flow_rules import parse_flow_rules
from laggard.runtime.config.loading import load_settings

CONFIG = """
[flow.spans]
"db.*" = "context"
"*" = "Finalization"
[flow.budgets]
total = "1.5s"
finalization = "20ms"
[flow.routes."/a"]
total = "3s"
"""


def test_rules_reach_a_child_process_in_their_order(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text(CONFIG)
    monkeypatch.setenv("LAGGARD_FLOW", load_settings({}, str(tmp_path / "c.toml")).as_environment()["LAGGARD_FLOW"])
    rules = parse_flow_rules(load_settings({}).flow)
    assert [rules.phase_of(name) for name in ("db.query", "dbx")] == ["context", "finalisation"]
    assert rules.budgets_of("/a") == {"total": 3000, "finalisation": 20}
    assert rules.budgets_of("/b")["total"] == 1500


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("fast", "flow is not a table"),
        ({"budget": {}}, "did you mean 'budgets'"),
        ({"spans": {"a": "contxt"}}, "did you mean 'context'"),
        ({"spans": {"db": {"query": "context"}}}, "name in quotes"),
        ({"budgets": {"total": 200}}, 'like "200ms"'),
        ({"budgets": {"total": "0s"}}, "above 0"),
        ({"routes": {"/a": {"zzz": "1s"}}}, "routes.'/a': unknown phase 'zzz'; use one of input"),
        ({"spans": {str(n): "input" for n in range(201)}}, "at most 200"),
        ({"spans": {"x" * 257: "input"}}, "overlong"),
        ({"spans": {f"{n}{'é' * 250}": "input" for n in range(99)}}, "64 KiB"),
    ],
)
def test_a_mistake_is_named_with_its_fix(table, said):
    with pytest.raises(LaggardError, match=said):
        parse_flow_rules(table)


@given(st.lists(st.text("*?[]!-^\\()|&az", min_size=1), max_size=3), st.text("az-]\n"))
def test_any_glob_can_be_matched(globs, name):
    assert parse_flow_rules({"spans": dict.fromkeys(globs, "input")}).phase_of(name) in ("input", None)
