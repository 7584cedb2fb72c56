"""The colours of causes and phases, wherever they are drawn.

Hues are Okabe and Ito's, which stay apart for colour-blind readers. No 23 hues do, so a hue stands for a family of
causes. All are of middle lightness, so they serve on a light theme and on a dark one.
"""

from typing import NamedTuple

from laggard.records.latency import PHASES

BLUE, VERMILION, GREEN, PINK, ORANGE, SKY = "#1F7FC2", "#D55E00", "#009E73", "#CC79A7", "#E6AB00", "#6CC0F0"
GREY = "#9AA0A6"
PHASE_COLOURS = dict(
    zip(PHASES, ("#6B6B6B", PINK, ORANGE, VERMILION, "#8C6BC8", BLUE, "#B8B03A", SKY, "#A8437A", GREEN), strict=True)
)
OTHER_REQUESTS, ROOM, HOST, DEVICES, WARMING_UP, OUTSIDE = VERMILION, ORANGE, PINK, BLUE, SKY, GREEN  # The families.


class Look(NamedTuple):
    colour: str
    pattern: int  # From 0, which is solid, to 5. It tells the causes of one family apart.
