"""The table that `nvidia-smi dmon` prints, under the names of a GPU log's fields."""

import re
from collections.abc import Iterator

from laggard.files.file import File
from laggard.files.tables.batches import Line
from laggard.files.tables.table import FileTable, Skip

_HEADER = re.compile(r"^\W*#\W*((?:(?:date|time)\W+)*gpu\W+(?:pwr|sm|mclk|fb|pviol)\b.*)", re.IGNORECASE | re.MULTILINE)
_CELL = re.compile(r'[^\s,;|"]+')
_NAMES = {
    "pwr": "power_w",
    "gtemp": "temperature_c",
    "mtemp": "memory_temperature_c",
    "sm": "utilization_percent",
    "mem": "memory_utilization_percent",
    "mclk": "memory_clock_mhz",
    "pclk": "sm_clock_mhz",
    "fb": "memory_used_mib",
    "sbecc": "ecc_corrected_total",
    "dbecc": "ecc_uncorrected_total",
}


class DmonTable(FileTable):
    def rows(self, skip: Skip = lambda line, why: None) -> Iterator[Line]:
        for number, line in self.file.lines():
            if (names := _names(line)) and names != self.names:
                raise self.refusal("a header with other columns begins here; save each table on its own", number)
            if (cells := _CELL.findall(line)) and not cells[0].startswith("#"):
                if len(cells) == len(self.names):
                    yield number, cells
                else:
                    skip(number, f"it does not have the table's {len(self.names)} cells")


def dmon_table(file: File) -> DmonTable | None:
    return DmonTable(file, names, headed=True, separator=" ") if (names := _names(file.head[:4000])) else None


def _names(text: str) -> list[str]:
    header = _HEADER.search(text[:4000]) if "#" in text else None
    return [_NAMES.get(name, name) for name in _CELL.findall(header[1].lower())] if header else []
