"""The colours of causes and phases, wherever they are drawn.

Hues are Okabe and Ito's, which stay apart for colour-blind readers. They are too few to give each cause its own, so a
hue stands for a family of causes. All are of middle lightness, so they serve on light and dark themes.
"""

from typing import NamedTuple

BLUE, VERMILION, GREEN, PINK, ORANGE, SKY = "#1F7FC2", "#D55E00", "#009E73", "#CC79A7", "#E6AB00", "#6CC0F0"
GREY = "#9AA0A6"
# Phases are drawn beside causes, so they have hues that no cause has: violets in an engine, and olives around it.
PHASE_COLOURS = {
    "retry": "#5F6B1C",
    "frontend": "#B4C43C",
    "queue": "#CDBDF7",
    "prefill": "#6534CC",
    "handover": "#A5D68A",
    "decode": "#9F82EE",
    "preprocess": "#5558D9",
    "inference": "#A94FD6",
    "postprocess": "#DDB0EE",
    "network": "#6E9A2E",
}
OTHER_REQUESTS, ROOM, HOST, DEVICES, WARMING_UP, OUTSIDE = VERMILION, ORANGE, PINK, BLUE, SKY, GREEN  # The families.


class Look(NamedTuple):
    colour: str
    pattern: int  # From 0, which is solid, to 5. It tells the causes of one family apart.
