"""The checks of the ssh key, of the TPU's service account and of the room for weights."""

import subprocess
import tempfile

import pytest

from jaxrl_lm import UserError, get_config
from jaxrl_lm.accelerators import parse_tpu
from jaxrl_lm.cli import main
from jaxrl_lm.config import resolve
from jaxrl_lm.launch import _bundle, _credentials
from jaxrl_lm.launch._credentials import check_permissions
from jaxrl_lm.launch._gcloud import Target, TpuSpec
from jaxrl_lm.launch._job import Job
from jaxrl_lm.launch._preflight import _remote_models, memory_for_weights
from tests.helpers import run
from tests.launch.cloud import ACCOUNT, RUN, iam, wait_until

TWO = [*RUN, "--tpu=v4-16", "--yes"]
GIB = 2**30


@pytest.fixture
def agent(monkeypatch, tmp_path):
    """An ssh agent that holds some other key."""
    with (
        tempfile.TemporaryDirectory() as folder,  # The path of a socket must be short.
        subprocess.Popen(["ssh-agent", "-D", "-a", f"{folder}/agent"], stdout=subprocess.PIPE) as process,
    ):
        try:
            monkeypatch.setenv("SSH_AUTH_SOCK", f"{folder}/agent")
            run(["ssh-keygen", "-t", "ed25519", "-N", "", "-f", tmp_path / "other"])
            wait_until(lambda: subprocess.run(["ssh-add", tmp_path / "other"], capture_output=True).returncode == 0)
            yield
        finally:
            process.terminate()


def test_an_agent_without_gclouds_key_is_noticed_before_renting(quick, agent, capfd):
    assert main(TWO) == 1 and not quick.changes and f"ssh-add {_credentials.ssh_key_file()}" in capfd.readouterr().err
    _credentials.check_ssh_key(hosts=1)  # gcloud asks the agent only for several.
    run(["ssh-add", _credentials.ssh_key_file()])
    _credentials.check_ssh_key(hosts=2)
    _credentials.ssh_key_file().unlink()
    with pytest.raises(UserError, match="ssh-keygen -t rsa"):
        _credentials.check_ssh_key(hosts=2)


def test_a_key_that_would_ask_for_a_passphrase_is_refused_and_a_missing_one_is_made(cloud):
    run(["ssh-keygen", "-p", "-P", "", "-N", "a passphrase", "-f", _credentials.ssh_key_file()])
    with pytest.raises(UserError, match="passphrase"):
        _credentials.check_ssh_key(hosts=1)
    for file in _credentials.ssh_key_file().parent.iterdir():
        file.unlink()
    _credentials.make_ssh_key()
    assert run(["ssh-keygen", "-y", "-P", "", "-f", _credentials.ssh_key_file()]).stdout.startswith("ssh-rsa")


ME = f"serviceAccount:{ACCOUNT}"
ADMIN = {"roles/storage.objectAdmin": ME}
TPUS = {"roles/tpu.admin": ME}


@pytest.mark.parametrize(
    ("project", "bucket", "outcome"),
    [
        ({"roles/editor": ME}, {"roles/storage.objectAdmin": "projectEditor:lab"}, "granted"),
        (TPUS | ADMIN, {}, "granted"),
        (TPUS, {"projects/lab/roles/writer": ME, "roles/storage.objectViewer": "allUsers"}, "granted"),
        (TPUS, {"roles/storage.objectAdmin": "user:me@lab.test"}, "may not write to gs://bucket"),
        (TPUS, {"roles/storage.objectAdmin": "projectEditor:lab"}, "may not write to gs://bucket"),
        (TPUS, {"roles/storage.objectViewer": ME}, "may not write to gs://bucket"),
        ({"roles/storage.objectViewer": "group:all@lab.test"}, ADMIN, "may not delete the TPU"),
        (TPUS, {"roles/storage.objectAdmin": "group:all@lab.test"}, "unknown"),
        (TPUS, None, "unknown"),
    ],
)
def test_access_is_checked_as_the_tpus_account(cloud, project, bucket, outcome):
    cloud.answers(iam(project, bucket))
    arguments = Target("pod", "us-east5-b"), TpuSpec(parse_tpu("v5e-8")), ["gs://bucket"], []
    if outcome == "granted":
        assert check_permissions(*arguments, deletes_itself=True) == []
    elif outcome == "unknown":
        assert check_permissions(*arguments, deletes_itself=True) == [
            f"Not checked: whether {ACCOUNT} may write to gs://bucket."
        ]
    else:
        with pytest.raises(UserError, match=f"{ACCOUNT} {outcome}"):
            check_permissions(*arguments, deletes_itself=True)


def test_a_chosen_account_must_be_able_to_read_the_model_too(quick, capfd):
    quick.answers(iam(TPUS, ADMIN))
    options = ["--create-flag=--service-account=other@lab.test", "--workdir=/nfs/run", "--mounted=/nfs"]
    assert main([*TWO, *options]) == 1 and not quick.changes
    assert "other@lab.test may not read gs://bucket" in capfd.readouterr().err
    assert main([*TWO[:-1], *options, "--no-iam-check"]) == 1 and "Add --yes" in capfd.readouterr().err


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
