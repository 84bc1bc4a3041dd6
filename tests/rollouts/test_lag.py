"""`rollout.max_lag`: which rows a step trains on, who drew each token, and what that saves."""

import dataclasses
import signal
import time
from fractions import Fraction

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.rollouts._batch_programs import token_budget
from jaxrl_lm.sampling import Engine
from jaxrl_lm.training import read_records
from tests import tiny
from tests.helpers import flags, flat, trainer_for, vowels, without_timing
from tests.hosts.cluster import Cluster
from tests.recipes.test_every_recipe import QUIET, models, sample  # noqa: F401
from tests.recipes.test_recipes import rows, share, without_reports  # noqa: F401

ROWS = [{"prompt": f"Row {i}", "index": i} for i in range(5)]
STOPS = list(range(4, 50))
pytestmark = pytest.mark.usefixtures("one_device")


def own_index(index):
    return [float(x) for x in index]


@pytest.fixture
def settings(settings_for):
    changes = {"data.path": ROWS, "batch_size": 2, "group_size": 4, "max_new_tokens": 12, "stop_ids": STOPS}
    return settings_for() | changes | {"reward.fn": vowels, "rollout.max_lag": 2}


def draws(settings, steps, params_at=None):
    """What each step draws, without training."""
    trainer = trainer_for("reinforce", settings)
    state = trainer.first_state()
    for step in range(steps):
        drawn = trainer.create_train_batch(
            dataclasses.replace(state, params={"policy": params_at(step)}) if params_at else state
        )
        state = dataclasses.replace(state, step=step + 1, position=drawn.position, program_state=drawn.program_state)
        yield drawn


def test_a_step_has_its_own_rows_and_each_token_its_own_sampler(settings, tmp_path):
    folders = [tiny.write_model(tmp_path / str(seed), "llama", seed=seed) for seed in range(3)]
    loaded, weights = [jaxrl_lm.load_model(x) for x in folders], [tiny.read_weights(x) for x in folders]
    settings |= {"reward.fn": own_index}
    plain = [x.streams[""].arrays for x in draws(settings | {"rollout.max_lag": 0}, 7, lambda _: loaded[0].params)]
    lags, endings = set(), set()
    for step, drawn in enumerate(draws(settings, 7, lambda step: loaded[step % 3].params)):
        arrays = drawn.streams[""].arrays
        np.testing.assert_array_equal(arrays["prompt_id"], plain[step]["prompt_id"])  # Every third batch is short.
        np.testing.assert_array_equal(arrays["mask"].any(-1), plain[step]["mask"].any(-1))
        for b, g in np.argwhere(arrays["mask"].any(-1)):
            tokens, logp, lag = (arrays[name][b, g][arrays["mask"][b, g]] for name in ("action", "sampler_logp", "lag"))
            prompt = loaded[0].tokenizer.encode_prompt(ROWS[arrays["prompt_id"][b]]["prompt"])
            by_step = np.array([tiny.logp(x, prompt, tokens) for x in weights])
            np.testing.assert_allclose(logp, by_step[(step - lag) % 3, range(len(tokens))], atol=1e-4)
            assert lag[0] == min(step, 2) and not np.isin(tokens[:-1], STOPS).any()
            assert arrays["terminated"][b, g] == (tokens[-1] in STOPS) and (tokens[-1] in STOPS or len(tokens) == 12)
            assert arrays["reward"][b, g].sum() == arrays["prompt_id"][b]
            lags.add(tuple(dict.fromkeys(lag.tolist())))
            endings.add(bool(arrays["terminated"][b, g]))
        if not step:
            np.testing.assert_array_equal(arrays["action"], plain[0]["action"])
        assert {due for due, _ in drawn.program_state["lag.samples"]} == {step + 1, step + 2}
    assert lags == {(0,), (1,), (2,), (2, 1), (2, 1, 0)} and endings == {True, False}


@pytest.mark.parametrize("max_lag", [1, 2, 5])
def test_the_budget_is_the_best_for_the_lengths_seen(max_lag):
    longest = np.random.default_rng(0).lognormal(7, 1, 16).astype(int)
    times = [np.maximum(budget, longest - max_lag * budget).mean() for budget in range(1, longest.max())]
    assert times[token_budget(longest.tolist(), max_lag) - 1] <= min(times) + 1


@pytest.mark.slow
def test_a_long_tail_takes_a_quarter_fewer_ticks_whatever_the_limit(settings, tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path / "model", "llama", max_position_embeddings=1024)
    settings |= {"model.path": str(model), "temperature": 100.0, "stop_ids": STOPS[:6], "max_new_tokens": 1000}
    settings |= {"group_size": 8, "data.path": ROWS[:4], "rollout.slots": 16}
    ticks, tick, results = [], Engine.tick, {}
    monkeypatch.setattr(Engine, "tick", lambda engine: ticks.append(1) or tick(engine))
    for lag in (0, 2):
        ticks.clear()
        tokens = sum(x.streams[""].arrays["mask"].sum() for x in draws(settings | {"rollout.max_lag": lag}, 12))
        results[lag] = np.array([len(ticks), len(ticks) / tokens])
    print(results)
    assert (results[2] <= 0.75 * results[0]).all()


