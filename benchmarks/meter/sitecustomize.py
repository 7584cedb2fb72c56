"""With this folder on its PYTHONPATH, an engine under `laggard run` starts the meter before it loads any plugin."""

import os

if os.environ.get("LAGGARD_RUN") and not os.environ.get("LAGGARD_SUPERVISED"):
    import hook_meter

    hook_meter.install()
