import copy
import sys

import jax.numpy as jnp
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.config import parse_value, resolve, updated
from tests import tiny
from tests.helpers import vowels


def misspelt(logp, ref_logps, mask): ...
def no_star(logp, mask, beta=0.1): ...
def no_default(logp, mask, *, beta): ...
def needs_reward(logp, reward): ...
def needs_weight(logp, data_weight): ...
def untrainable(ref_logp, mask): ...
def takes_all(**arrays): ...
def egg(hen): ...
def hen(egg): ...


def not_scalar(logp):
    return logp.sum(-1)


def second(logp):
    return logp[:, 1].sum()


def negated(reward):
    return -reward


def graded(completions, answer): ...


def wrong_shapes(logp):
    return (logp + jnp.ones(7)).sum()


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("simpoo", {}, "no recipe 'simpoo'. Did you mean simpo"),
        ("absent.py", {}, "absent.py does not exist"),
        ("dpo", {"stpes": 3}, "Unknown config key stpes. Did you mean steps"),
        ("dpo", {"model.pth": "x"}, "Did you mean model.path"),
        ("dpo", {"mesh": 3}, "Unknown config key mesh"),
        ("dpo", {"loss.bta": 1}, "Unknown config key loss.bta. Did you mean loss.beta"),
        ("dpo", {"optimizer.learning_rat": 1}, "Did you mean optimizer.learning_rate"),
        ("dpo", {"loss.beta": "high"}, "loss.beta must be a number"),
        ("dpo", {"steps": 2.5}, "steps must be a whole number"),
        ("dpo", {"data.shuffle": "no"}, "true or false"),
        ("dpo", {"optimizer.learning_rate": float("nan")}, "must be a number"),
        ("dpo", {"model.path": None}, "needs model.path"),
        ("dpo", {"epochs": 2}, "steps and epochs are both set"),
        ("dpo", {"minibatches": 3}, "must divide batch_size"),
        ("dpo", {"max_length": 500}, "context of 128"),
        ("dpo", {"max_length": 6}, "no room for a prompt"),
        ("dpo", {"microbatch.length": 8}, "cannot hold the longest episode"),
        ("dpo", {"stop_ids": [999], "eval.samples": 1}, "from 0 to 271"),
        ("dpo", {"reward.fn": vowels}, "reward.fn is set, but would have no effect"),
        ("sft", {"roles.ref.follow_rate": 0.1}, "nothing takes a readout of it"),
        ("sft", {"loss.reduction": "mean"}, "reduction must be token_mean"),
        ("sft", {"optimizer.fn": "optax:sgd", "optimizer.b1": 0.9}, "Unknown config key optimizer.b1"),
        ("dpo", {"loss.fn": None, "loss.plus.a.fn": misspelt, "loss.beta": 1}, "loss.beta is set, but loss.fn is not"),
        ("dpo", {"loss.fn": None}, "loss.fn is not set"),
        ("dpo", {"loss.plus": 1}, "Unknown config key loss.plus"),
        ("dpo", {"roles.teacher.pth": "x"}, "Did you mean roles.teacher.path"),
        ("dpo", {"loss.fn": "dpo"}, "FILE.py:NAME or module:NAME"),
        ("dpo", {"loss.fn": "jaxrl_lm.losses:dpa"}, "no function dpa. Did you mean dpo"),
        ("dpo", {"loss.fn": "no_such_module:f"}, "No module named"),
        ("dpo", {"loss.fn": misspelt}, "takes ref_logps.*Did you mean ref_logp.*known ones are: .*entropy"),
        ("dpo", {"loss.fn": no_star}, r"put a \* before it"),
        ("dpo", {"loss.fn": no_default}, "--config.loss.beta="),
        ("dpo", {"loss.fn": needs_reward}, "needs a reward for each response.*row 1.*'score_chosen'.*reward.fn"),
        ("dpo", {"loss.fn": lambda logp, advantage: 0}, "needs a source or a stage"),
        ("dpo", {"loss.fn": lambda logits: 0}, "only a vocabulary function gets"),
        ("dpo", {"vocabulary.ref_kl.fn": second}, "nothing takes ref_kl"),
        ("dpo", {"loss.fn": lambda x: 0, "vocabulary.x.fn": lambda logits: logits}, "one number per action"),
        ("dpo", {"loss.fn": lambda x: 0, "vocabulary.x.fn": lambda logits, old_logits: 0}, "any role but old"),
        ("dpo", {"loss.fn": lambda logp, ref_value: 0}, "value head of ref is read but no loss trains it"),
        ("dpo", {"step_separator": "."}, "nothing takes turn"),
        ("dpo", {"source": "polcy"}, "Did you mean policy"),
        ("distillation", {}, "roles.teacher.path"),
        ("direct_advantage", {}, "roles.critic.path"),
        ("copg", {"source": "policy"}, "needs a group_size"),
        (
            "copg",
            {"data.path": [{"prompt": "a", "responses": ["b", "c"], "scores": [1]}]},
            "row 1: each response needs",
        ),
        ("ilql", {"data.path": tiny.SCORED, "roles.target.follows": "policy"}, "follows to one of: critic"),
        ("oreo", {"data.path": tiny.SCORED, "roles.critic.optimizer.b3": 1}, "key roles.critic.optimizer.b3"),
        ("oreo", {"data.path": tiny.SCORED, "loss.heads": "policy"}, "None: roles.critic.optimizer.learning_rate"),
        ("dpo", {"loss.heads": "critic"}, "loss.heads is set, but would have no effect"),
        (
            "oreo",
            {
                "data.path": tiny.SCORED,
                "roles.critic.optimizer.learning_rate": abs,
                "roles.critic.optimizer.schedule": "cosine",
            },
            "roles.critic.optimizer.schedule would have no effect",
        ),
        ("direct_advantage", {"stages.advantage.fn": None}, "takes advantage, but this method has no array"),
        (
            "sft",
            {"loss.plus.a.fn": "jaxrl_lm.losses:sft", "loss.plus.a.weight": lambda step: 1 if step else 0},
            "loss.plus.a.weight raised",
        ),
        (
            "sft",
            {"data.path": [{"prompt": "a", "completion": "b", "label": False}], "metrics.m.fn": lambda data_label: 0},
            "row 1: label is false",
        ),
        ("dpo", {"loss.fn": untrainable}, "cannot train the policy"),
        ("dpo", {"loss.fn": takes_all}, "kwargs"),
        ("dpo", {"loss.fn": not_scalar}, r"one scalar, not the shape \[4, 2\]"),
        ("dpo", {"loss.fn": wrong_shapes}, r"wrong_shapes.*raised .*test_resolve.py, line"),
        ("dpo", {"loss.fn": needs_weight, "data.path": [tiny.PAIRS[0] | {"weight": 1}, tiny.PAIRS[1]]}, "row 2"),
        ("dpo", {"stages.egg.fn": egg, "stages.hen.fn": hen}, "need each other"),
        ("sft", {"loss.fn": second}, "IndexError.*group_size"),
        ("dpo", {"metrics.tokens.fn": second}, "returns tokens, which is logged already"),
        ("dpo", {"eval.holdout": 1.0}, "whole number of rows"),
        ("dpo", {"source": "policy"}, "takes preference"),
        ("sft", {"data.path": [{"prompt": "a", "completion": "b", "label": False}]}, "row 1: label is false"),
        ("online_dpo", {"data.path": [{"text": "a"}]}, "has no prompts"),
        (
            "online_dpo",
            {
                "reward.fn": vowels,
                "loss.fn": second,
                "stages.reward.fn": negated,
                "stages.preference.fn": None,
                "metrics.pairs.fn": None,
            },
            "does not depend on reward",
        ),
        (
            "online_dpo",
            {"reward.fn": graded, "data.path": [{"prompt": "a", "answer": 1}], "eval.path": [{"prompt": "b"}]},
            "takes answer, which is not a column of eval.path",
        ),
        ("online_dpo", {}, "needs a reward"),
        ("online_dpo", {"reward.fn": vowels, "temperature": 0}, "temperature must be above 0"),
        ("online_dpo", {"reward.fn": vowels, "group_size": 1}, r"\[4, 1, 6\]"),
        ("sft", {"logging.wandb_project": "p"}, r"^wandb is not installed.*pip install wandb$"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(settings_for, tmp_path, monkeypatch, recipe, changes, message):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=message):
        jaxrl_lm.train(recipe, tmp_path / "run", settings_for() | changes)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_key_in_a_python_config_is_caught(settings_for, tmp_path):
    config = jaxrl_lm.get_config("dpo")
    config.loss.fn = not_scalar
    config.eval.evry = 3
    with pytest.raises(UserError, match=r"Did you mean eval\.every"):
        jaxrl_lm.train(config, tmp_path, settings_for())


