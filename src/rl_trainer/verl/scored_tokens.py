"""Which tokens of a micro-batch need a log-prob: those whose next token counts in the loss."""

from typing import Any

import torch
from torch import Tensor
from verl.utils.ulysses import slice_input_tensor


def in_packed_row(micro_batch: Any, padding: int, *, sequence_parallel: bool) -> Tensor:
    """Return the scored tokens' places in this rank's part of the row, which ends in `padding` tokens."""
    flags = torch.nn.functional.pad(flags_of(micro_batch), (0, padding))
    return _places(slice_input_tensor(flags, dim=0, padding=False) if sequence_parallel else flags)


def in_padded_rows(micro_batch: Any, attention_mask: Tensor) -> Tensor:
    """Return the scored tokens' places in the rows, laid end to end with their padding."""
    return _places(attention_mask.flatten())[_places(flags_of(micro_batch))]


def flags_of(micro_batch: Any) -> Tensor:
    """Return a flag for each token of the sequences, laid end to end. A loss mask covers a sequence's end."""
    offsets, mask = micro_batch["input_ids"].offsets(), micro_batch["loss_mask"]
    flags = torch.zeros_like(micro_batch["input_ids"].values())
    if mask.is_nested:
        before = (offsets[1:] - mask.offsets()[1:]).repeat_interleave(mask.offsets().diff())
        (places,) = mask.values().nonzero(as_tuple=True)
        counted = before[places] + places
    elif "attention_mask" in micro_batch:  # verl's older trainer pads the responses to one width.
        prompts = micro_batch["attention_mask"][:, : -mask.size(1)].sum(1)
        rows, columns = mask.nonzero(as_tuple=True)
        counted = (offsets[:-1] + prompts)[rows] + columns
    else:
        return flags + 1
    return flags.index_fill(0, counted, 1).roll(-1)


def _places(flags: Tensor) -> Tensor:
    """Return the flagged places, and at least one, as every rank must join in FSDP's collectives."""
    (places,) = flags.nonzero(as_tuple=True)
    return places if len(places) else places.new_zeros(1)
