"""What is found wrong with a packed job before anything is rented, and where its weights go."""

import shutil
from pathlib import Path

import pytest

from jaxrl_lm import get_config
from jaxrl_lm.accelerators import parse_tpu
from jaxrl_lm.cli import main
from jaxrl_lm.config import resolve
from jaxrl_lm.launch import _bundle
from jaxrl_lm.launch._job import Job
from jaxrl_lm.launch._preflight import _remote_models, memory_for_weights
from tests import tiny
from tests.helpers import tiered
from tests.launch.cloud import RECIPE, RUN, write_files

GIB = 2**30
LOSS = "from jaxrl_lm.losses import dpo\n"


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
    write_files({"loss.py": LOSS, "opens.py": f"{LOSS}open('words.txt').close()", "words.txt": ""})
    assert launch(llama, "dpo", *MISTAKES[name][0]) == 1 and not cloud.calls
    assert MISTAKES[name][1] in (err := capfd.readouterr().err) and "Traceback" not in err


@pytest.mark.slow
def test_an_unread_model_is_given_memory_whatever_the_users_code_prints(cloud, llama, tmp_path):
    write_files({"loss.py": f"{LOSS}import atexit, os\nif 'files' in os.getcwd(): atexit.register(print, 'bye')"})
    options = ["--no-read", "--config.model.path=gs://bucket/m", "--config.loss.fn=loss.py:dpo", "--dry-run"]
    assert launch(llama, "dpo", *options) == 0
    assert next(tmp_path.rglob("settings.sh")).read_text().endswith("memory=144000000000\n")


@pytest.mark.verify
def test_a_recipe_cannot_name_code_by_a_path_that_only_this_machine_has(cloud, llama, capfd):
    fn = f"{Path.cwd()}/loss.py:dpo"
    write_files({"loss.py": LOSS, "fixed.py": RECIPE.format(fn=repr(fn))})
    write_files({"moves.py": RECIPE.format(fn="__file__.replace('moves.py', 'loss.py:dpo')")})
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


@pytest.mark.parametrize(
    ("tpu", "downloads", "env", "gigabytes"),
    [
        ("v6e-64", {"a/8b": 15 * GIB}, [], 0),
        ("v5p-256", {"a/70b": 131 * GIB}, [], 336),  # Three quarters of 448.
        ("v5e-256", {"a/70b": 131 * GIB}, [], 144),  # Of 192.
        ("v5e-8", {"a/8b": 30 * GIB, "gs://b/judge": 30 * GIB}, [], 288),  # Of 384.
        ("v5p-256", {"a/unread": None}, [], 336),
        ("v5e-1", {"a/unread": None}, [], 0),
        ("v5e-256", {"a/405b": 756 * GIB}, ["HF_HOME=/disk"], 0),
    ],
)
def test_weights_that_may_not_fit_the_boot_disk_go_to_memory(tpu, downloads, env, gigabytes):
    assert memory_for_weights(downloads, Job("dpo", "gs://bucket/run", parse_tpu(tpu), env=env)) == gigabytes * 10**9


def test_every_model_that_is_downloaded_counts_once(tmp_path):
    settings = {"model.path": "a/policy", "roles.ref.path": "a/policy", "reward.model": "gs://b/judge"}
    settings |= {"roles.teacher.path": "/nfs/teacher", "roles.critic.path": str(tmp_path), "data.path": "gs://b/rows"}
    assert _remote_models(resolve(get_config("grpo"), settings), "/nfs") == {"a/policy", "gs://b/judge"}


def test_large_weights_are_downloaded_into_memory_or_refused_before_renting(quick, monkeypatch, capfd):
    monkeypatch.setattr(_bundle, "run_preflight", lambda *_, **__: {"a/70b": 131 * GIB})
    assert main([*RUN, "--tpu=v5e-1", "--yes"]) == 1 and not quick.calls
    assert "would download 131 GiB" in capfd.readouterr().err
    (quick.root / "worker-bin/df").write_text("#!/bin/sh\necho 192000000000")
    (quick.root / "worker-bin/df").chmod(0o755)
    quick.trains('echo "$HF_HOME $JAXRL_LM_CACHE" >"$CLOUD/got"')
    assert main([*RUN, "--tpu=v5e-8", "--yes"]) == 0
    assert [x.startswith("/dev/shm/") for x in (quick.root / "got").read_text().split()] == [True, True]
    assert (quick.root / "sudo").read_text() == "-n mount -o remount,size=288000000000 /dev/shm\n"
