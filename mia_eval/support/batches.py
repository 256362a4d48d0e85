"""Batches that fit themselves to memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mia_eval.support.heap import LARGEST_REUSED
from mia_eval.support.rehearsal import Pace, rehearsing

_CPU_BYTES = 512 << 20
_MPS_BYTES = 2 << 30
_SHARE_OF_GPU = 0.2
_LARGEST = 1024


def fit_batch(function: Callable[[Tensor], Tensor], example: Tensor) -> int:
    """How many samples like this batch of one can go through `function` and back at once."""
    saved: dict[int, int] = {}

    def weigh(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(weigh, lambda tensor: tensor):
        output = function(example.detach().clone().requires_grad_())
    sizes, device = [*saved.values(), example.nbytes, output.nbytes], example.device
    if device.type == "cuda":  # the total, not what is free, so that the same card gives the same plan
        fitting = int(torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_GPU) // sum(sizes)
    elif device.type == "cpu":  # it is fastest with the largest batch whose memory is still reused
        fitting = min(_CPU_BYTES // sum(sizes), LARGEST_REUSED * 2 // 3 // max(sizes))
    else:
        fitting = _MPS_BYTES // sum(sizes)
    return max(1, min(_LARGEST, fitting))


def in_batches[T](work: Callable[[slice], T], count: int, batch: int) -> Iterator[T]:
    """Do `work` on even slices of `count` items. A slice that runs out of memory is done again in halves."""
    start, pace = 0, Pace()
    understudies: dict[int, T] = {}  # by size: what a rehearsal gives in place of a slice's own result
    while start < count:
        slices_left = -((start - count) // batch)
        size = -((start - count) // slices_left)
        try:
            if size in understudies and pace.skips():
                result = understudies[size]
            else:
                with pace.round():
                    result = work(slice(start, start + size))
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not _is_out_of_memory(error):
                raise
            batch = size // 2
            continue
        if rehearsing():
            understudies[size] = result
        start += size
        yield result


def map_batches(function: Callable[[Tensor], Tensor], inputs: Tensor, batch: int) -> Tensor:
    return torch.cat(list(in_batches(lambda part: function(inputs[part]), len(inputs), batch)))


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has an exception for this. MPS and the CPU say so in words."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
