"""`nvidia-smi -q -x`: one document, or with `-l` many."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.parsers.expat import ErrorString

from laggard.files.file import File, Reader, Row
from laggard.files.gpus.readings import NO_TIME, counter_field, reading, reason_bit, throttle_mask
from laggard.files.tables.moments import EPOCH_NS, Dates, note_zone
from laggard.files.tables.table import label
from laggard.records.rows import GpuSample

MAX_DOCUMENT_CHARS = 32 << 20
_OPEN, _CLOSE = "<nvidia_smi_log", "</nvidia_smi_log>"
_POWER = ("gpu_power_readings", "power_readings")
# Where each reading is, newest driver first.
_PATHS = {
    "sm_clock_mhz": ["clocks/sm_clock", "clocks/graphics_clock"],
    "max_sm_clock_mhz": ["max_clocks/sm_clock", "max_clocks/graphics_clock"],
    "memory_clock_mhz": ["clocks/mem_clock"],
    "temperature_c": ["temperature/gpu_temp"],
    "memory_temperature_c": ["temperature/memory_temp"],
    "power_w": [f"{part}/{kind}power_draw" for part in _POWER for kind in ("", "instant_", "average_")],
    "power_limit_w": [f"{part}/{kind}power_limit" for part in _POWER for kind in ("current_", "enforced_", "")],
    "utilization_percent": ["utilization/gpu_util"],
    "memory_utilization_percent": ["utilization/memory_util"],
    "memory_used_bytes": ["fb_memory_usage/used", "memory_usage/used"],
    "memory_total_bytes": ["fb_memory_usage/total", "memory_usage/total"],
}
# Older drivers give a total for single and for double bits; newer ones a count for each kind of memory.
_ECC = {
    "ecc_corrected_total": ("single_bit/total", "_correctable"),
    "ecc_uncorrected_total": ("double_bit/total", "_uncorrectable"),
}


def recognises(file: File) -> bool:
    return _OPEN in file.head and not file.head.lstrip().startswith(("{", "["))


def read(file: File) -> Iterator[Row]:
    dates = Dates(file.options.zone)
    for line, log in _documents(file):
        if log.find("gpu") is None:
            file.skip(f"line {line}", "it lists no GPU")
        for stamp, gpus in _rounds(log):
            # A GPU's place is its index only when all are listed.
            has_all = log.findtext("attached_gpus") == str(len(gpus))
            for position, gpu in enumerate(gpus):
                try:
                    t_ns = _time_ns(file, stamp, dates) or file.saved_ns + line
                    yield _sample(gpu, t_ns, position if has_all else None)
                except ValueError:
                    file.skip(f"line {line}", "its timestamp or a reading is one that no GPU can have")


def _rounds(log: Element) -> list[tuple[str, list[Element]]]:
    """Each timestamp with the GPUs that follow it."""
    rounds: list[tuple[str, list[Element]]] = [("", [])]
    for child in log:
        if child.tag == "timestamp":
            rounds.append(((child.text or "").strip(), []))
        elif child.tag == "gpu":
            rounds[-1][1].append(child)
    return rounds


def _documents(file: File) -> Iterator[tuple[int, Element]]:
    """Each root element with its first line. The prolog is never parsed, so no DTD is read and no entity defined."""
    parts: list[str] = []
    first = size = whole = 0
    for number, line in file.lines():
        for part in re.split(f"(?={_OPEN})|(?<={_CLOSE})", line) if "nvidia_smi_log" in line else [line]:
            if part.startswith(_OPEN):
                if parts:
                    file.skip(f"line {first}", "its document is cut off")
                parts, first, size = [], number, 0
            elif not parts:
                continue
            parts.append(part)
            if (size := size + len(part)) > MAX_DOCUMENT_CHARS:
                raise file.refusal(f"a document of over {MAX_DOCUMENT_CHARS >> 20} MiB; check the path", first)
            if part.endswith(_CLOSE):
                yield first, _parse(file, "".join(parts), first)
                parts, whole = [], whole + 1
    if parts and not whole:
        raise file.refusal(f"cut off before {_CLOSE}; copy or save it again", number)
    if parts:
        file.skip(f"line {first}", "its document is cut off")


def _parse(file: File, text: str, first_line: int) -> Element:
    try:
        # nvidia-smi does not escape process names, and they are not kept.
        return fromstring(re.sub("<process_name>.{0,4096}?</process_name>", "", text))
    except ParseError as error:
        line = first_line + error.position[0] - 1
        raise file.refusal(f"not sound XML ({ErrorString(error.code)}); save it again", line) from None


def _time_ns(file: File, stamp: str, dates: Dates) -> int | None:
    if not stamp:
        file.note_once(NO_TIME)
        return None
    note_zone(file)
    if (t_ns := dates(stamp)) not in EPOCH_NS:
        raise ValueError("out of range")
    return t_ns


def _sample(gpu: Element, t_ns: int, index: int | None) -> GpuSample:
    uuid = label(gpu.findtext("uuid", "")) or label(gpu.get("id", "")) or f"gpu{index or 0}"
    sample = GpuSample(t_ns, uuid, name=label(gpu.findtext("product_name", "")), index=index)
    for field, paths in _PATHS.items():
        values = (reading(field, gpu.findtext(path, "")) for path in paths)
        setattr(sample, field, next((value for value in values if value is not None), None))
    reasons = [each for part in gpu if part.tag.startswith("clocks_") for each in part]
    sample.throttle_mask = throttle_mask([(bit, each.text or "") for each in reasons if (bit := reason_bit(each.tag))])
    for each in reasons:
        if counter := counter_field(each.tag):
            setattr(sample, counter, reading(counter, each.text or ""))
    for field, (old_path, kind) in _ECC.items():
        counts = gpu.findall(f"ecc_errors/volatile/{old_path}")
        counts += [each for each in gpu.findall("ecc_errors/volatile/*") if kind in each.tag]
        known = [count for each in counts if (count := reading(field, each.text or "")) is not None]
        setattr(sample, field, sum(known) if known else None)
    pids = ((each.text or "").strip() for each in gpu.findall("processes/process_info/pid"))
    sample.pids = [int(pid) for pid in pids if pid.isdecimal()]
    return sample


READER = Reader("nvidia-smi XML", recognises, read)
