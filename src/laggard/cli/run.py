"""`laggard run`, which starts the engine whatever happens to Laggard, and how the recorder gets into the engine."""

import argparse
import json
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import laggard
from laggard.cli.parser import settings_of
from laggard.cli.supervisor import Supervisor
from laggard.cli.switch import tell_exit
from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.records import wire
from laggard.runtime.config.settings import FIELDS, VARIABLE_PREFIX, Settings

AGENT_WAIT_S = 5  # A short-lived engine would be gone before the agent listened.
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_OF_THE_RECORDER = (
    *(wire.SOCKET_ENV, wire.REPLICA_ENV, wire.LABELS_ENV),
    *(wire.TENANT_HEADER_ENV, wire.SAMPLE_COLLECTIVES_ENV),
)
_OF_THE_AGENT = ("scrape", "scrape_hz", "gpu_hz", "own_gpus", "host_hz", "trace_sample", "trace_kb_per_s", "spool_mb")
_OF_THE_COLLECTOR = (
    *("slo", "webhook", "webhook_secret", "flow", "histograms"),
    *("clickhouse", "cluster", "judges", "retention", "store_gb", "store_memory_mb"),
)
_OF_ITS_CALLERS = (
    *("collector", "dashboard_url", "write_token", "read_token", "write_token_file", "read_token_file"),
    *("tls_cert", "tls_key", "tls_ca"),
)
_PACKAGE = Path(laggard.__file__).parent
_INFO = f"laggard-{laggard.__version__}.dist-info"
_MARK = ".laggard-recorder"  # Says that what is named laggard in this folder may be replaced.


def run(args: argparse.Namespace) -> int:
    command = args.engine[1:] if args.engine[:1] == ["--"] else args.engine
    if not command:
        raise LaggardError("no engine to run; write it like `laggard run -- vllm serve MODEL`")
    if not shutil.which(command[0]):
        say(f"{command[0]}: no such command; activate the engine's environment, or give its full path")
        return 127
    # Blocked before any thread starts, so that `_wait` gets each signal and can tell who sent it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with ExitStack() as cleanup:
        environment, supervisor, run_id = _plain_environment(), None, os.urandom(8).hex()
        try:
            settings = settings_of(args, lambda why: say(f"warning: a setting is left out: {why}"))
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="laggard-", ignore_cleanup_errors=True))
            link_into(Path(folder))
            environment = _recording_environment(settings, folder, run_id)
            supervisor = cleanup.enter_context(Supervisor(settings, run_id))
            _start_parts(supervisor, settings)
        except Exception as error:
            say(f"warning: the engine runs without Laggard: {error}")
        try:
            defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these, and the engine would inherit that.
            pid = os.posix_spawnp(command[0], command, environment, setsigmask=(), setsigdef=defaults)
        except OSError as error:
            say(f"{command[0]}: cannot be run ({error.strerror}); check that it is a program")
            return 126
        status, asked_to_stop = _wait(pid, supervisor)
        if supervisor:
            tell_exit(settings.socket_path, wire.Exited(run_id, pid, status, asked_to_stop))
            supervisor.report_failures(wait_s=10)
        return status if status >= 0 else 128 - status  # As in a shell.


def _start_parts(supervisor: Supervisor, settings: Settings) -> None:
    supervisor.start_or_stand_by()
    if settings.upstream:
        # The engine inherits this, so if `run` is killed, the proxy serves for as long as the engine does.
        os.set_inheritable(supervisor.start("proxy").lifeline, True)
    for name in {"agent", "proxy"} & supervisor.parts.keys():
        supervisor.parts[name].wait(AGENT_WAIT_S)
    supervisor.tend()
    if unused := _unused_settings(settings, has_agent=not supervisor.standing_by):
        other = "the Laggard that already runs" if supervisor.standing_by else "the collector that records are sent to"
        say(f"warning: these settings have no effect here, so give them to {other}: {', '.join(unused)}")
    if supervisor.standing_by:
        say(f"recording through the agent that already runs on {settings.data_dir}, which keeps its own ports")
    elif "agent" in supervisor.parts:
        say(f"recording. {supervisor.addresses()}")
        return
    if "proxy" in supervisor.parts:
        say(f"the proxy listens on {settings.local_url(settings.proxy_port)}")


