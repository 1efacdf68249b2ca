"""Every name of torch that we use and that it does not publish, with the reason."""

import torch


def set_allocator_settings(settings: str) -> None:
    """The public way is a variable, which torch reads once. vLLM needs other settings while it starts."""
    torch._C._accelerator_setAllocatorSettings(settings)
