"""The product's shape: its imports run one way, and its core works when all the rest is deleted."""

import ast
from functools import partial
from graphlib import CycleError, TopologicalSorter

import pytest
import torch

import tiny
from product import MODULES, copy_product, import_only_from
from resuming import signal_in_step
from tiny import ROOT, logged, weights_in

# A module may import from its own level and from those below it.
LEVELS = [
    {"generate", "export", "report"},
    {"train"},
    {"extras", "layers"},
    {"run"},
    {"data", "masks", "model", "model_utils", "losses"},
    {"support"},
]
NOT_CORE = ["extras", "layers", "generate.py", "export.py", "report.py"]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_modules(path, known):
    """Yield the module that each import names. Those in functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}, line {node.lineno}: the product has no relative imports"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in known else node.module


def import_graph():
    """Return, for each module of the product, the modules of the product that it imports."""
    paths = {module_name(path): path for path in MODULES}
    graph = {name: sorted(paths.keys() & imported_modules(path, paths)) for name, path in paths.items()}
    assert "model_utils" in graph["train"], "the imports were not found"
    return graph


def test_there_is_no_import_circle():
    try:
        TopologicalSorter(import_graph()).prepare()
    except CycleError as error:
        circle = reversed(error.args[1])
        raise AssertionError(f"Each of these imports the next: {' -> '.join(circle)}") from None


def test_imports_run_one_way():
    graph = import_graph()
    depth_of_top = {top: depth for depth, level in enumerate(LEVELS) for top in level}
    depths = {name: depth_of_top.get(name.partition(".")[0]) for name in graph}

    mistakes = [f"{name} is in no level" for name in graph if depths[name] is None]
    for name, imported in graph.items():
        for other in imported:
            if depths[name] is None or depths[other] is None:
                continue
            if depths[other] < depths[name] or other in LEVELS[0]:  # nothing imports a script
                mistakes.append(f"{name} imports {other}")
    assert not mistakes, "\n".join(mistakes)


def test_no_test_file_imports_another():
    paths = sorted(ROOT.glob("tests/*.py"))
    assert paths
    for path in paths:
        assert not [name for name in imported_modules(path, ()) if name.startswith("test_")], path


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    return copy_product(tmp_path_factory.mktemp("core"), without=NOT_CORE)


def stop_in_step(folder, step):
    import_only_from(folder)
    signal_in_step(step)


def write_chats(path):
    chats = []
    for row in tiny.make_rows(10):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        chats.append({"messages": messages})
    return tiny.write_rows(path, chats)


@pytest.mark.parametrize("lora_rank", [2, 0], ids=["lora", "full"])
def test_the_core_alone_trains_evaluates_resumes_and_exports(tmp_path, core, llama, lora_rank):
    recipe = {"model": llama, "data": write_chats(tmp_path / "chats.jsonl"), "lora_rank": lora_rank, "val_size": 2}
    recipe |= {"max_steps": 4, "batch_size": 4, "learning_rate": 1e-3, "logging_steps": 1, "eval_steps": 2}
    alone, whole = tmp_path / "alone", tmp_path / "whole"

    tiny.train(**recipe, output_dir=alone, before=partial(stop_in_step, core, 3), status=143)
    assert "after step 3" in tiny.train(**recipe, output_dir=alone, before=partial(import_only_from, core)).output
    tiny.train(**recipe, output_dir=whole)

    assert logged(whole, "eval_loss")
    for key in ("loss", "eval_loss"):
        assert logged(alone, key) == logged(whole, key)
    for export in (".", "adapter") if lora_rank else (".",):
        torch.testing.assert_close(weights_in(alone / export), weights_in(whole / export), atol=0, rtol=0)


def test_the_core_alone_overwrites_a_run_and_resumes_from_a_named_checkpoint(tmp_path, core, llama, rows):
    train = partial(tiny.train, model=llama, data=rows, max_steps=3, before=partial(import_only_from, core))
    first, second = tmp_path / "first", tmp_path / "second"
    train(output_dir=first, max_steps=1)
    train(output_dir=first, save_steps=2, overwrite_output_dir=True)
    train(output_dir=second, resume_from_checkpoint=first / "checkpoint-2")
    torch.testing.assert_close(weights_in(second), weights_in(first), atol=0, rtol=0)


def test_a_missing_extra_is_one_clear_error(tmp_path, core, llama):
    rows = [row | {"label": number % 2 == 0} for number, row in enumerate(tiny.make_rows(8))]
    recipe = {"model": llama, "data": tiny.write_rows(tmp_path / "labelled.jsonl", rows), "objective": "kto"}
    output = tiny.train(**recipe, output_dir=tmp_path / "out", before=partial(import_only_from, core), status=2).output

    [error] = [line for line in output.splitlines() if line.startswith("error:")]
    assert "extras" in error and "kto" in error.lower()
    assert "Traceback" not in output