@pytest.mark.parametrize(
    ("recipe", "changes", "cause"),
    [
        ("grpo", {"rollout.fn": "jaxrl_lm.rollouts:sampled"}, "rollout.fn is set"),
        ("grpo", {"env.fn": "tests.envs.games:Echo"}, "env.fn is set"),
        ("remax", {}, "auxiliary is set"),
        ("pf_ppo", {}, "selection.pick.fn is set"),
        ("repo", {}, "selection.replay.fn is set"),
        ("a_star_po", {}, "takes ref_rewards"),
        ("segment_po", {}, "takes segment_value"),
        ("dpo", {"stop_ids": None}, "nothing is sampled"),
        ("grpo", {"rollout.max_lag": 0, "rollout.lag_weights": True}, "no effect: rollout.max_lag is 0"),
        ("grpo", {"data.path": [{"prompt": "Hi", "answer": [Fraction(1, 3)]}]}, "the column answer of row 1"),
        ("grpo", {"rollout.max_lag": -1}, "whole number"),
    ],
)
def test_what_cannot_be_carried_is_refused(settings, recipe, changes, cause):
    with pytest.raises(UserError, match=cause):
        trainer_for(recipe, settings | changes)


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param("grpo", marks=pytest.mark.slow),
        *(pytest.param(x, marks=pytest.mark.verify) for x in ("dapo", "mopps", "ppo", "tbrm")),
    ],
)
def test_a_run_that_is_extended_ends_like_an_unbroken_one(settings, tmp_path, recipe):
    settings |= {"steps": 6, "optimizer.learning_rate": 1e-2, "eval.path": ROWS[:2]}
    unbroken = jaxrl_lm.train(recipe, tmp_path / "unbroken", settings)
    for steps in (1, 4, 6):
        resumed = jaxrl_lm.train(recipe, tmp_path / "resumed", settings | {"steps": steps})
    assert without_timing(resumed.metrics) == without_timing(unbroken.metrics)
    np.testing.assert_array_equal(flat(resumed.model.params), flat(unbroken.model.params))

    assert [x["max_lag"] for x in unbroken.metrics] == [0, 1, 2, 2, 2, 2]
    assert max(x["sampler_gap"] or 0 for x in unbroken.metrics) < 1e-4
    assert unbroken.metrics[0]["stale_gap"] is None and unbroken.metrics[-1]["stale_gap"] > 1e-2
    assert all(x["metrics"]["max_lag"] == 0 for x in unbroken.evaluations)


@pytest.mark.verify
@pytest.mark.parametrize("recipe", ["grpo", "rloo"])
def test_the_tiny_task_is_learned(models, tmp_path, recipe):  # noqa: F811
    settings = QUIET | {"model.path": models["start"], "data.path": rows(96), "reward.fn": share, "steps": 30}
    rewards = {}
    for lag in (0, 2):
        changes = {"optimizer.learning_rate": 1e-3, "rollout.max_lag": lag}
        run = jaxrl_lm.train(recipe, tmp_path / str(lag), settings | changes)
        rewards[lag] = np.mean(share([x for result in sample(run.model) for x in result["responses"]]))
    print(recipe, rewards)
    assert run.metrics[-1]["lag"] > 1
    assert rewards[2] - 0.25 > 0.75 * (rewards[0] - 0.25) > 0.1  # The start earns 0.25.


@pytest.mark.verify
@pytest.mark.parametrize("count", [1, 2])
def test_a_killed_run_ends_in_the_same_weights(settings, tmp_path, count):
    settings |= {"data.path": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), "reward.fn": "tests.helpers:vowels"}
    settings |= {"steps": 12, "checkpoint_every": 2, "optimizer.learning_rate": 1e-2}
    command = ["train", "grpo", *flags(settings), "--workdir"]
    Cluster([*command, tmp_path / "unbroken"], count, devices=1).succeed()

    cluster, log = Cluster([*command, tmp_path / "killed"], count, devices=1), tmp_path / "killed/metrics.jsonl"
    while cluster.is_running() and len(read_records(log)) < 7:
        time.sleep(0.005)
    for process in cluster.processes:
        process.kill()
    assert -signal.SIGKILL in cluster.wait()
    assert "Resuming after step" in Cluster([*command, log.parent], count, devices=1).succeed().outputs[0]

    def results(folder):
        return without_timing(read_records(folder / "metrics.jsonl")), flat(
            jaxrl_lm.load_model(folder / "model").params
        )

    np.testing.assert_equal(results(tmp_path / "killed"), results(tmp_path / "unbroken"))
    if count > 1:  # The schedule is that of one process with other slots.
        alone = jaxrl_lm.train("grpo", tmp_path / "alone", settings | {"rollout.slots": 3})
        for name in ("length", "lag", "token_budget"):
            assert [x[name] for x in alone.metrics] == pytest.approx([x[name] for x in read_records(log)])
