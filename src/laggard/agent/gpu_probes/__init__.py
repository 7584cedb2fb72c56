"""Reads the GPUs through NVML. Whatever the driver does, no caller waits for it and nothing here raises."""

from laggard.agent.gpu_probes.monitor import GpuMonitor, survey

__all__ = ["GpuMonitor", "survey"]
