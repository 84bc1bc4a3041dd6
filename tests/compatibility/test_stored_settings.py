"""A run of any recipe keeps the settings of format 1. settings-v1.json has them as that release resolved them."""

import json
from pathlib import Path

import pytest
from flax.traverse_util import unflatten_dict

import jaxrl_lm
from jaxrl_lm.config import REQUIRED, flatten, function_name, may_change
from jaxrl_lm.training import build_method, resolve_resumed
from jaxrl_lm.training._migrations import migrate

STORED = json.loads(Path(__file__).with_name("settings-v1.json").read_text(encoding="utf-8"))


def resumed(name, overrides):
    """The settings that the run's record holds, and those that the same command gives today."""
    recipe = flatten(jaxrl_lm.get_config(name))
    required = {key: 0.5 if key.startswith("loss.") else "a.py:b" for key, x in recipe.items() if x is REQUIRED}
    overrides = required | {"model.path": "model", "data.path": "rows.jsonl", "eval.path": None} | overrides
    config = STORED["defaults"] | {"max_length": 1024, "max_new_tokens": 64} | STORED["recipes"][name] | overrides
    record = migrate({"format_version": 1, "config": unflatten_dict(config, sep=".")})
    config = resolve_resumed(record, lambda: recipe, overrides, jaxrl_lm.get_config)
    method = build_method(config)
    bound = {
        f"{x.section}.{k}": v for x in (*method.functions, *method.selection.values()) for k, v in x.values.items()
    }

    def plain(settings):
        kept = {key: x for key, x in settings.items() if x is not None and not key.startswith("metrics.")}
        return {key: function_name(x) if callable(x) else x for key, x in kept.items()}

    return plain(flatten(record["config"])), plain(flatten(config) | bound)


@pytest.mark.parametrize("name", STORED["recipes"])
def test_every_recipe_keeps_its_settings(name):
    old, new = resumed(name, {})
    assert {key: new[key] for key in old} == old
    assert all(map(may_change, new.keys() - old.keys()))  # Such as how often to save.


def test_so_does_a_run_with_lora_or_with_a_replaced_link():
    assert resumed("sft", {"lora.rank": 4})[1]["optimizer.learning_rate"] == 2e-5
    link = {"stages.advantage_1.fn": "jaxrl_lm.advantages:high_entropy"}
    assert link.items() <= resumed("ppo", link)[1].items()


def test_a_stage_of_the_users_keeps_a_name_that_the_recipe_has_since_taken():
    old, new = resumed("ppo", {"stages.kl.fn": "jaxrl_lm.rewards:z_score"})
    assert {key: new[key] for key in old} == old and (new["stages.kl.output"], new["stages.reward_3.beta"]) == (
        "kl",
        0.05,
    )


def test_an_override_by_a_stages_new_name_is_not_hidden_by_a_kept_default():
    stored = STORED["defaults"] | STORED["recipes"]["pf_ppo"]
    record = migrate({"format_version": 1, "config": unflatten_dict(stored, sep=".")})
    given = {"model.path": "model", "data.path": "rows.jsonl", "stages.kl.beta": 0.3}
    assert resolve_resumed(record, lambda: jaxrl_lm.get_config("pf_ppo"), given, None).stages.reward_3.beta == 0.3


def test_a_replay_buffer_that_had_no_bound_gets_one_only_if_asked():
    key = "selection.replay.max_tokens"
    assert key not in resumed("repo", {})[1] and resumed("repo", {key: 5})[1][key] == 5


def test_a_function_keeps_its_meaning_in_another_recipe():
    new = resumed("dpo", {"loss.fn": "jaxrl_lm.losses:alpha_dpo", "loss.alpha": 0.1})[1]
    assert (new["loss.alpha"], new["loss.convention"]) == (0.1, "trl")
