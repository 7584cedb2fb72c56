"""Records requests, steps and ranks from inside any engine. See `docs/ways-in/recorder.md`.

Standard library only. No call raises, blocks or waits for a GPU: what cannot be recorded is dropped and counted.
"""

from laggard.sdk.ranks import Rank
from laggard.sdk.recorder import Recorder
from laggard.sdk.requests import Request
from laggard.sdk.steps import Scheduler, Step

__all__ = ["Rank", "Recorder", "Request", "Scheduler", "Step"]
