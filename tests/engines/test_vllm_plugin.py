"""What the plugin does when vLLM is not as expected. `tests/engine` has it on the real one."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab.process import clean_environment
from laggard.engines import vllm
from laggard.engines.vllm.plugin import settings_of
from laggard.records import wire
from laggard.sdk import Recorder
from tests.support.fake_agent import FakeAgent

LOAD = """
from importlib.metadata import entry_points
[plugin] = entry_points(group="vllm.general_plugins")
plugin.load()()
plugin.load()()
"""
ODD_SCHEDULER = """
class Scheduler:
    def __init__(self): self.requests = {}
    def add_request(self, request): return "added"
    def schedule(self, *, new_flag=False): return "output"
    def update_from_output(self, output, result): raise KeyError("the engine's own")
    def get_request_counts(self): return 0, 0
"""
# Only the ways in which vLLM forgets a sequence with no finish reason.
PROCESSOR = """
from types import SimpleNamespace as Has
class OutputProcessor:
    def __init__(self): self.request_states = {}
    def add_request(self, request):
        if known := self.request_states.get(request.request_id):
            return self._finish_request(known)
        self.request_states[request.request_id] = Has(
            request_id=request.request_id, queue=Has(output=None), request_index=0, prompt_len=5, lora_name=None,
            max_tokens_param=9, is_prefilling=True, detokenizer=None)
    def refuse(self, name):
        self.request_states[name].queue.output = RuntimeError()
        self._finish_request(self.request_states[name])
    def _finish_request(self, state): del self.request_states[state.request_id]
    abort_requests = propagate_error = _update_stats_from_finished = lambda *_: None
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script beside a `vllm` package that has only these modules."""
    agent = FakeAgent().listen()

    def run(script, modules=None, on=True):
        for name, source in {"__init__": "__version__ = '9.9'", **(modules or {})}.items():
            path = tmp_path / "vllm" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        env = clean_environment(PYTHONPATH=str(tmp_path), **({wire.SOCKET_ENV: str(agent.path)} if on else {}))
        return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)

    run.agent = agent
    yield run
    agent.close()


def test_switched_off_it_imports_nothing_of_the_engine_or_the_recorder(run):
    done = run(
        f"{LOAD}import sys; print([name for name in sys.modules if name.startswith(('vllm', 'laggard.sdk'))])", on=False
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_an_unknown_vllm_is_named_once_across_its_processes(run):
    done = run(f"{LOAD}import subprocess, sys; subprocess.run([sys.executable, '-c', {LOAD!r}]); print('served')")
    [line] = done.stderr.splitlines()
    assert line.startswith("laggard: Not recording requests, steps, ranks: vLLM 9.9 is not understood")
    assert done.stdout == "served\n"


def test_a_hook_that_fails_later_changes_no_result_and_no_exception(run):
    script = f"""{LOAD}
from vllm.v1.core.sched.scheduler import Scheduler
scheduler = Scheduler()
for _ in range(3):
    print(scheduler.add_request(object()), scheduler.schedule(new_flag=True))
try:
    scheduler.update_from_output("output", None)
except KeyError as error:
    print(error)
"""
    done = run(script, {"v1/core/sched/scheduler": ODD_SCHEDULER})
    assert done.stdout == "added output\n" * 3 + '"the engine\'s own"\n'
    assert len(done.stderr.splitlines()) == 1
    assert "Not recording requests, ranks" in run.agent.of(wire.Hello)[-1].facts["not_visible"][0]
    assert sum(dropped.events for dropped in run.agent.of(wire.Dropped)) == 6


def test_a_sequence_that_vllm_forgets_without_a_finish_reason_still_ends(run):
    script = """
from laggard.engines.vllm import frontend
from vllm.processor import Has, OutputProcessor
frontend.hook(OutputProcessor)
processor = OutputProcessor()
for name in ("refused", "streamed", "streamed"):
    processor.add_request(Has(request_id=name, external_req_id=name))
processor.refuse("refused")
print(frontend._calls)
"""
    done = run(script, {"processor": PROCESSOR})
    assert (done.stdout, done.stderr) == ("{}\n", "")
    assert [ended.outcome for ended in run.agent.of(wire.Ended, 2)] == ["completed", "failed"]


def test_behind_the_rust_front_end_it_says_that_requests_are_missing(run):
    script = f"""{LOAD}
import os
from vllm.v1.core.sched.scheduler import Scheduler
os.environ["VLLM_USE_RUST_FRONTEND"] = "1"
Scheduler()
"""
    run(script, {"v1/core/sched/scheduler": ODD_SCHEDULER})
    assert "Rust front end" in run.agent.of(wire.Hello)[-1].facts["not_visible"][-1]


def test_a_memory_share_that_vllm_chose_itself_is_recorded():
    cache = SimpleNamespace(gpu_memory_utilization=None, resolved_gpu_memory_utilization=1.0)
    assert settings_of(SimpleNamespace(cache_config=cache))["--gpu-memory-utilization"] == 1.0


def test_it_uses_only_the_public_sdk():
    recorder = Recorder()
    made = (recorder, recorder.request("r"), recorder.step({}), recorder.rank(0), recorder.scheduler())
    private = {name for each in made for name in dir(each) if re.match("_[a-z]", name)}
    source = "".join(file.read_text() for file in Path(vllm.__file__).parent.glob("*.py"))
    assert private.intersection(re.findall(r"(?<!self)\.(\w+)", source)) == set()
    assert "laggard.sdk." not in source
