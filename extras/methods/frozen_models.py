"""A second model that a run only reads, such as a teacher or a reward model. Every rank holds all of it."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn

import masks
import model_utils
from model import Table
from support import hardware, hub
from support.batch import Batch
from support.models import model_files
from support.options import Options
from support.rows import tokenizer


class FrozenModel:
    """It is made in two steps, so that it can be checked before its weights are loaded. Every rank must take both."""

    def __init__(self, name: str) -> None:
        """`name` is a folder, an adapter or a hub id."""
        options = Options(model=name, max_steps=0)
        self.origin = hub.locate(options, weights=True)
        self.tok = tokenizer.load(self.origin.tokenizer, self.origin.config, options)

        options = hub.options_for(options, self.origin)
        blueprint = model_files.make_blueprint(self.origin, self.tok, options, [], least_vocab=0)
        self.config = blueprint.config
        self.tensor_names = set(blueprint.stored)

        # It covers the weights and the config's maths, and not where the files are.
        contents = repr([blueprint.source.identity, blueprint.source.weights_checksum])
        self.fingerprint = sha256(contents.encode()).hexdigest()[:16]

    def load(self, options: Options, device: torch.device, **modules: nn.Module) -> None:
        """Load it in the run's compute type. `modules` are those that its files have beside the decoder's."""
        self.device = device
        self.model = model_utils.load_frozen(self.origin, self.tok, options, device, modules=modules)

    def read(self, forest: masks.Forest, places: Tensor, read: Callable[[Table, Tensor], Any]) -> Any:
        """Return `read(head, hidden)`, where `hidden` has the final states at these places in the row."""
        tokens = masks.to_device(forest.tokens, self.device)
        position = masks.to_device(forest.position, self.device)
        attend = masks.portable(forest, self.device)  # the run's own back end may not suit this model
        with torch.no_grad(), hardware.autocast(self.model.dtype, self.device):
            return self.model(tokens, position, places, attend, read)

    def head_and_hidden(self, batch: Batch) -> tuple[Table, Tensor]:
        """Return what a loss is given of the model that is trained: the head, and the state before each target."""
        forest = batch.attend.forest  # type: ignore[attr-defined]
        return self.read(forest, batch.predictors, lambda head, hidden: (head, hidden))
