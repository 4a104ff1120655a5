"""What data.py makes and losses.py reads: an example, a micro-batch of them, and the totals of a step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from support import UserError
from support.rows.encoding import Sequence


@dataclass(frozen=True)
class Example:
    number: int  # in its Dataset
    sequences: list[Sequence]
    reference: np.ndarray | None  # (2,) the starting policy's log-probability of each reply, where that was computed
    row: Callable[[], dict[str, Any]] = lambda: {}  # reads the row that it came from, with all its columns
    advantages: np.ndarray | None = None  # of each sequence, where the model has sampled them


# A rank with nothing to do runs this, since under FSDP all ranks must run the same passes. It has no weight.
FILLER = Example(
    number=-1,
    sequences=[Sequence(np.zeros(2, np.uint32), np.zeros(2, np.float32))],
    reference=np.zeros(2, np.float32),
    advantages=np.zeros(1, np.float32),
)


@dataclass(frozen=True)
class Totals:
    """The sums of a step are divided by these, which count the whole step over all ranks."""

    examples: int
    weight: float  # the sum of the targets' absolute weights; in pairs, of the chosen replies' only
    tokens: int
    rejected: int = 0  # examples that have a reply which is rejected, or labelled false
    baseline: Tensor | float = 0.0  # KTO's
    figures: dict[str, Any] = field(default_factory=dict)  # known before the step, and logged with it


@dataclass(frozen=True)
class Batch:
    """One micro-batch: a flat row of T tokens, and a list of N targets from E examples."""

    tokens: Tensor  # (T,)
    position: Tensor  # (T,)
    attend: Callable[..., Tensor]  # a masks.Layout
    predictors: Tensor  # (N,) where the token before each target is in the row
    targets: Tensor  # (N,)
    weights: Tensor  # (N,) of either sign
    replies: Tensor  # (N,) each target's cell in a table of (E, 2) replies, chosen and rejected
    real: Tensor  # (E,) false for a filler
    reference: Tensor | None  # (E, 2), where it was computed
    numbers: list[int]  # of the examples
    keys_seen: int  # by all queries together, for counting FLOPs
    examples: list[Example] = field(default_factory=list)
    example_of: Tensor | None = None  # (N,) each target's example, counted within the batch
    sequence_of: Tensor | None = None  # (N,) and its sequence
    advantages: Tensor | None = None  # (N,) that of each target's sequence, where the model has sampled them
    layout_of_states: Any = None  # a `states.States`. `Run.forward` gives the loss a copy that has the layers

    @property
    def states(self) -> Any:
        if self.layout_of_states is None:
            raise UserError("The loss reads batch.states, which needs the option --output_hidden_states.")
        return self.layout_of_states
