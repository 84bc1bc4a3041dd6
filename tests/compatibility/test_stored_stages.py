"""Runs that were stored with numbered stages and `loss.terms` resume by the command that began them, or by new keys."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.config import flatten
from jaxrl_lm.training import RunFolder, resolve_resumed
from tests.compatibility.store_stages import COMMANDS, COMMON, STEPS
from tests.helpers import stage

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def expected(version, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"stages-v{version}.tar.gz")) as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert json.loads(Path("run/config.json").read_text())["format_version"] == version
    return json.loads(Path("expected.json").read_text())


def resolved(recipe, overrides):
    def load():
        return jaxrl_lm.get_config(recipe) if isinstance(recipe, str) else recipe

    return flatten(resolve_resumed(RunFolder("run").record(), load, COMMON | overrides, jaxrl_lm.get_config))


@pytest.mark.slow
@pytest.mark.parametrize("version", COMMANDS)
def test_it_exports_and_resumes_to_the_logs_of_the_unbroken_run(version, expected):
    [scored] = jaxrl_lm.score([{"prompt": "Hi", "completion": " there"}], jaxrl_lm.export("run", "stored"))
    np.testing.assert_allclose(scored["logp"], expected["logp"], atol=1e-5)

    recipe, overrides = COMMANDS[version]
    earlier = Path("run/metrics.jsonl").read_text()
    for steps in (STEPS - 1, STEPS):  # The second resumes from the present format.
        run = jaxrl_lm.train(recipe, "run", COMMON | overrides | {"steps": steps})
    assert Path("run/metrics.jsonl").read_text().startswith(earlier)  # With their times, so none was run again.
    names = [x for x in expected["unbroken"][-1] if any(word in x for word in ("loss", "grad_norm", "state/"))]
    assert any(x.startswith("state/reward_3") for x in names) and any(x.endswith("loss/own") for x in names)
    for name in names:
        found, unbroken = ([x[name] for x in metrics] for metrics in (run.metrics, expected["unbroken"]))
        np.testing.assert_allclose(found, unbroken, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("version", [1])
def test_the_new_keys_give_the_same_config_as_the_old(version, expected):
    recipe, old = COMMANDS[version]
    new = {key.replace("terms", "plus"): x for key, x in old.items() if not key.startswith("stages.reward_")}
    new |= stage("normalize", "jaxrl_lm.rewards:running_normalize", "reward", 10)
    new |= stage("noisy", "task.py:noisy", "reward", 20, order_=1)
    new |= {"stages.kl.fn": "jaxrl_lm.rewards:adaptive_kl", "stages.kl.target": 0.01, "loss.fn": None}
    assert resolved(recipe, new) == resolved(recipe, old)
    assert resolved(recipe, new | {"stages.kl.target": 5})["stages.reward_3.target"] == 5


@pytest.mark.parametrize("version", [1])
def test_a_number_that_a_recipe_assigns_to_replaces_the_named_stage(version, expected):
    recipe = jaxrl_lm.get_config("ppo_max")
    recipe.stages.reward_3 = {"fn": "jaxrl_lm.rewards:kl_penalty"}
    config = resolved(recipe, {"stages.advantage_1.fn": None})
    links = {key.split(".")[1] for key in config if key.endswith(".order")}
    assert links == {"reward_1", "reward_3"} and "stages.reward_3.beta" not in config


@pytest.mark.parametrize("version", [1])
def test_an_edit_to_a_function_of_loss_terms_is_still_noticed(version, expected):
    Path("task.py").write_text(Path("task.py").read_text().replace("logp * hidden", "2 * logp * hidden"))
    recipe, overrides = COMMANDS[version]
    with pytest.raises(jaxrl_lm.UserError, match=r"the code of loss\.plus\.own\.fn has changed"):
        jaxrl_lm.train(recipe, "run", COMMON | overrides | {"steps": STEPS})
