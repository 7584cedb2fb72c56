"""The model of an engine whose steps were recorded: what each step should cost, and where its time went.

A *tick* is a step's share of the wall clock, and a *position* is a moment counted in ticks: see `timeline`.
A *run* is one sequence doing the same work in consecutive steps, and a *turn* is a run of a request being judged.
A *sound* step met no known fault. A cause *claims* time in ticks, and the `ledger` grants what the work did not need.
"""
