"""A model of each engine's scheduler. They know nothing of time: they are told how many jobs have arrived."""

from laggard.diagnosis.replay.schedulers import sglang, vllm

SCHEDULERS = {scheduler.name: scheduler for scheduler in (vllm.SCHEDULER, sglang.SCHEDULER)}
