"""Runs each `sh` block of the READMEs and the manual, in a folder of its own and against servers of this test's own."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab.process import LAGGARD, Laggard, eventually, free_port
from laggard.cli import main
from laggard.cli.parser import build_parser, settings_of
from laggard.runtime.config.settings import Settings
from laggard.store.database import Database
from laggard.store.embedded.engine import embedded_folder
from laggard.store.schema.migrate import migrate
from tests.support import spans
from tests.support.credentials import Credentials
from tests.support.load_tools import vllm_run
from tests.support.manual import ROOT, Block, blocks, commands
from tests.support.stores import unused_url
from tests.support.upstream import Upstream, response

# How a command begins, and why it is not run. The files that it names must still exist.
NOT_RUN = {
    ". .venv/bin/activate": "the tests already run in that environment",
    "curl": "it calls the PyTorch example, which `make test-engine` runs",
    "docker": "needs a container engine; `make test-deploy` checks the files",
    "helm": "needs a cluster; `make test-deploy` checks the chart",
    "kubectl": "needs a cluster; `make test-deploy` checks the files",
    "micromamba": "installs packages",
    "pip install": "installs packages; test_packaging.py builds and installs the wheel",
    "nvidia-smi": "needs a GPU",
    "python gpu_probes/check.py": "needs a GPU; tests/agent/gpu_probes runs it on a stand-in",
}
PLAIN_SHELL = ("./make-secrets.sh", "cp", "openssl", "umask")
# What a command that keeps running prints once it is ready.
READY = {
    "agent": "listening on",
    "collector": "listening on",
    "dashboard": "listening on|Ctrl-C stops it",
    "demo": "Ctrl-C stops it",
    "proxy": "listening on",
    "report --watch": "P99 is",
}
# The server that stands in for each address. A command with any other address fails before it runs.
ADDRESSES = {
    "outside": (
        *("127.0.0.1:8000", "127.0.0.1:9400", "tempo:4318"),
        *("api.example.com", "example.com", "laggard.example.com"),
    ),
    "collector": ("127.0.0.1:4318", "collector:4318"),
    "tls_collector": ("tail.example.com:4318",),
    "clickhouse": ("laggard:password@clickhouse.example.com:8443/laggard",),
}
ENGINE = (sys.executable, "-c", "import os; os.environ['LAGGARD_SOCKET']")
SH_BLOCKS = blocks("sh")


def local(text, servers):
    def replaced(match):
        for server, addresses in ADDRESSES.items():
            for address in addresses:
                if f"{match[1]}/".startswith(f"{address}/"):
                    return servers[server] + match[1].removeprefix(address)
        raise AssertionError(f"{match[0]} has no stand-in; add it to ADDRESSES")

    text = "127.0.0.1" if text == "0.0.0.0" else re.sub(r"^/etc/", "etc/", text)
    return re.sub(r"https?://([^\s\"]+)", replaced, text)


def make_files(folder):
    """Under the names that the manual uses."""
    log = '{"start": 1760000000, "latency_ms": 150}\n{"start": 1760000001, "latency_ms": 170}\n'
    result = f"{json.dumps(vllm_run(20))}\n"
    files = dict.fromkeys(("result.json", "before.json", "after.json"), result) | {
        "sweep.json": "".join(f"{json.dumps(vllm_run(20, request_rate=rate))}\n" for rate in (1, 2, 4, 8)),
        "traces.jsonl": json.dumps(spans.export(spans.vllm_span())),
        "access.jsonl": log,
        "calls.csv": "when,took\n01/02/2026 10:00:00,150\n01/02/2026 10:00:01,170\n",
        "load.csv": "a,1760000000.25,1760000001.5\nb,1760000001.25,1760000002.75\n",
        "power.csv": "2025/10/09 08:53:21.000, GPU-1, 250.5, 61, 1410\n",
        "gpu.csv": "timestamp, uuid, clocks.current.sm [MHz]\n2025/10/09 08:53:20.000, GPU-1, 1410 MHz\n",
        "objectives.toml": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    for name in ("agent", "examples", "deploy/compose"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("secrets"))
    Credentials(folder)


def two_hours_of_requests(folder):
    folder.mkdir()
    (folder / "meta.json").write_text('{"format": 1, "model": "m"}')
    now_ns, lines = time.time_ns(), []
    for number in range(60):
        start_ns = now_ns - (60 + 118 * number) * 10**9
        times = {"client_send": start_ns, "client_done": start_ns + 150 * 10**6}
        times["client_chunks"] = [start_ns + ms * 10**6 for ms in (100, 120, 150)]
        labels = {"tenant": ("acme", "birch")[number % 2], "labels": {"version": str(1 + number // 30)}}
        name = f"r{number}" if number else "cmpl-8061368681ce"
        lines.append(json.dumps({"id": name, "prompt_tokens": 7, "output_tokens": 3} | times | labels))
    (folder / "requests.jsonl").write_text("\n".join([*lines, ""]))
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory, front_url):
    """One `laggard up` has the flags of all those in the manual, and is the local collector of every block."""
    make_files(files := tmp_path_factory.mktemp("files"))
    folder = shutil.copytree(files, tmp_path_factory.mktemp("site") / "up")
    with Upstream() as outside, unused_url(front_url, "") as clickhouse:
        outside.replies(response(b"vllm:num_requests_running 0\n", content_type="text/plain"))
        servers = {"outside": outside.url, "clickhouse": clickhouse}
        ups = [each.words[2:] for block in SH_BLOCKS for each in commands(block) if each.words[:2] == ["laggard", "up"]]
        with Laggard(folder, "up", *(local(word, servers) for words in ups for word in words)) as up:
            up.wait_for_log("laggard: up.")
            assert main(["import", str(two_hours_of_requests(folder / "recording")), "--collector", up.url]) == 0
            up.wait_until(lambda: len(up.rows("verdicts")) == 60)
            yield SimpleNamespace(up=up, files=files, servers=servers | {"collector": up.url}, started=set())


class Terminal:
    """One block's shell. What it starts in the background stays until the block ends."""

    def __init__(self, site, cli, monkeypatch, stack):
        self.site, self.cli, self.monkeypatch, self.stack = site, cli, monkeypatch, stack
        self.servers, self.exported = dict(site.servers), {}
        self.export(**self.own_ports() | {"LAGGARD_DATA": str(site.up.data), "LAGGARD_PORT": str(site.up.port)})

    @staticmethod
    def own_ports():
        return {f"LAGGARD_{name}PORT": str(free_port()) for name in ("", "GRPC_", "DASHBOARD_", "PROXY_")}

    def export(self, **variables):
        for name, value in variables.items():
            self.monkeypatch.setenv(name, value)

    def enter(self, command):
        line = " ".join(command.words)
        if any(f"{line} ".startswith(f"{start} ") for start in NOT_RUN):
            named = [word for word in command.words if "/" in word and (ROOT / word.split("/")[0]).is_dir()]
            assert [path for path in named if path[0].isalpha() and not (ROOT / path).exists()] == []
            return
        if command.words[0] == "make":
            self.run(["make", "--dry-run", "--directory", ROOT, *command.words[1:]])
            return
        program, *arguments = words = [local(word, self.servers) for word in command.words]
        variables = {name: local(value, self.servers) for name, value in command.variables.items()}
        if program == "laggard":
            output = self.laggard(arguments, variables, command.piped)
        elif words[:3] == ["python", "-m", "laggard.grafana"]:
            output = self.run([sys.executable, *arguments])
        elif words[:2] == ["python", "examples/rag_app.py"]:
            output = self.run([sys.executable, *arguments, "--collector", self.site.up.url, "--requests", "2"])
        elif program == "export":
            name, value = arguments[0].split("=", 1)
            output = self.export(**{name: self.run(["sh", "-c", f'printf %s "{value}"'])})
        elif program == "cd":
            output = self.monkeypatch.chdir(arguments[0])
        else:
            assert program in PLAIN_SHELL, f"`{line}` is neither run nor in NOT_RUN"
            output = self.run(["sh", "-c", '"$@"', "sh", *words])
        if command.output:
            Path(command.output).write_text(output)

    def run(self, words, variables=None, stdin=""):
        done = subprocess.run(words, env=os.environ | (variables or {}), input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, f"{words}: {done.stderr}"
        assert not re.search("laggard: warning|No such file", done.stderr)
        return done.stdout

    def laggard(self, arguments, variables, piped):
        name = "report --watch" if "--watch" in arguments else arguments[0]
        if name == "up":  # It is running already. This reads its files as the block has left them.
            return settings_of(build_parser().parse_args(arguments))
        if name in READY:
            return self.start(name, arguments, variables)
        if name == "run":
            return self.run([*LAGGARD, *arguments[: arguments.index("--") + 1], *ENGINE], variables)
        if name == "move":
            with closing(Database.embedded(embedded_folder(Settings(data="stopped")))) as database:
                migrate(database)
            self.export(LAGGARD_DATA="stopped")
        if piped or variables:
            return self.run([*LAGGARD, *arguments], variables, Path("access.jsonl").read_text())
        done = self.cli(*arguments)
        assert done.code == 0, f"{arguments}: {done.err or done.out}"
        return done.out

    def start(self, name, arguments, variables):
        key = (*arguments, (os.environ | variables).get("LAGGARD_CLICKHOUSE"))
        if key in self.site.started:
            return
        self.site.started.add(key)
        # These outrank a config file, so its collector and socket are not used.
        data, ports = Path(f"data{len(self.site.started)}").absolute(), self.own_ports()
        own = {"LAGGARD_DATA": str(data), "LAGGARD_SOCKET": str(Settings(data=str(data)).socket_path)}
        own |= ports | {"LAGGARD_COLLECTOR": self.site.up.url}
        if "--tls-cert" in arguments:
            self.servers["tls_collector"] = f"https://127.0.0.1:{ports['LAGGARD_PORT']}"
        log = data.with_suffix(".log")
        process = self.stack.enter_context(background([*LAGGARD, *arguments], os.environ | variables | own, log))
        eventually(lambda: process.poll() is not None or re.search(READY[name], log.read_text()), what=f"see {log}")
        assert process.poll() is None, f"{arguments}: {log.read_text()}"


@contextmanager
def background(words, environment, log):
    with log.open("w") as file:
        process = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


@pytest.fixture
def terminal(site, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(site.files, tmp_path / "here"))
    with ExitStack() as stack:
        yield Terminal(site, cli, monkeypatch, stack)


@pytest.mark.parametrize("block", SH_BLOCKS, ids=lambda block: block.place)
def test_the_block_runs(block, terminal):
    found = list(commands(block))
    assert found
    for command in found:
        terminal.enter(command)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("terraform apply", "neither run nor"),
        ("laggard report --slowest 3", "unrecognized"),
        ("laggard report missing.json", "missing.json"),
        ("laggard report http://elsewhere.invalid", "no stand-in"),
        ("make nothing", "nothing"),
        ("docker build -f agent/Missing .", "agent/Missing"),
    ],
)
def test_a_wrong_command_fails(line, complaint, terminal):
    [command] = commands(Block("", "sh", line))
    with pytest.raises(AssertionError, match=complaint):
        terminal.enter(command)


def test_each_excuse_is_needed():
    lines = [f"{' '.join(command.words)} " for block in SH_BLOCKS for command in commands(block)]
    assert [start for start in NOT_RUN if not any(line.startswith(f"{start} ") for line in lines)] == []
