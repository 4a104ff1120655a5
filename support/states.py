"""`batch.states`: every layer's state at every token. Only a run with --output_hidden_states imports this.

A script sets that option with `run.options = replace(run.options, output_hidden_states=True)`. Without it, the end
token is not fed, and the last block skips the tokens that predict no target. With it, a shared prefix is still computed
once, and each sequence gets its states.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from support.batch import FILLER, Example


@dataclass(frozen=True)
class States:
    """The hidden states of a micro-batch's sequences, end to end. They have A tokens in all, and no pads."""

    places: Tensor  # (A,) where each token is in the row. A shared prefix is there once, and here for each sequence
    sequence_of: Tensor  # (A,) each token's sequence
    real: Tensor  # (A,) false for a filler's tokens
    ends: Tensor  # (E, 2) the last token of each pair's two replies. Any other example has its own last, twice
    layers: list[Tensor] = field(default_factory=list)  # each is (T, D)

    def __getitem__(self, layer: int) -> Tensor:
        """Return (A, D). As in transformers, 0 is the embedding, 1 the first block's output, and -1 is normalised."""
        return self.layers[layer].index_select(0, self.places)


def lay_out(paths: list[np.ndarray], examples: list[Example], to_device: Callable[[np.ndarray], Tensor]) -> States:
    """`paths` has each sequence's places in the row."""
    lengths = [len(path) for path in paths]
    is_real = [example.number != FILLER.number for example in examples for _ in example.sequences]
    sequence_of = np.repeat(np.arange(len(lengths)), lengths)

    last_tokens = iter(np.cumsum(lengths) - 1)
    ends = []
    for example in examples:
        by_side = {sequence.side: next(last_tokens) for sequence in example.sequences}  # a later sequence wins
        ends.append([by_side[min(by_side)], by_side[max(by_side)]])
    return States(
        places=to_device(np.concatenate(paths)),
        sequence_of=to_device(sequence_of),
        real=to_device(np.repeat(is_real, lengths)),
        ends=to_device(np.array(ends)),
    )
