import gc
import os

import pytest
import torch
from hypothesis import settings

import tiny
from cache_bench import Bench

pytest.register_assert_rewrite("chats", "model_cases", "product", "resuming")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("cache")), HF_HOME
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def quick_collections():
    """`fit` collects garbage twice, and each pass over the objects of transformers and pytest would take a second."""
    gc.collect()
    gc.freeze()


HF_HOME = os.environ.get("HF_HOME") or os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.make_rows(14))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", tiny.make_rows(10, pairs=True))


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
