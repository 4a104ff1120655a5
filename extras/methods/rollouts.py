"""A rollout's sequences: as trees in micro-batches, and in a checkpoint between two of its updates."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

import data
import masks
from run import Run
from support import files, ranks
from support.batch import FILLER, Batch, Example, Totals
from support.options import Options
from support.rows.encoding import Sequence

_FILE = "rollout.safetensors"


@dataclass
class Rollout:
    """Each list has an item for each sequence that is trained."""

    totals: Totals
    targets: int  # those with no advantage too
    groups: list[int] = field(default_factory=list)  # which of the step's rows it is for
    sequences: list[Sequence] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    old: list[np.ndarray] = field(default_factory=list)  # as in `Sampled`. Only a stored rollout has them here


@dataclass(frozen=True)
class Sampled(Batch):
    """A micro-batch of a rollout. These tensors have a log-probability of each target, (N,)."""

    starting: Tensor | None = None  # under the starting policy, for the KL term
    old: Tensor | None = None  # under the policy that sampled, if the rollout has several updates
    is_first_update: bool = True  # that one fills in `old`
    targets_in_step: int = 1


# Micro-batches


def my_batches(run: Run, step: int, rollout: Rollout) -> list[Sampled]:
    prompts = run.dataset.take(run.plan.numbers(step))
    examples = []
    for group, indices in groupby(range(len(rollout.groups)), rollout.groups.__getitem__):
        for tree in _trees({index: rollout.sequences[index].ids for index in indices}, run.options):
            sequences = [rollout.sequences[index] for index in tree]
            advantages = np.array([rollout.advantages[index] for index in tree], np.float32)
            examples.append(replace(prompts[group], sequences=sequences, advantages=advantages))

    stored = dict(zip(map(id, rollout.sequences), rollout.old))
    batches = []
    for batch in data.my_batches(examples, run.options, run.pad_id, run.device):
        old = torch.zeros_like(batch.weights) if stored or run.options.num_iterations > 1 else None
        if stored and (sequences := _sequences_in(batch)):
            old = masks.to_device(np.concatenate([stored[id(sequence)] for sequence in sequences]), run.device)
        batches.append(Sampled(**vars(batch), old=old, targets_in_step=rollout.targets))
    return batches


def _trees(group: dict[int, np.ndarray], options: Options) -> list[list[int]]:
    """An example is never split, so a group's sequences make as many as it takes for each to fit a micro-batch."""
    trees: list[list[int]] = []
    room = 0
    before = np.zeros(0, np.uint32)
    for index in sorted(group, key=lambda index: group[index].tobytes()):  # then neighbours share the most
        ids = group[index]
        shared = masks.shared_length(before, ids) if options.share_prefixes and options.packing else 0
        if not shared or len(ids) - shared > room:
            trees.append([])
            room = (options.micro_batch_tokens or 0) - shared
        trees[-1].append(index)
        room -= len(ids) - shared
        before = ids
    return list(map(sorted, trees))


def _sequences_in(batch: Batch) -> list[Sequence]:
    return [sequence for example in batch.examples if example is not FILLER for sequence in example.sequences]


def share_saved(run: Run, rollout: Rollout, batches: list[Sampled]) -> float:
    """Return the share of the sequences' tokens that the trees need not compute. Every rank must call it."""
    real: list[list[Example]] = [batch.examples for batch in batches if _sequences_in(batch)]
    computed = sum(ranks.gather(sum(data.row_length(examples, run.options) for examples in real)))
    apart = sum(len(data.input_ids(sequence, run.options)) for sequence in rollout.sequences)
    return max(1 - computed / apart, 0) if apart else 0


# In a checkpoint. It does not depend on the micro-batches, so any number of ranks can go on from it.


def write(rollout: Rollout, batches: list[Sampled], folder: Path) -> None:
    """`batches` are this rank's, after the first update. Every rank must call it."""
    index_of = {id(sequence): index for index, sequence in enumerate(rollout.sequences)}
    mine: dict[int, np.ndarray] = {}
    for batch in batches:
        assert batch.old is not None
        sequences = _sequences_in(batch)
        ends = np.cumsum([np.count_nonzero(sequence.weights) for sequence in sequences], dtype=int)
        mine |= {index_of[id(one)]: old for one, old in zip(sequences, np.split(batch.old.cpu().numpy(), ends))}
    old = dict(enumerate(rollout.old)) | {index: one for part in ranks.gather(mine) for index, one in part.items()}

    arrays: dict[str, np.ndarray] = {}
    for index, sequence in enumerate(rollout.sequences):
        arrays |= {f"{index}.ids": sequence.ids, f"{index}.weights": sequence.weights, f"{index}.old": old[index]}
    about = {"totals": asdict(rollout.totals), "targets": rollout.targets}
    about |= {"groups": rollout.groups, "advantages": rollout.advantages}

    def write_file() -> None:
        with files.open_private(folder / _FILE, "wb") as file:  # it has the rows' text
            file.write(safetensors.numpy.save(arrays, {"rollout": json.dumps(about)}))

    ranks.on_first(write_file)


def read(folder: Path) -> Rollout:
    with safetensors.safe_open(folder / _FILE, "numpy") as file:
        about = json.loads(file.metadata()["rollout"])
        rollout = Rollout(**about | {"totals": Totals(**about["totals"])})
        for index in range(len(rollout.groups)):
            rollout.sequences.append(Sequence(file.get_tensor(f"{index}.ids"), file.get_tensor(f"{index}.weights")))
            rollout.old.append(file.get_tensor(f"{index}.old"))
    return rollout
