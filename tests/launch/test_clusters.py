"""GKE and Slurm: the commands that are given, and the scripts that run there."""

import json
import shlex
import subprocess

import pytest

from jaxrl_lm.cli import main
from tests.helpers import ROOT
from tests.launch.cloud import GKE, TOKEN, WHERE, wait_until, write_script


def test_a_workload_gets_its_token_from_a_secret_that_goes_with_it(quick, capfd):
    assert main([*GKE, "--dry-run"]) == 0 and not quick.calls
    printed = [shlex.split(x) for x in capfd.readouterr().out.splitlines() if not x.startswith("#")]
    assert main(GKE) == 1 and {x[2] for x in quick.calls} == {"ls", "list"}
    assert main([*GKE, "--yes"]) == 0 and sorted(quick.calls[3:]) == sorted(printed)
    assert (quick.root / "secret").read_text() == f"export HF_TOKEN={TOKEN}\n"
    assert TOKEN not in "".join(capfd.readouterr()) + json.dumps(quick.calls)
    assert not any(TOKEN.encode() in x.read_bytes() for x in (quick.root / "image").rglob("*") if x.is_file())
    assert main(["launch", "delete", *WHERE, "--project=lab", "--cluster=c1", "--yes"]) == 0
    assert not (quick.root / "secret").exists()


def test_a_workload_without_the_token_needs_no_secret(quick):
    assert main([*GKE, "--yes", "--no-token"]) == 0 and not (quick.root / "secret").exists()
    assert "secrets" not in {x[1] for x in quick.calls} and any(x[0] == "xpk" and "create" in x for x in quick.calls)


@pytest.mark.parametrize(
    ("tpu", "distributed"), [("v5e-8", True), ("v6e-8", True), ("tpu7x-8", True), ("v6e-4", False)]
)
def test_processes_join_each_other_wherever_xpk_may_start_several(quick, tpu, distributed):
    assert main([*GKE, "--yes", f"--tpu={tpu}"]) == 0
    assert ("--distributed" in (quick.root / "image/job/settings.sh").read_text()) == distributed


def test_a_job_can_check_its_devices_before_it_trains(quick):
    assert main([*GKE, "--yes", "--check-first"]) == 0
    assert "--check-first" in (quick.root / "image/job/settings.sh").read_text()


def test_a_second_launch_replaces_a_workload_only_if_that_has_ended(quick, capfd):
    assert main([*GKE, "--yes"]) == 0
    before = len(quick.calls)
    assert main([*GKE, "--yes"]) == 1 and "is queued or running" in capfd.readouterr().err
    assert {x[2] for x in quick.calls[before:]} == {"ls", "list"}  # Neither its image nor its secret is touched.
    (quick.root / "workload").write_text("Finished")
    assert main([*GKE, "--yes"]) == 0 and (quick.root / "workload").read_text() == "Admitted"


def test_the_image_has_git_before_it_installs_requirements():
    steps = [x for x in (ROOT / "tpu_scripts/Dockerfile").read_text().splitlines() if x.startswith("RUN")]
    assert "git" in steps[0].partition("apt-get install")[2].split() and "setup.sh" in steps[1]


@pytest.mark.parametrize(
    "option", ["--cluster=c 1", "--image=job", "--image=registry.test/job:1", "--tpu=v5e-1", "--tpu=v5e-4"]
)
def test_xpk_gets_only_plain_names_and_tpus_that_it_has(quick, option):
    assert main([*GKE, "--yes", option]) == 1 and not quick.calls


@pytest.mark.parametrize(
    ("job", "status"),
    [
        ("[[ $HF_TOKEN == hf_* && $* == *--distributed* ]]", 0),
        ("echo 'error: no column' >&2; exit 1", 1),
        ("echo 'error: Another host has failed or was stopped' >&2; exit 1", 42),
        ("exit 75", 42),
        ("trap 'sleep 0.2; kill $!; exit 143' TERM; sleep 60 & touch \"$CLOUD/began\"; wait", 143),
    ],
)
def test_a_container_ends_with_the_status_that_tells_xpk_whether_to_restart(quick, job, status):
    quick.trains(f'if [[ $* == *_credentials* ]]; then exec cat "$CLOUD/secret"; fi; {job}')
    assert main([*GKE, "--yes"]) == 0
    name = next(x for x in quick.calls[-1] if x.startswith("--env=")).removeprefix("--env=").split("=")
    folder, environment = quick.root / "image/job", quick.login | dict([name])
    subprocess.run(["bash", folder / "setup.sh"], env=environment, check=True)
    with subprocess.Popen(["bash", folder / "container.sh"], env=environment) as container:
        if status == 143:
            wait_until((quick.root / "began").exists)
            container.terminate()
        assert container.wait(30) == status


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"), [(0, 0, False), (1, 0, False), (143, 0, True), (75, 0, True), (143, 10, False)]
)
def test_a_slurm_job_is_requeued_only_after_sigterm_or_a_failure_that_may_pass(tmp_path, status, restarts, requeued):
    write_script(tmp_path / "srun", f'printf "%s\\n" "$@"; exit {status}')
    write_script(tmp_path / "scontrol", 'echo "$*"')
    environment = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    command = ["/bin/bash", ROOT / "tpu_scripts/slurm.sbatch", "dpo", "--workdir=a b"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    expected = ["jaxrl-lm", "train", "--distributed", "dpo", "--workdir=a b", *["requeue 7"] * requeued]
    assert (result.returncode, result.stdout.splitlines()[1:]) == (status, expected)
