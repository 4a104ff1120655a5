"""Helpers that put a step, a batch or a mask in a form that can be compared with an independent one."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

import data
import tiny
import train
from support.rows.encoding import Sequence


def as_sgd(rate):
    """With no momentum and a vast epsilon, Adam is plain SGD. A step's change of the weights is then its gradient."""
    return {"adam_beta1": 0, "adam_epsilon": 2.0**40, "learning_rate": rate * 2.0**40}


def step_of(model, blueprint, options, lengths, device="cpu", sides=1):
    rng, examples = np.random.default_rng(lengths), []
    for number, length in enumerate(lengths):
        weights = np.float32(np.arange(length) >= length // 2)
        sequences = [Sequence(rng.integers(0, 256, length).astype(np.uint32), weights, side) for side in range(sides)]
        examples.append(data.Example(number, sequences, np.zeros(2, np.float32)))
    batches = [data.collate([example], options, 0, torch.device(device)) for example in examples]
    run = train.Run(options, torch.device("cpu"), blueprint.origin, blueprint.tokenizer, None, [], None, None)
    run.blueprint, run.model = blueprint, model
    scaler = SimpleNamespace(scale=lambda loss: loss)
    return partial(train.accumulate, run, batches, data.Totals(len(lengths), sum(lengths) / 2, 0), scaler)


def padded(rows):
    width = max(len(row["input_ids"]) for row in rows)
    columns = {"input_ids": tiny.EOS, "labels": -100, "attention_mask": 0}
    return {key: torch.tensor([r[key] + [pad] * (width - len(r[key])) for r in rows]) for key, pad in columns.items()}


def dense(forest, window=0):
    """From the paths alone: a token sees the earlier tokens of each sequence that it is in, and a pad sees itself."""
    mask = np.eye(len(forest.tokens), dtype=bool)
    for path in forest.paths:
        for at, index in enumerate(path):
            mask[index, path[max(at + 1 - window, 0) if window else 0 : at]] = True
    return mask
