"""The files and packages that the workers get."""

import importlib.metadata
import sys
from pathlib import Path

import pytest

from jaxrl_lm import UserError
from jaxrl_lm.cli import main
from jaxrl_lm.launch import _bundle
from jaxrl_lm.launch._bundle import requirements
from jaxrl_lm.launch._job import build_manifest, worker_path
from tests.launch.cloud import RECIPE, RUN, write_files


def test_two_tools_from_one_file_outside_the_folder_get_its_new_path(cloud, tmp_path):
    write_files({(file := tmp_path / "outside/tools.py"): "def f(): ...\ndef g(): ..."})
    settings = {"model.path": "a/b", "env.fn": "jaxrl_lm.envs:Tools", "env.tools": f"{file}:f,{file}:g"}
    assert (
        build_manifest("grpo", settings, [], None).settings["env.tools"]
        == f"{worker_path(file)}:f,{worker_path(file)}:g"
    )


def test_files_are_copied_with_what_they_import_and_nothing_else(cloud, tmp_path, monkeypatch):
    (outside := tmp_path / "outside").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "library"), *sys.path])
    write_files(
        {
            "recipe.py": RECIPE.format(fn="'code/loss.py:dpo'"),
            "code/loss.py": "import json, pytest\ndef later():\n    from near_by import x\n    import absent\n",
            "code/near_by.py": "import labkit.words",
            "code/unused.py": "",
            tmp_path / "library/labkit/__init__.py": "",
            tmp_path / "library/labkit/words.py": "",
            "my_rewards/__init__.py": "",
            "my_rewards/big.bin": "",
            outside / "a.jsonl": "",
            outside / "b.jsonl": "",
            outside / "c.csv": "",
            "model/config.json": "",
            "model/original/weights.pth": "",
            "words.txt": "",
            "prompts/x/system.txt": "",
            "prompts/.env": "",
            ".env": "",
        }
    )
    settings = {"data.path": "../outside/*.jsonl", "model.path": str(Path.cwd() / "model"), "eval.path": "/nfs/x"}
    settings |= {"reward.fn": "my_rewards:score", "loss.words": "words.txt"}
    manifest = build_manifest("recipe.py", settings, ["prompts"], "/nfs")
    there = Path("_outside", *tmp_path.parts[1:])
    assert set(map(str, manifest.files)) == {
        *("recipe.py", "code/loss.py", "code/near_by.py", "my_rewards/__init__.py"),
        *("model/config.json", "words.txt", "prompts/x/system.txt"),
        *(f"{there}/outside/{x}.jsonl" for x in "ab"),
        *(f"{there}/library/labkit/{x}.py" for x in ("__init__", "words")),
    }
    assert manifest.settings == settings | {"data.path": f"{there}/outside/*.jsonl", "model.path": "model"}
    assert worker_path(tmp_path / "library") in manifest.import_roots and Path("code") not in manifest.import_roots
    assert manifest.libraries == ["pytest"]


def test_the_workers_get_the_versions_that_are_installed_here():
    wanted, pins = requirements(["pytest"], ["optax==0.2.6"])
    assert {"jax[tpu]", "flax", "pytest", "optax==0.2.6"} <= set(wanted) and not {"ruff", "torch"} & set(wanted)
    for name in ("jax", "jaxlib", "flax", "tensorstore", "pluggy"):
        assert f"{name}=={importlib.metadata.version(name)}" in pins
    assert not any(x.startswith(("optax", "jaxrl")) for x in pins)
    with pytest.raises(UserError, match="--pip takes"):
        requirements([], ["--index-url x"])


def test_large_files_are_refused(quick, monkeypatch, capsys):
    monkeypatch.setattr(_bundle, "_MAX_BYTES", 10)
    write_files({"pairs.jsonl": "x" * 11})
    assert main([*RUN, "--tpu=v5e-8", "--dry-run", "--config.data.path=pairs.jsonl"]) == 1
    assert "pairs.jsonl. Put models and data of this size in a bucket" in capsys.readouterr().err
