"""Every name of torch that we use and that it does not publish, with the reason."""

import torch


def set_allocator_settings(settings: str) -> None:
    """The public way is a variable, which torch reads once. vLLM needs other settings while it starts."""
    torch._C._accelerator_setAllocatorSettings(settings)


def allow_graphs(count: int) -> None:
    """For each compiled function, on this thread. Before torch 2.13, `torch.compile` takes no such limit."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)
