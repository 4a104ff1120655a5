"""Put an earlier step's weights back into the model that is being trained."""

from pathlib import Path

from model import Decoder
from support.models import model_files, weights


def go_back_to(model: Decoder, saved: Path) -> None:
    """Take the trained weights of an earlier step. The frozen ones are as they were, so no other file is read."""
    tensors = model.state_dict()
    in_files, _ = model_files.read_folder(saved, model.config)
    for name, stored in in_files.items():
        if name in tensors:
            weights.fill(tensors[name], stored.read)
