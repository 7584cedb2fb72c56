"""Runs one GPU's probes, each when it is due, and keeps one's failure from the others."""

from laggard.agent.gpu_probes import notes, nvml
from laggard.agent.gpu_probes.device import NvmlDevice
from laggard.agent.gpu_probes.probes import PROBES, Probe, Values

# Support can come back, as when MIG is switched off.
RETRY_UNSUPPORTED_S = 10.0


class DeviceReader:
    """Runs one GPU's probes, each when it is due, and keeps one's failure from the others."""

    def __init__(self, device: NvmlDevice) -> None:
        self.gaps: dict[str, str] = {}  # What could not be read, and why. Other threads copy it.
        self._device = device
        self._due_s = dict.fromkeys(PROBES, 0.0)
        self._values: dict[str, Values] = {}  # By label: what each probe last gave.

    def read(self, now_s: float) -> Values:
        """The fields of one sample. Raises only if the GPU is lost."""
        for probe, due_s in self._due_s.items():
            if now_s >= due_s:
                self._due_s[probe] = now_s + self._run(probe)
        return {field: value for values in self._values.values() for field, value in values.items()}

    def _run(self, probe: Probe) -> float:
        """Returns the seconds until it is due again."""
        try:
            values = self._values[probe.label] = probe.read(self._device)
        except Exception as error:
            if nvml.is_lost(error):
                raise
            self._values[probe.label], self.gaps[probe.label] = {}, notes.reason(error)
            return RETRY_UNSUPPORTED_S if nvml.is_unsupported(error) else min(probe.every_s, 1.0)
        if missing := [*values.values()].count(None):
            self.gaps[probe.label] = notes.UNSUPPORTED if missing == len(values) else notes.PARTLY_SUPPORTED
        else:
            self.gaps.pop(probe.label, None)
        return probe.every_s