def test_an_override_clears_what_it_replaces_and_leaves_the_recipe_alone():
    recipe = jaxrl_lm.get_config("sentiment")
    config = resolve(recipe, {"loss.fn": not_scalar, "reward.fn": vowels, "epochs": 2, "eval.holdout": 3})
    assert config.loss.to_dict() == {"fn": not_scalar}
    assert (config.reward.model, config.reward.label, config.steps, config.eval.path) == (None,) * 4
    assert resolve(recipe, {}).to_dict() == jaxrl_lm.get_config("sentiment").to_dict()


def test_a_resolved_config_is_frozen_and_keeps_the_lists_that_it_was_given():
    given = {"model.path": "m", "data.path": tiny.PAIRS, "rollout.fn": vowels, "rollout.examples": [{"a": [1]}]}
    config = resolve(jaxrl_lm.get_config("ppo"), given)
    assert (config.data.path, config.rollout.examples) == (tiny.PAIRS, [{"a": [1]}])
    changed = updated(config, {"max_length": 9}, remove=["stages.kl"])
    assert (changed.max_length, config.max_length) == (9, None) and "kl" in config.stages and "kl" not in changed.stages
    for frozen in (config, changed, copy.deepcopy(config)):
        with pytest.raises(AttributeError, match="frozen"):
            frozen.seed = 1
        with pytest.raises(KeyError, match="frozen"):
            frozen.loss.plus.value.update(clip=1)
        with pytest.raises(AttributeError, match="locked"):
            del frozen.stages.whiten


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "3", 3),
        ("loss.beta", "1e-2", 0.01),
        ("data.shuffle", "false", False),
        ("data.shuffle", "False", False),
        ("data.path", "2024", "2024"),
        ("stop_ids", "[1,9]", [1, 9]),
        ("optimizer.max_grad_norm", "None", None),
        ("loss.reduction", "token_mean", "token_mean"),
        ("loss.beta", "print(1)", "print(1)"),
    ],
)
def test_command_line_values(key, text, value):
    assert repr(parse_value(key, text)) == repr(value)
