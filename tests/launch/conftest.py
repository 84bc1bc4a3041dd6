import functools
import os

import pytest

from jaxrl_lm.launch import _actions, _bundle, _credentials
from tests.helpers import run
from tests.launch.cloud import TOKEN, Cloud


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Also moves into an empty project folder, and sets a made-up hub token and ssh key."""
    made = Cloud(tmp_path / "cloud")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PATH", f"{made.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("JAXRL_LM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_credentials.Path, "home", lambda: tmp_path)
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / ".ssh").mkdir()
    run(["ssh-keygen", "-t", "ed25519", "-N", "", "-f", _credentials.ssh_key_file()])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    yield made
    made.close()


@pytest.fixture
def quick(cloud, monkeypatch, tmp_path):
    """For jobs that never start Python: they need neither a check nor the package."""
    (tmp_path / "no-package").mkdir()
    monkeypatch.setattr(_bundle, "run_preflight", lambda *_, **__: {})
    monkeypatch.setattr(_bundle, "requirements", lambda *_: ([], []))
    monkeypatch.setattr(_bundle, "_PACKAGE", tmp_path / "no-package")
    monkeypatch.setattr(
        _actions, "Timeouts", functools.partial(_actions.Timeouts, stragglers=2, silence=30, capacity=0)
    )
    return cloud
