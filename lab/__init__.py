"""Runs real vLLM under Laggard, for the engine tests. No part of the installed product."""
