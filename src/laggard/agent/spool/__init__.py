"""Batches that wait on the agent's disk for the collector."""

from laggard.agent.spool.queue import Spool

__all__ = ["Spool"]
