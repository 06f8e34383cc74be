"""The package's shape: which way imports point, what it depends on, and what its wheel holds."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest
import typer

from drive_leo.apps.cli import app
from tests.places import ROOT

MAPPED = ("apps", "data_prep", "configs")
LAYERS = [
    {"apps", "__init__"},
    {"workflows"},
    {"training"},
    {"data_prep", "evaluation", "inference"},
    {"checkpoints", "launch"},
    {"families"},
    {"prompts", "model", "predictions"},
    {"media", "views", "inputs"},
    {"scenes", "tables", "spec", "presets", "endpoint", "boxes"},
    {"storage", "progress", "recent", "arguments", "reasoning"},
    {"errors"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports():
    """Each source file, the part of drive_leo that it belongs to, and a module that it imports."""
    for path in (path for folder in ("drive_leo", *MAPPED) for path in (ROOT / folder).rglob("*.py")):
        folder, inner, *_ = path.relative_to(ROOT).with_suffix("").parts
        part = inner if folder == "drive_leo" else folder
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)


def run(code, **options):
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_imports_point_one_way():
    ours = [
        (path, part, name.split(".")[1]) for path, part, name in imports() if name.startswith("drive_leo.")
    ]
    assert len(ours) > 100
    assert [(path, to) for path, part, to in ours if to != part and LEVEL[to] <= LEVEL[part]] == []
    assert not [path for path, part, to in ours if part == "evaluation" and to in ("model", "prompts")]


def module_graph():
    """What each module imports of ours, anywhere in it. A package's own name is its `__init__`."""
    paths = {
        ".".join(("drive_leo", *path.relative_to(ROOT).with_suffix("").parts[folder == "drive_leo" :])): path
        for folder in ("drive_leo", *MAPPED)
        for path in (ROOT / folder).rglob("*.py")
    }
    known = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        wanted = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                wanted |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                inner = (f"{module}.{alias.name}" for alias in node.names)
                wanted |= {each if each in known else module for each in inner}
        graph[name.removesuffix(".__init__")] = wanted & known
    return graph


def test_no_imports_go_in_a_circle():
    graph = module_graph()
    assert "drive_leo.apps.commands.options" in graph["drive_leo.apps.commands.labelling"]
    TopologicalSorter(graph).prepare()
    graph["drive_leo.errors"].add("drive_leo.scenes")
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


def test_no_module_of_ours_is_looked_up_by_name():
    """That would hide an import from the two tests above. Only the package's lazy names need it."""
    sources = (path for folder in ("drive_leo", *MAPPED) for path in (ROOT / folder).rglob("*.py"))
    assert [path for path in sources if re.search(r'import_module\(f?"drive_leo', path.read_text())] == []


def test_everything_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "test" for line in lines
    ]
    declared = {re.match(r"[\w-]+", line)[0].lower() for line in project["dependencies"] + extras}
    imported = {name.partition(".")[0] for _, _, name in imports()} - {*sys.stdlib_module_names, "drive_leo"}
    owners = packages_distributions() | {"nuscenes": ["nuscenes-devkit"], "pydantic_core": ["pydantic"]}
    assert [
        name
        for name in imported
        if not declared & {each.lower().replace("_", "-") for each in owners.get(name, [name])}
    ] == []


def command_words(command, words=()):
    yield [*words, "--help"]
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_words(inner, (*words, name))


def test_help_loads_no_heavy_library():
    calls = list(command_words(typer.main.get_command(app)))
    output = run(
        "import sys\nfrom drive_leo.apps.cli import app\n"
        f"for words in {calls}: app(words, standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'gradio', 'av', 'matplotlib', 'pyarrow'} & sys.modules.keys()"
    )
    assert output.count("Usage:") == len(calls) > 15


def test_training_and_the_model_benchmarks_import_without_gradio_pyav_and_deepspeed():
    modules = [
        "drive_leo.training.launch",
        "drive_leo.training.session",
        "drive_leo.training.planning.dry_run",
    ]
    modules += [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in (ROOT / "benchmarks").rglob("[!_]*.py")
        if path.parent.name != "sides"
    ]
    hidden = "import sys\nsys.modules.update(gradio=None, av=None, deepspeed=None)\n"
    assert run(f"{hidden}import {', '.join(modules)}\nprint('imported')", cwd=ROOT) == "imported\n"


@pytest.fixture
def wheel(tmp_path):
    source = tmp_path / "source"
    for folder in ("drive_leo", *MAPPED):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    files = (
        path.relative_to(source)
        for folder in ("drive_leo", *MAPPED)
        for path in (source / folder).rglob("*.*")
    )
    return next(tmp_path.glob("*.whl")), {
        Path("drive_leo", *path.parts[path.parts[0] == "drive_leo" :]) for path in files
    }


def test_the_wheel_holds_every_file_and_loads_a_preset(wheel, tmp_path):
    path, expected = wheel
    with zipfile.ZipFile(path) as archive:
        assert {Path(name) for name in archive.namelist() if ".dist-info" not in name} == expected
        archive.extractall(tmp_path / "site")
    output = run(
        "from drive_leo import presets\n"
        "print(presets.shipped_folder('models'), presets.read_settings('single-small', 'models')['base'])",
        cwd=tmp_path / "site",
    )
    assert output.split() == [
        str(tmp_path / "site/drive_leo/configs/models"),
        "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
    ]
