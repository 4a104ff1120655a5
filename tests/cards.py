"""Running a test on a GPU: the real one where there is one, and else the stand-in."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch

import cuda_stand_in
import tiny

IS_REAL = torch.cuda.is_available()
COUNT = torch.cuda.device_count() if IS_REAL else 8
_OBSTACLE = cuda_stand_in.obstacle()
needs_a_card = pytest.mark.skipif(not IS_REAL and bool(_OBSTACLE), reason=f"there is no GPU, and {_OBSTACLE}")
needs_the_stand_in = pytest.mark.skipif(bool(_OBSTACLE), reason=_OBSTACLE)


def _plug_in(card, compiler, then=None):
    torch.set_num_threads(1)
    if not IS_REAL:
        cuda_stand_in.install(card, compiler)
    if then:
        then()


def train(card="H100", compiler="none", before=None, **options):
    """As `tiny.train`, but with the card's own precision. A real card ignores the first two, and always compiles."""
    options = {"device": "cuda", "precision": "auto"} | options
    return tiny.train(before=partial(_plug_in, card, compiler, before), **options)


def call(function, *arguments, card="H100", compiler="none"):
    """In a process of its own, which has a card."""
    with ProcessPoolExecutor(1, tiny.FORKS, partial(_plug_in, card, compiler)) as pool:
        return pool.submit(function, *arguments).result()
