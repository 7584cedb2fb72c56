"""Figures as an alert says them."""


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if 0.1 <= share <= 0.99 else f"{100 * share:.3g}%"
