"""Builds and runs the Dockerfiles without a container engine. This machine's /usr and Python stand in for the base."""

import contextlib
import ctypes
import fnmatch
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import psutil

from lab.process import eventually
from tests.deploy.files import ROOT, instructions, run, tool

_CLONE_NEWNET = 0x40000000
_ETC = ("alternatives", "hosts", "ld.so.cache", "nsswitch.conf", "pip.conf", "resolv.conf", "ssl")
_BASE = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", sys.base_prefix, *(f"/etc/{name}" for name in _ETC))


@dataclass
class Image:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": f"{sys.base_prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"})
    workdir: str = "/"
    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=list)

    def __post_init__(self):
        (self.root / "tmp").mkdir(parents=True)
        (self.root / "tmp").chmod(0o1777)

    def path(self, inside):
        return self.root / Path(self.workdir, inside).relative_to("/")

    def sandbox(self, mounts=()):
        options = ["--die-with-parent", "--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc"]
        for source, target, read_only in [*((path, path, True) for path in _BASE if Path(path).exists()), *mounts]:
            self.path(target).parent.mkdir(parents=True, exist_ok=True)  # bwrap would make it for root alone.
            options += ["--ro-bind" if read_only else "--bind", source, target]
        return [*options, "--chdir", self.workdir]


def build(part, folder):
    context, stages = _context(folder / "context"), {}
    for word, rest in instructions(part):
        if word == "FROM":
            image = stages[rest.partition(" AS ")[2]] = Image(folder / f"stage{len(stages)}")
        elif word == "COPY":
            *sources, target = rest.split()
            origin = stages[sources.pop(0).removeprefix("--from=")].root if rest.startswith("--from=") else context
            for source in sources:
                image.path(target).parent.mkdir(parents=True, exist_ok=True)
                run("cp", "-a", origin / source.lstrip("/"), image.path(target))
        elif word == "RUN":
            index = {name: os.environ[name] for name in ("PIP_INDEX_URL", "PIP_CERT") if name in os.environ}
            run("bwrap", *image.sandbox(), "sh", "-c", rest, env=index | image.env)
        elif word in ("ENV", "ARG"):
            image.env |= dict(Template(pair).substitute(image.env).split("=", 1) for pair in rest.split())
        elif word == "WORKDIR":
            image.workdir = rest
            image.path(rest).mkdir(parents=True)
        elif word == "USER":
            image.user = rest
        elif word in ("ENTRYPOINT", "CMD"):
            setattr(image, word.lower(), json.loads(rest))
        else:
            assert word == "EXPOSE", f"teach this builder {word}"
    return image


def _context(folder):
    everything, *rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] != "#"]
    assert everything == "*"
    folder.mkdir(parents=True)
    run("cp", "-r", "--parents", *[rule[1:] for rule in rules if rule[0] == "!"], folder, cwd=ROOT)
    for path in sorted(folder.rglob("*"), reverse=True):
        if any(fnmatch.fnmatch(path, rule) for rule in rules if rule[0] != "!"):
            shutil.rmtree(path)
    return folder


class Container:
    """Without capabilities, on a read-only root. It is PID 1 unless it joins the namespace of the process `beside`."""

    def __init__(self, image, command, log, *, env, mounts, user=None, beside=None):
        uid, gid = (user or image.user).split(":")
        options = ["--remount-ro", "/", *([] if beside else ["--unshare-pid", "--as-pid-1"])]
        enter = [tool("nsenter"), "--target", beside, "--pid", "--mount"] if beside else []
        become = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--bounding-set=-all"]
        words = [*enter, tool("bwrap"), *image.sandbox(mounts), *options, *become, "--inh-caps=-all", *command]
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, words)), env=image.env | env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def main(self):
        below = psutil.Process(self.process.pid).children(recursive=True)
        return next(process for process in below if process.name() != "bwrap")

    def wait_until(self, check, timeout_s=120):
        def alive_and_true():
            assert self.process.poll() is None, self.log[-6000:]
            return check()

        return eventually(alive_and_true, timeout_s, f"see {self._log}")

    def stop(self, grace_s):
        self.main.send_signal(signal.SIGTERM)
        return self.process.wait(grace_s)

    def kill(self):
        if self.process.poll() is None:
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.kill()
            self.process.wait()


@contextlib.contextmanager
def pid_namespace():
    """The pid of its first process."""
    pause = subprocess.Popen([tool("unshare"), "--pid", "--mount-proc", "--kill-child", "sleep", "infinity"])
    try:
        yield eventually(lambda: [p.pid for p in psutil.Process(pause.pid).children() if p.name() == "sleep"])[0]
    finally:
        pause.kill()
        pause.wait()


@contextlib.contextmanager
def private_network(addresses):
    """Moves this thread, and what it starts, to a network with no way in or out, where each port is free."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(_CLONE_NEWNET) == 0, f"these tests need root: {os.strerror(ctypes.get_errno())}"
        try:
            run("ip", "link", "set", "lo", "up")
            for address in addresses:
                run("ip", "address", "add", f"{address}/32", "dev", "lo")
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0
