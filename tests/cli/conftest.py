import pytest

from jaxrl_lm.cli import main
from tests import tiny


@pytest.fixture
def command(capsys, tmp_path, monkeypatch, one_device):
    """Runs `jaxrl-lm` in a new folder that holds pairs.jsonl, checks its status, and gives its output."""
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl("pairs.jsonl", tiny.PAIRS)

    def call(*words, status=0):
        assert main([*map(str, words)]) == status
        return capsys.readouterr()

    return call
