"""Runs one GPU's probes, each when it is due, and keeps one's failure from the others."""

from dataclasses import dataclass, field

from laggard.agent.gpu_probes import notes, nvml
from laggard.agent.gpu_probes.device import NvmlDevice
from laggard.agent.gpu_probes.probes import PROBES, Probe, Values

# Support can come back, as when MIG is switched off.
RETRY_UNSUPPORTED_S = 10.0


@dataclass(slots=True)
class _Slot:
    probe: Probe
    due_s: float = 0.0
    values: Values = field(default_factory=dict)


class DeviceReader:
    def __init__(self, device: NvmlDevice) -> None:
        self.device = device
        self.gaps: dict[str, str] = {}  # What could not be read, and why. Other threads copy it.
        self._slots = [_Slot(probe) for probe in PROBES]

    def read(self, now_s: float) -> Values:
        """The fields of one sample. Raises only if the GPU is lost."""
        values: Values = {}
        for slot in self._slots:
            if now_s >= slot.due_s:
                self._run(slot, now_s)
            values.update(slot.values)
        return values

    def _run(self, slot: _Slot, now_s: float) -> None:
        label = slot.probe.label
        try:
            slot.values = slot.probe.read(self.device)
        except Exception as error:
            if nvml.is_lost(error):
                raise
            slot.values = {}
            slot.due_s = now_s + RETRY_UNSUPPORTED_S if nvml.is_unsupported(error) else now_s + _retry_s(slot.probe)
            self.gaps[label] = notes.reason(error)
            return
        slot.due_s = now_s + slot.probe.every_s
        if None not in slot.values.values():
            self.gaps.pop(label, None)
        elif any(value is not None for value in slot.values.values()):
            self.gaps[label] = notes.PARTLY_SUPPORTED
        else:
            self.gaps[label] = notes.UNSUPPORTED


def _retry_s(probe: Probe) -> float:
    return min(probe.every_s, 1.0)
