"""Loaded into the test engine as `lab_plugin`."""

import os


def register() -> None:
    from . import injector

    injector.install()
    if os.environ.get("LAB_ASYNC"):
        _force_async_scheduling()


def register_in_sglang() -> None:
    from . import injector

    injector.install_in_sglang()


def _force_async_scheduling() -> None:
    """It is the default on GPUs, and vLLM turns it off on CPUs."""
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config.__func__

    def check_then_force(cls, config) -> None:
        check(cls, config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = classmethod(check_then_force)
