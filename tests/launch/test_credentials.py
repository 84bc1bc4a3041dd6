"""gcloud's ssh key, the permissions of the TPU's service account, and secrets in a container."""

import base64
import http.server
import json
import re
import subprocess
import sys
import tempfile
import threading

import pytest
import requests

from jaxrl_lm import UserError
from jaxrl_lm.accelerators import parse_tpu
from jaxrl_lm.cli import main
from jaxrl_lm.launch import _bundle, _credentials
from jaxrl_lm.launch._credentials import check_permissions, fetch_secret
from jaxrl_lm.launch._gcloud import Target, TpuSpec
from tests.helpers import run
from tests.launch.cloud import ACCOUNT, RUN, iam, wait_until

TWO = [*RUN, "--tpu=v4-16", "--yes"]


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


def test_a_secret_is_fetched_or_the_missing_role_named():
    class Manager(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/projects/lab/secrets/mine/versions/latest:access" else 403)
            self.end_headers()
            self.wfile.write(json.dumps({"payload": {"data": base64.b64encode(b"export A=1").decode()}}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Manager) as server, requests.Session() as session:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        session.trust_env, service = False, f"http://127.0.0.1:{server.server_port}"
        assert fetch_secret("projects/lab/secrets/mine", session, service) == "export A=1"
        with pytest.raises(UserError, match="secretAccessor"):
            fetch_secret("projects/lab/secrets/other", session, service)
        server.shutdown()


def test_the_module_that_a_container_runs_prints_only_the_secrets_and_loads_no_jax():
    code = """
import runpy, sys
from unittest import mock
google = mock.MagicMock()  # In place of the cloud's client.
google.auth.default.return_value = None, None
session = google.auth.transport.requests.AuthorizedSession()
session.get().json.return_value = {"payload": {"data": "ZXhwb3J0IEE9MQ=="}}
sys.modules |= dict.fromkeys(["google", "google.auth", "google.auth.transport.requests"], google)
runpy.run_module(sys.argv[1], run_name="__main__")
assert "jax" not in sys.modules and "jaxrl_lm.launch._preflight" not in sys.modules
"""
    [module] = re.findall(r"-m (jaxrl_lm\.launch\S*)", (_bundle.SCRIPTS / "train.sh").read_text())
    assert run([sys.executable, "-W", "error", "-c", code, module]).stdout == "export A=1\n"