def _wait(pid: int, supervisor: Supervisor | None) -> tuple[int, bool]:
    """The engine's exit code, or minus the signal that ended it; and whether it was asked to stop."""
    asked_to_stop = False
    while True:
        received = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, 0.2)
        # An engine may take a hang-up as a cue to reload, and serve on.
        asked_to_stop |= received is not None and received.si_signo in (signal.SIGTERM, signal.SIGINT)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status), asked_to_stop
        # The terminal sends Ctrl-C to the engine too, and a second one makes some engines skip their clean-up.
        typed = received and received.si_signo in _FROM_KEYBOARD and received.si_code > 0
        if received and received.si_signo in _PASSED_ON and not typed:
            os.kill(pid, received.si_signo)
        if supervisor:
            supervisor.tend()


def _plain_environment() -> dict[str, str]:
    """For the engine. Laggard's other settings hold tokens and passwords, and an engine may log its environment."""
    kept = (name for name in os.environ if name in _OF_THE_RECORDER or not name.startswith(VARIABLE_PREFIX))
    return {name: os.environ[name] for name in kept}


def _recording_environment(settings: Settings, recorder_folder: str, run_id: str) -> dict[str, str]:
    environment = _plain_environment()
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [recorder_folder, environment.get("PYTHONPATH")]))
    environment[wire.SOCKET_ENV] = str(settings.socket_path)
    environment[wire.RUN_ENV] = run_id
    environment[wire.REPLICA_ENV] = settings.replica
    environment[wire.LABELS_ENV] = json.dumps(settings.labels)
    environment[wire.TENANT_HEADER_ENV] = settings.tenant_header
    environment[wire.SAMPLE_COLLECTIVES_ENV] = str(int(settings.sample_collectives))
    if "VLLM_PLUGINS" in environment:  # When set, vLLM loads only the plugins named there.
        environment["VLLM_PLUGINS"] += ",laggard"
    if environment.get("SGLANG_PLUGINS"):  # Likewise, except that an empty list allows all.
        environment["SGLANG_PLUGINS"] += ",laggard"
    return environment


def _unused_settings(settings: Settings, has_agent: bool) -> list[str]:
    """The names of those that were given for a part which this `run` does not start."""
    unused: tuple[str, ...] = (*_OF_THE_AGENT, *_OF_THE_COLLECTOR, *_OF_ITS_CALLERS)
    if has_agent:
        unused = _OF_THE_COLLECTOR if settings.collector else ()
    defaults = Settings()
    return [name for name in FIELDS if name in unused and getattr(settings, name) != getattr(defaults, name)]


def recorder(args: argparse.Namespace) -> int:
    folder = Path(args.folder).absolute()
    umask = os.umask(0o022)  # The engine is another user.
    try:
        _copy_into(folder)
    finally:
        os.umask(umask)
    say(f"an engine records when it has {folder} on its PYTHONPATH and {wire.SOCKET_ENV} set to an agent's socket")
    return 0


def link_into(folder: Path) -> None:
    """For an engine on this file system: Laggard and its entry point, and none of the packages beside it."""
    (folder / "laggard").symlink_to(_PACKAGE)
    _write(folder, _entry_points())


def _entry_points() -> dict[Path, bytes]:
    """The files by which an engine finds its plugin. The entry points are those that Laggard was installed with."""
    plugins = (each for each in metadata.distribution("laggard").entry_points if each.group != "console_scripts")
    listed = "".join(f"[{each.group}]\n{each.name} = {each.value}\n" for each in plugins)
    about = f"Metadata-Version: 2.1\nName: laggard\nVersion: {laggard.__version__}\n"
    return {Path(_INFO, "METADATA"): about.encode(), Path(_INFO, "entry_points.txt"): listed.encode()}


def _copy_into(folder: Path) -> None:
    # The entry point is deleted first and written last, so an engine never loads half a copy.
    wanted = _contents(_PACKAGE.parent, list(_PACKAGE.rglob("*.py"))) | _entry_points()
    earlier = [*folder.glob("laggard-*.dist-info"), *folder.glob("laggard")]
    if earlier and not (folder / _MARK).exists():
        raise LaggardError(f"{earlier[-1]} was not put there by `laggard recorder`; give a new or empty folder")
    if _contents(folder, [path for each in earlier for path in each.rglob("*")]) == wanted:
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    for each in earlier:
        shutil.rmtree(each)
    _write(folder, wanted)


def _contents(folder: Path, paths: list[Path]) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file() and path.suffix != ".pyc"}


def _write(folder: Path, files: dict[Path, bytes]) -> None:
    for name, content in files.items():
        draft = folder / name.with_suffix(".part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(folder / name)
