"""What is copied to the workers, and what is found wrong before anything is rented."""

import importlib.metadata
import shutil
import sys
from pathlib import Path

import pytest

from jaxrl_lm import UserError
from jaxrl_lm.cli import main
from jaxrl_lm.launch import _bundle
from jaxrl_lm.launch._bundle import requirements
from jaxrl_lm.launch._job import build_manifest, worker_path
from tests import tiny
from tests.helpers import tiered
from tests.launch.cloud import RUN

CONFIG = """
import jaxrl_lm

def get_config():
    config = jaxrl_lm.get_config("dpo")
    config.loss.fn, config.loss.beta = {fn}, 0.5
    return config
"""
LOSS = "from jaxrl_lm.losses import dpo\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_two_tools_from_one_file_outside_the_folder_get_its_new_path(cloud, tmp_path):
    write({(file := tmp_path / "outside/tools.py"): "def f(): ...\ndef g(): ..."})
    settings = {"model.path": "a/b", "env.fn": "jaxrl_lm.envs:Tools", "env.tools": f"{file}:f,{file}:g"}
    assert (
        build_manifest("grpo", settings, [], None).settings["env.tools"]
        == f"{worker_path(file)}:f,{worker_path(file)}:g"
    )


def test_files_are_copied_with_what_they_import_and_nothing_else(cloud, tmp_path, monkeypatch):
    (outside := tmp_path / "outside").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "library"), *sys.path])
    write(
        {
            "recipe.py": CONFIG.format(fn="'code/loss.py:dpo'"),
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
    write({"pairs.jsonl": "x" * 11})
    assert main([*RUN, "--tpu=v5e-8", "--dry-run", "--config.data.path=pairs.jsonl"]) == 1
    assert "pairs.jsonl. Put models and data of this size in a bucket" in capsys.readouterr().err


def launch(llama, recipe, *options):
    tiny.write_jsonl("pairs.jsonl", tiny.PAIRS)
    local = [f"--config.model.path={llama}", "--config.data.path=pairs.jsonl"]
    return main(["launch", "run", recipe, *RUN[3:], "--tpu=v5e-16", "--yes", *local, *options])


MISTAKES = {
    "loss.betta": (["--config.loss.betta=1"], "loss.beta"),
    "mesh": (["--config.mesh.fsdp=8"], "does not fit the 16 device(s) of this TPU"),
    "column": (["--config.data.columns.chosen=best"], "best"),
    "unread": (["--no-read", "--config.model.path=gs://bucket/m", "--config.loss.fn=loss.py:none"], "no function none"),
    "opened file": (["--config.loss.fn=opens.py:dpo"], "--include"),
}


@pytest.mark.parametrize("name", tiered(MISTAKES, slow=["opened file"]))
def test_the_packed_job_is_checked_before_renting(cloud, llama, capfd, name):
    write({"loss.py": LOSS, "opens.py": f"{LOSS}open('words.txt').close()", "words.txt": ""})
    assert launch(llama, "dpo", *MISTAKES[name][0]) == 1 and not cloud.calls
    assert MISTAKES[name][1] in (err := capfd.readouterr().err) and "Traceback" not in err


@pytest.mark.slow
def test_an_unread_model_is_given_memory_whatever_the_users_code_prints(cloud, llama, tmp_path):
    write({"loss.py": f"{LOSS}import atexit, os\nif 'files' in os.getcwd(): atexit.register(print, 'bye')"})
    options = ["--no-read", "--config.model.path=gs://bucket/m", "--config.loss.fn=loss.py:dpo", "--dry-run"]
    assert launch(llama, "dpo", *options) == 0
    assert next(tmp_path.rglob("settings.sh")).read_text().endswith("memory=144000000000\n")


@pytest.mark.verify
def test_a_recipe_cannot_name_code_by_a_path_that_only_this_machine_has(cloud, llama, capfd):
    fn = f"{Path.cwd()}/loss.py:dpo"
    write({"loss.py": LOSS, "fixed.py": CONFIG.format(fn=repr(fn))})
    write({"moves.py": CONFIG.format(fn="__file__.replace('moves.py', 'loss.py:dpo')")})
    assert launch(llama, "fixed.py") == 1 and "the workers will not have" in capfd.readouterr().err
    # Under its new name the flag would be another function, and so clear the recipe's beta.
    assert launch(llama, "fixed.py", f"--config.loss.fn={fn}") == 1 and "loss.beta would" in capfd.readouterr().err
    assert launch(llama, "moves.py", "--dry-run") == 0 and not cloud.calls


@pytest.mark.verify
def test_the_check_reads_no_weights_and_gives_each_slice_a_copy_of_them(cloud, llama, tmp_path):
    shutil.copytree(llama, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    options = ["--config.reward.model=model", "--config.reward.follow_ups=true", "--config.max_new_tokens=4"]
    assert launch("model", "grpo", *options, "--tpu=v5e-256", "--slices=2", "--dry-run") == 0
    assert "--config.mesh.data=2" in next(tmp_path.rglob("settings.sh")).read_text()
