"""Who a rank's peers are, and what its lag is.

Peers should do equal work in a step: they are the ranks of one scheduler in one pipeline stage. Each data-parallel
engine has a scheduler of its own. Ranks are numbered by engine, then by stage, then within the stage, so in a pipeline
peers have the same rank // width. Where the width is not given, it is the scheduler's ranks over its stages.

A rank's lag in a step is its time outside collectives, less that of its slowest peer. It is above 0 only for the one
rank that all the others waited for.

`diagnosis.model.ranks` says this with NumPy, and `store.fragments` in SQL. A test compares them.
"""

STAGES_FLAG = "--pipeline-parallel-size"
STAGE_WIDTH_FLAG = "--tensor-parallel-size"
