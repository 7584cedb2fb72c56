"""Runs real vLLM under Laggard, for the engine tests and the fault lab. No part of the installed product."""
