"""`laggard run`: the engine starts whatever happens to Laggard."""

import argparse
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

from laggard.cli.parser import settings_of
from laggard.cli.run.environment import plain_environment, recording_environment, unused_settings
from laggard.cli.run.hand_over import link_into
from laggard.cli.supervisor import Supervisor
from laggard.cli.switch import tell_exit
from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.records import wire
from laggard.runtime.config.settings import Settings

AGENT_WAIT_S = 5  # A short-lived engine would be gone before the agent listened.
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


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
        environment, supervisor, run_id = plain_environment(), None, os.urandom(8).hex()
        try:
            settings = settings_of(args, lambda why: say(f"warning: a setting is left out: {why}"))
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="laggard-", ignore_cleanup_errors=True))
            link_into(Path(folder))
            environment = recording_environment(settings, folder, run_id)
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
    if unused := unused_settings(settings, has_agent=not supervisor.standing_by):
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
