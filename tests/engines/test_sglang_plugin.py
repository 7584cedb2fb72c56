"""What the plugin does when SGLang is not as expected. `tests/engine` has it on the real one."""

import subprocess
import sys

import pytest

from lab.process import clean_environment
from laggard.cli.run import _recording_environment, link_into
from laggard.records import wire
from laggard.runtime.config.settings import Settings
from tests.support.fake_agent import FakeAgent

LOAD = """
from importlib.metadata import entry_points
[plugin] = entry_points(group="sglang.srt.plugins")
plugin.load()()
"""
CONTEXT = """
from types import SimpleNamespace as Has
parallel = Has(tp_size=1, pp_size=1, attn_dp_size=1, dp_rank=None, attn_dp_rank=0, pp_rank=0, tp_rank=0, nnodes=1)
def __getattr__(name):
    if not name.startswith("get_"):
        raise AttributeError(name)
    return lambda: parallel if name == "get_parallel" else Has()
"""
# It has each method that is hooked, but its batches are not SGLang's.
SCHEDULER = """
from unittest.mock import MagicMock
class Scheduler:
    device, max_running_requests = "cpu", 4
    def __getattr__(self, name):
        return vars(self).setdefault(name, MagicMock())
    def run_event_loop(self):
        for _ in range(3):
            print(self.run_batch("batch"))
        self.process_batch_result("batch", None)
    def run_batch(self, batch): return "result"
    def process_batch_result(self, batch, result): raise KeyError("the engine's own")
"""
SERVE = f"""{LOAD}
import sglang.srt.runtime_context
from sglang.srt.managers.scheduler import Scheduler
try:
    Scheduler().run_event_loop()
except KeyError as error:
    print(error)
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script beside an `sglang` package that has only these modules, with Laggard as `laggard run` gives it."""
    agent = FakeAgent().listen()
    link_into(tmp_path)

    def run(script, modules=None, on=True, version="9.9.9"):
        for name, source in {"__init__": f"__version__ = {version!r}", **(modules or {})}.items():
            path = tmp_path / "sglang" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        env = clean_environment(PYTHONPATH=str(tmp_path), **({wire.SOCKET_ENV: str(agent.path)} if on else {}))
        command = [sys.executable, "-S", "-c", f"import sglang{script}"]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    run.agent = agent
    yield run
    agent.close()


def test_switched_off_it_imports_nothing_of_the_engine_or_the_recorder(run):
    script = f"{LOAD}import sys; print([name for name in sys.modules if name.startswith(('sglang.', 'laggard.sdk'))])"
    assert run(script, on=False).stdout == "[]\n"


@pytest.mark.parametrize(("version", "why"), [("9.9.9", "is not understood"), ("0.5.6", "is too old")])
def test_an_unknown_or_old_sglang_is_named_and_runs_on(run, version, why):
    done = run(f"{LOAD}print('served')", version=version)
    [line] = done.stderr.splitlines()
    assert f"SGLang {version} {why}" in line
    assert done.stdout == "served\n"


def test_a_hook_that_fails_changes_no_result_and_no_exception_and_is_counted(run):
    lists = "class ReqList:\n    def _adopt(self, requests): pass"
    modules = {"srt/managers/scheduler": SCHEDULER, "srt/managers/scheduler_components/request_list": lists}
    done = run(SERVE, modules | {"srt/runtime_context": CONTEXT})
    assert done.stdout == "result\n" * 3 + '"the engine\'s own"\n'
    assert len(done.stderr.splitlines()) == 1
    assert run.agent.of(wire.Hello)[-1].facts["settings"]["--max-running-requests"] == "4"
    assert sum(dropped.events for dropped in run.agent.of(wire.Dropped)) >= 3


@pytest.mark.parametrize(("given", "passed_on"), [("mine", "mine,laggard"), ("", "")])
def test_run_adds_itself_to_a_list_of_plugins_unless_that_would_switch_others_off(monkeypatch, given, passed_on):
    monkeypatch.setenv("SGLANG_PLUGINS", given)
    assert _recording_environment(Settings(), "folder", "run")["SGLANG_PLUGINS"] == passed_on
