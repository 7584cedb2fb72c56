"""What the plugin does when vLLM is not as expected. `tests/engine` has it on the real one."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab.process import clean_environment
from laggard.engines import vllm
from laggard.engines.vllm.frontend import VllmCall
from laggard.engines.vllm.plugin import settings_of
from laggard.records import wire
from laggard.records.engines import VLLM
from laggard.sdk import Recorder
from tests.engines.hooked_names import missing, needed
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
print(frontend._calls.by_id)
"""
    done = run(script, {"processor": PROCESSOR})
    assert (done.stdout, done.stderr) == ("{}\n", "")
    assert [ended.outcome for ended in run.agent.of(wire.Ended, 2)] == ["completed", "failed"]


def test_sampling_parameters_that_are_not_understood_cost_only_themselves(run):
    script = """
from laggard.engines.vllm import frontend
from vllm.processor import Has, OutputProcessor
frontend.hook(OutputProcessor)
processor = OutputProcessor()
for _ in range(2):
    processor.add_request(Has(request_id="e", external_req_id="r", sampling_params=Has(logprobs=None)))
"""
    assert "temperature" in run(script, {"processor": PROCESSOR}).stderr
    [ended] = run.agent.of(wire.Ended, 1)
    opened = ended.opened
    assert (ended.outcome, [*opened.engine_ids], opened.prompt_tokens, opened.n) == ("completed", ["e"], 5, None)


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


def test_no_process_of_two_data_parallel_engines_says_that_there_is_one():
    def config(size, index):
        return SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=size, data_parallel_index=index))

    app = SimpleNamespace(state=SimpleNamespace(vllm_config=config(2, 0)))
    said = [VllmCall.settings_of(app), settings_of(config(1, 0)), settings_of(config(1, 1))]
    assert [each["--data-parallel-size"] for each in said] == [2, None, 2]


def test_it_uses_only_the_public_sdk():
    recorder = Recorder()
    made = (recorder, recorder.request("r"), recorder.step({}), recorder.rank(0), recorder.scheduler())
    private = {name for each in made for name in dir(each) if re.match("_[a-z]", name)}
    source = "".join(file.read_text() for file in Path(vllm.__file__).parent.glob("*.py"))
    assert private.intersection(re.findall(r"(?<!self)\.(\w+)", source)) == set()
    assert "laggard.sdk." not in source


@pytest.mark.parametrize("version", ["0.16.0", "0.9.2+cpu", "0.14.1rc1.dev7"])
def test_a_vllm_that_is_too_old_is_refused_and_told_to_upgrade(run, version):
    script = f"""import vllm{LOAD}
from vllm.v1.core.sched.scheduler import Scheduler
print(hasattr(Scheduler.schedule, "__wrapped__"))
"""
    done = run(script, {"__init__": f"__version__ = {version!r}", "v1/core/sched/scheduler": ODD_SCHEDULER})
    sentence = f"Not recording: vLLM {version} is too old. Upgrade vLLM to 0.17.0 or later."
    assert (done.stdout, done.stderr) == ("False\n", f"laggard: {sentence} The engine runs on.\n")
    assert run.agent.of(wire.Hello)[-1].facts["not_visible"] == [sentence]


@pytest.mark.parametrize("version", ["0.17.0", "0.100.0", "1.0.0", "0.1.dev9+g1234", "0.0.0", "dev", ""])
def test_no_other_version_is_refused(version):
    assert not VLLM.is_too_old(version)


@pytest.mark.parametrize(
    ("sizes", "mode", "largest"), [([1, 8, 512], "FULL", 512), ([8], "NONE", None), ([], "", None)]
)
def test_the_largest_graph_is_recorded_only_where_there_are_graphs(sizes, mode, largest):
    graphs = SimpleNamespace(cudagraph_capture_sizes=sizes, cudagraph_mode=SimpleNamespace(name=mode))
    assert settings_of(SimpleNamespace(compilation_config=graphs))["--max-cudagraph-capture-size"] == largest


def test_the_check_of_names_finds_one_that_is_gone(tmp_path):
    file = tmp_path / "vllm/v1/core/sched/scheduler.py"
    file.parent.mkdir(parents=True)
    file.write_text(ODD_SCHEDULER)
    lacking = {name.partition(":")[2] for name in needed(missing(tmp_path))}
    assert "Scheduler.set_pause_state" in lacking
    assert lacking.isdisjoint(["Scheduler.schedule", "Scheduler.requests"])
