"""Lay a padded batch out for one forward: with no padding, and with each shared prompt once."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.attention.varlen import VarlenMetadata
from ..kernels.recurrent.segments import Segments
from ..layers.attention import VarlenAttention
from ..layers.recurrent.varlen import VarlenRecurrence


@dataclass(frozen=True)
class TokenLayout:
    """Which of a [rows, columns] batch's tokens go through the model. Its tensors are on the host.

    Attributes:
        sources: For each token of the forward, its index in the flattened batch.
        slots: For each place in the flattened batch, the forward's token that stands for it, or -1 for none.
        counts: For each token of the forward, how many real tokens of the batch it stands for. Padding counts 0.
        segment_lengths: The lengths of the packed segments, or None if the batch keeps its shape.
        prefixes: For each segment, the number of the segment that comes before it, if any. The segments with none
            come first, so that a recurrence has each prompt's final state before it starts on the completions.
    """

    sources: Tensor
    slots: Tensor
    counts: Tensor
    segment_lengths: list[int] | None = None
    prefixes: list[int | None] | None = None

    def backends(
        self, device: torch.device, batch_invariant: bool = False
    ) -> tuple[VarlenAttention, VarlenRecurrence] | tuple[None, None]:
        """Return the attention and the recurrence over the segments. A batch that keeps its shape needs neither."""
        if self.segment_lengths is None or self.prefixes is None:
            return None, None
        return (
            VarlenAttention(VarlenMetadata.build(self.segment_lengths, self.prefixes, device), batch_invariant),
            VarlenRecurrence(Segments.build(self.segment_lengths, self.prefixes, device)),
        )


def padded_layout(mask: Tensor) -> TokenLayout:
    """Keep the batch as it is. `mask` [rows, columns] is true for real tokens."""
    every = torch.arange(mask.numel())
    return TokenLayout(every, every, mask.flatten().long())


def sequence_starts(position_ids: Tensor) -> Tensor:
    """Mark where a sequence begins. As in transformers, that is wherever the positions do not count on."""
    return position_ids.diff(dim=1, prepend=position_ids[:, :1]) != 1


def unmoved_layout(starts: Tensor) -> TokenLayout:
    """Keep one row as it is, with a segment for each of the sequences that are packed in it."""
    lengths = starts[0].cumsum(0).bincount()[1:].tolist()
    return replace(padded_layout(torch.ones_like(starts)), segment_lengths=lengths, prefixes=[None] * len(lengths))


def trailing_padding(input_ids: Tensor, scored: Tensor, starts: Tensor) -> Tensor:
    """Mark the padding of rows that have no mask. TRL's collator adds it as a last sequence of one unscored id."""
    numbers = starts.cumsum(1)
    is_last = (numbers == numbers[:, -1:]) & (numbers > 1)
    is_real = is_last & (scored | (input_ids != input_ids[:, -1:]))
    return is_last & ~is_real.any(1, keepdim=True)


def packed_layout(input_ids: Tensor, mask: Tensor, scored: Tensor, starts: Tensor) -> TokenLayout:
    """Lay the sequences end to end. All arguments are [rows, columns] on the host.

    `scored` marks the tokens whose output is needed, and `starts` those that begin a sequence. The tokens before a
    sequence's first scored one are its prompt. Sequences with the same prompt share it, as in the rollout.
    """
    real = mask.flatten().nonzero()[:, 0]
    sequences = real.tensor_split(starts.flatten()[real].nonzero()[1:, 0])
    by_prompt: dict[bytes, list[Tensor]] = defaultdict(list)
    for places in sequences:
        needed = scored.flatten()[places].nonzero()
        prompt_length = int(needed[0]) if len(needed) else len(places) - 1
        by_prompt[input_ids.flatten()[places[:prompt_length]].numpy().tobytes()].append(places)

    segments: list[Tensor] = []
    prefixes: list[int | None] = []
    slots = torch.full((mask.numel(),), -1)
    total = 0

    def add_segment(copies: list[Tensor], prefix: int | None) -> int:
        nonlocal total
        for places in copies:
            slots[places] = torch.arange(total, total + len(places))
        total += len(copies[0])
        segments.append(copies[0])
        prefixes.append(prefix)
        return len(segments) - 1

    continuations: list[tuple[Tensor, int]] = []
    for prompt, group in by_prompt.items():
        shared = len(prompt) // input_ids.itemsize if len(group) > 1 else 0
        if shared:
            prefix = add_segment([places[:shared] for places in group], None)
            continuations += [(places[shared:], prefix) for places in group]
        else:
            for places in group:
                add_segment([places], None)
    for places, prefix in continuations:
        add_segment([places], prefix)
    return TokenLayout(torch.cat(segments), slots, slots[real].bincount(), list(map(len, segments)), prefixes)
