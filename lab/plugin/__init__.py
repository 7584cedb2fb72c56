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
    if os.environ.get("LAB_NIXL_ON_CPU"):
        _take_host_memory_for_the_gpus()


def _take_host_memory_for_the_gpus() -> None:
    """SGLang tells NIXL that its KV cache is on a GPU, whatever the device."""
    from nixl._api import nixl_agent

    from .injector import _after

    _after(nixl_agent, "__init__", lambda agent: agent.nixl_mems.update(VRAM=agent.nixl_mems["DRAM"]))


def _force_async_scheduling() -> None:
    """It is the default on GPUs, and vLLM turns it off on CPUs."""
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config.__func__

    def check_then_force(cls, config) -> None:
        check(cls, config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = classmethod(check_then_force)
