"""The binomial test."""

import math


def at_least(bad: int, total: int, share: float) -> float:
    """The chance of `bad` or more among `total`, if each is bad with the chance `share`."""
    if bad <= 0 or share >= 1:
        return 1.0
    if bad > total or share <= 0:
        return 0.0
    if bad < (total + 1) * share - 1:
        return 1 - at_most(bad - 1, total, share)
    ways = math.lgamma(total + 1) - math.lgamma(bad + 1) - math.lgamma(total - bad + 1)
    chance = term = math.exp(ways + bad * math.log(share) + (total - bad) * math.log1p(-share))
    for n in range(bad, total):
        term *= (total - n) / (n + 1) * share / (1 - share)
        chance += term
        if term <= 1e-9 * chance:
            break
    return min(chance, 1.0)


def at_most(bad: int, total: int, share: float) -> float:
    return at_least(total - bad, total, 1 - share)
