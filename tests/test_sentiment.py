"""Value-based methods on the sentiment task, judged on fresh samples for the held-out openings."""

import importlib.util

import pytest

from tests.helpers import ROOT


@pytest.mark.verify
@pytest.mark.full_size
@pytest.mark.parametrize("method", ["tbrm", "oreo", "vas"])
def test_held_out_reward_rises(method, tmp_path, one_device):
    spec = importlib.util.spec_from_file_location("study", ROOT / "experiments/bellman_sentiment/run.py")
    spec.loader.exec_module(study := importlib.util.module_from_spec(spec))
    result = study.run(method, tmp_path)
    print(f"\n{result}")
    assert result["gain"] > max(0.05, 3 * result["standard_error"]) and result["kl"] < 8
