"""An agent whose wall clock is off by the seconds that a file holds: python -m lab.chaos.agent FILE."""

import sys
import time
from pathlib import Path

from laggard.agent.clock import Clock
from laggard.agent.service import Agent
from laggard.cli.parts import stop_on_signals
from laggard.runtime.config.loading import load_settings
from laggard.runtime.folders import locked

if __name__ == "__main__":
    settings, offset = load_settings({}), Path(sys.argv[1])
    with locked(settings.data_dir, "agent"):
        clock = Clock(epoch_ns=lambda: time.time_ns() + int(offset.read_text()) * 10**9)
        Agent(settings, clock).run(stop_on_signals())
