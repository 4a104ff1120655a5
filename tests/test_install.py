"""The ways to get the product (a wheel, a git URL, a copy of the files), and what it may import."""

import ast
import re
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest

import tiny
from product import FOLDERS, MODULES, PROJECT, TOP, call, copy_product
from tiny import ROOT

COMMANDS = ("train", "data", "generate", "export", "report")
BASE = {"torch", "tokenizers", "numpy", "safetensors", "tqdm", "jinja2", "filelock", "fsspec", "huggingface_hub"}
BASE |= {"yaml"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Where pip has put the product, from a git URL and so by way of a wheel."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    copy_product(source)
    for name in ("packaging", "examples"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ("init", "add .", "commit -m all"):
        call(*git, *command.split(), cwd=source)
    offline = ["--no-build-isolation"] if find_spec("hatchling") else []
    call(sys.executable, "-m", "pip", "install", "--no-deps", *offline, "--target", site, f"git+{source.as_uri()}")
    return site


@pytest.fixture
def crowded(tmp_path):
    """A user's folder, with modules that have our modules' names."""
    for name in (*(path.name for path in TOP), "support.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    return tmp_path


@pytest.mark.slow
def test_the_package_holds_the_product_and_the_demo_under_one_name(site):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "plaintune"}
    package = site / "plaintune"
    files = {path.relative_to(package).as_posix() for path in package.rglob("*.*") if path.suffix != ".pyc"}
    wanted = {path.relative_to(ROOT).as_posix() for path in MODULES}
    assert files == wanted | {"__init__.py", "__main__.py", "examples/demo.jsonl", "examples/demo_prompts.jsonl"}


@pytest.mark.slow
def test_the_commands_work_beside_a_users_own_data_py(site, crowded, llama, rows):
    def plaintune(*arguments, status=0):
        return call(site / "bin" / "plaintune", *arguments, cwd=crowded, status=status, PYTHONPATH=site)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", tiny.free_port()]
    options = tiny.flags({"model": llama, "data": rows, "max_steps": 1, "output_dir": "out", "device": "cpu"})
    assert "2 x cpu" in call(*torchrun, "-m", "plaintune", "train", *options, cwd=crowded, PYTHONPATH=site)
    assert (crowded / "out" / "curves.png").is_file()
    plaintune("generate", "--model", "out", "--prompt", "red", "--prompt_tokens", 2, "--device", "cpu")
    assert "final loss" in plaintune("report", "out")
    assert "is not a command" in plaintune("tune", status=2)
    assert all(command in plaintune() for command in COMMANDS)


SWEEP = """
import sys
import data, plaintune, plaintune.train
import model

assert plaintune.fit is plaintune.train.fit
rows = [{"prompt": "red", "completion": " green"}]
assert plaintune.fit(model=sys.argv[1], data=rows, lora_rank=2, device="cpu").metrics[0]["step"] == 1
many = {"data": rows * 2000, "dataset_num_proc": 2, "max_steps": 1}  # enough for workers, which import the package too
assert plaintune.fit(model=sys.argv[1], device="cpu", **many).metrics[0]["step"] == 1
try:
    plaintune.fit(model=sys.argv[1], data="absent.jsonl")
except plaintune.UserError as error:
    print("refused:", error)
labelled = [rows[0] | {"label": label} for label in (True, False)]  # KTO is an extra, which is imported by name
assert plaintune.fit(model=sys.argv[1], data=labelled, objective="kto", device="cpu").metrics[-1]["step"] == 1
assert data.mine and model.mine and not {"train", "run", "support", "extras", "masks"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_fit_works_beside_a_users_own_modules(site, crowded, llama):
    for name in ("data.py", "model.py"):
        (crowded / name).write_text("mine = True")
    assert "refused: " in call(sys.executable, "-c", SWEEP, llama, cwd=crowded, PYTHONPATH=site)


def assert_help_imports_no_torch(*start, **settings):
    output = call(sys.executable, "-X", "importtime", *start, "--help", **settings)
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert "--out" in output and "support" in imported and not imported & BASE


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_torch(crowded, command):
    assert_help_imports_no_torch(ROOT / f"{command}.py", cwd=crowded)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_the_packages_help_imports_no_torch(site, crowded, command):
    assert_help_imports_no_torch("-m", "plaintune", command, cwd=crowded, PYTHONPATH=site)


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names


def test_the_product_imports_only_the_base_install():
    declared = {re.match(r"\w+", requirement)[0] for requirement in PROJECT["dependencies"]}
    assert declared == BASE - {"yaml"} | {"pyyaml"}
    for path in MODULES:
        assert imports(path) <= BASE | set(FOLDERS) | {module.stem for module in TOP}, path
        assert not re.search(r"""(need|import_module|__import__)\(["'](transformers|peft|trl)""", path.read_text())


def test_the_private_names_of_torch_are_in_the_two_files_that_say_so():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]")
    assert {path.name for path in MODULES if private.search(path.read_text())} == {"hardware.py", "fast_steps.py"}


def test_the_checkout_hides_no_installed_library():
    importable = [path.stem for path in TOP] + FOLDERS
    importable += [path.parent.name for path in tiny.ROOT.glob("*/__init__.py")]
    owners = metadata.packages_distributions()
    assert "support" in importable and not [name for name in importable if set(owners.get(name, [])) - {"plaintune"}]


def test_a_locale_that_lacks_a_character_stops_nothing(tmp_path, llama):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "café"}])
    assert "af\\xe9" in call(sys.executable, "data.py", "--model", llama, "--data", data, PYTHONIOENCODING="ascii")
