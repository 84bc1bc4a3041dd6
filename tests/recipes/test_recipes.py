"""A tiny task, to write three letters of abcd with the share of a's as the reward, and resuming on it."""

import functools
import shutil

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.api import _train
from tests import tiny
from tests.helpers import assert_resumed_with_the_same_metrics, flat, tiered

PROMPTS = ["x", "y"]
TEACHERS = ("aligndistil", "inverse_q_star", "distillation", "on_policy_distillation")
# One recipe for each combination of source and roles. test_resume.py has data and policy with a reference alone.
COMBINATIONS = ("sft", "oreo_step", "ilql", "monte_carlo_returns", "distillation", "a_star_po", "rebel", "rover")
COMBINATIONS += (
    "soft_q_learning",
    "vas",
    "direct_advantage",
    "aligndistil",
    "inverse_q_star",
    "on_policy_distillation",
    "inpo",
    "repo",
    "mopps",
)


def share(completions, **_):
    return [text[:3].count("a") / 3 for text in completions]


def share_of_b(completions):
    return [text[:3].count("b") / 3 for text in completions]


@functools.cache
def _responses(count, weights, size):
    rng = np.random.default_rng(0)
    return [
        ["".join(rng.choice(list("abcd"), 3, p=np.divide(weights, sum(weights)))) for _ in range(size)]
        for _ in range(count)
    ]


def rows(count, weights=(1, 1, 1, 1), size=4):
    groups = map(list, _responses(count, tuple(weights), size))
    return [{"prompt": PROMPTS[i % 2], "responses": x, "scores": share(x)} for i, x in enumerate(groups)]


def pairs(count):
    ranked = [(row["prompt"], sorted(row["responses"], key=lambda x: -x.count("a"))) for row in rows(count)]
    return [{"prompt": prompt, "chosen": x[0], "rejected": x[-1]} for prompt, x in ranked]


def needs(recipe, teacher, swapped, critic):
    """What a user has to give this recipe."""
    online = jaxrl_lm.get_config(recipe).source != "data"
    settings = {"reward.fn": share} if online and recipe not in (*TEACHERS, "direct_advantage") else {}
    if recipe in ("constrained_rlhf", "gdpo", "maxmin"):
        settings = {"reward.terms.a.fn": share, "reward.terms.b.fn": share_of_b}
    settings |= {"stages.lagrangian.thresholds": [0.5, None]} if recipe == "constrained_rlhf" else {}
    settings |= {"roles.teacher.path": teacher} if recipe in TEACHERS else {}
    settings |= {"roles.swapped.path": swapped} if recipe == "aligndistil" else {}
    return settings | ({"roles.critic.path": critic} if recipe == "direct_advantage" else {})


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    monkeypatch.setattr(_train, "report", lambda _: None)


@pytest.mark.parametrize("recipe", tiered(COMBINATIONS, slow=["ilql", "inpo"]))
def test_a_resumed_run_keeps_every_role(settings_for, critic, tmp_path, recipe, one_device):
    settings = settings_for(
        data__path=rows(6), steps=4, checkpoint_every=2, max_new_tokens=4, optimizer__learning_rate=1e-2
    )
    settings |= needs(recipe, critic, tiny.write_model(tmp_path / "swapped", "llama", seed=3), critic)
    settings |= {"roles.previous.copy_every": 3} if recipe == "inpo" else {}
    if "reward.fn" in settings:
        settings["reward.fn"] = lambda completion_ids: [sum(x) % 5 / 4 for x in completion_ids]
    unbroken = jaxrl_lm.train(recipe, tmp_path / "run", settings)
    shutil.rmtree(tmp_path / "run/checkpoints/4")
    resumed = jaxrl_lm.train(recipe, tmp_path / "run", settings)
    assert_resumed_with_the_same_metrics(resumed.metrics, unbroken.metrics)
    assert all(x["updates"] and x.get("grad_norm", x.get("critic_grad_norm")) > 0 for x in resumed.metrics)
    assert resumed.metrics[-1].get("kl", 1) != 0
    for role, model in (unbroken.roles | {"policy": unbroken.model}).items():
        saved = tmp_path / "run" / ("model" if role == "policy" else f"roles/{role}")
        for folder in (saved, jaxrl_lm.export(tmp_path / "run", tmp_path / role, role=role)):
            np.testing.assert_array_equal(flat(jaxrl_lm.load_model(folder).params), flat(model.params))
