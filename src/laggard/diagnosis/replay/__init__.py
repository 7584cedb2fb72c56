"""Plays recorded traffic through a model of the engine's scheduler, on a virtual clock. Times are milliseconds.

`sample` keeps what is needed of the rows, and `baseline` learns each replica from that: `costs` from its steps, or
`fitted` from its requests. `fleet` routes the traffic under a change, `schedulers` decide who is in each step, and
`clock` says when each step ends. `docs/causes/changes.md` has the method.
"""
