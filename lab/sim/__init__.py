"""A simulated GPU under vLLM's real scheduler, step loop and output processor, with Laggard's real hooks.

`play` runs in the engine's venv, on a virtual clock, and writes what each process would have sent to its agent.
`recording` runs in the project's venv, and turns that into recording folders.
"""
