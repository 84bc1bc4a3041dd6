"""Chains of stages, added terms, and memories of each prompt."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_lm import UserError, get_config, losses, rewards
from jaxrl_lm.config import resolve
from jaxrl_lm.mdp import token_mean
from jaxrl_lm.training import build_method
from tests.helpers import trainer_for

pytestmark = pytest.mark.usefixtures("one_device")


def test_a_chain_runs_in_the_order_of_its_numbers_and_the_raw_reward_is_logged(settings_for):
    def visits(prompt_id, state=lambda prompts: jnp.zeros(prompts)):
        return state[prompt_id], state.at[prompt_id].add(1)

    settings = settings_for(
        reward__fn=lambda completions: [3.0] * len(completions),
        stages__reward_10__fn=lambda reward: reward**2,
        stages__reward_9__fn=lambda reward: 2 * reward,
        stages__reward__fn=lambda reward: reward + (reward != 0),
        stages__visits__fn=visits,
        loss__plus__probe__fn=lambda reward: reward.max(),
        loss__plus__probe__weight=0.5,
        loss__fn=lambda logp: 1 + 0 * logp.sum(),
    )
    trainer = trainer_for("reinforce", settings)
    state, values = trainer.step(trainer.first_state())
    assert (values["reward"], values["loss/probe"], values["loss"]) == (3, 64, 33)
    drawn = [x.row.number - 1 for x in trainer.setup.data.draw(0)[0]]
    assert np.flatnonzero(state.memory[""]["visits"]).tolist() == sorted(drawn)
    assert values[f"state/visits/{drawn[0]}"] == 1


def test_added_terms_outlive_a_new_loss_and_functions_can_be_named(settings_for):
    changes = {"loss.fn": "jaxrl_lm.losses:grpo", "loss.aggregate": "jaxrl_lm.mdp:token_mean"}
    terms = build_method(resolve(get_config("ppo"), settings_for() | changes)).terms
    assert list(terms) == ["", "value"] and terms[""][1].values["aggregate"] is token_mean
    with pytest.raises(UserError, match=r"loss\.aggregate must be FILE"):
        build_method(resolve(get_config("grpo"), settings_for(loss__aggregate="token_mean")))


def test_an_override_does_not_remove_a_link_unless_it_says_so(settings_for):
    def stages(recipe, **changes):
        method = build_method(resolve(get_config(recipe), settings_for(**changes)))
        return [x.fn.__name__ for x in method.stages.values() if x.section[-1].isdigit()]

    selection = "jaxrl_lm.advantages:high_entropy"
    with pytest.raises(UserError, match=r"advantage_1\.fn is jaxrl_lm\.advantages:whiten.*set stages\.advantage_2\.fn"):
        stages("ppo", stages__advantage_1__fn=selection)
    with pytest.raises(UserError, match="overlong"):
        stages("dapo", stages__reward_1__fn="jaxrl_lm.rewards:hapo")
    with pytest.raises(UserError, match="kl_penalty"):
        stages("rloo", stages__reward_3__fn="jaxrl_lm.rewards:hapo")
    assert stages("ppo", stages__advantage_2__fn=selection) == ["kl_penalty", "whiten", "high_entropy"]
    assert stages("ppo", stages__advantage_1__fn=None, stages__advantage_2__fn=selection)[1:] == ["high_entropy"]
    assert stages("ppo", stages__reward_3__fn="jaxrl_lm.rewards:adaptive_kl") == ["adaptive_kl", "whiten"]


def test_a_recipes_own_function_keeps_its_settings_however_it_is_given(settings_for):
    assert resolve(get_config("reward_augmented_dpo"), settings_for(loss__fn=losses.dpo)).loss.beta == 0.01
    assert "beta" not in resolve(get_config("reward_augmented_dpo"), settings_for(loss__fn=losses.ipo)).loss
    given = settings_for(stages__reward_3__fn=rewards.kl_penalty, loss__plus__value__fn=losses.value_loss)
    config = resolve(get_config("ppo_max"), given)
    assert (config.stages.reward_3.beta, config.loss.plus.value.clip) == (0.02, 0.2)


def test_minibatches_split_just_the_axes_that_run_over_prompts(settings_for):
    weights = jnp.array([1.0, -1.0])

    def grad_norm(loss, **stages):
        settings = settings_for(batch_size=2, minibatches=2, loss__fn=loss, **stages)
        trainer = trainer_for("dpo", settings)
        return trainer.step(trainer.first_state())[1]["grad_norm"]

    def staged(logp, by_place, by_place_and_prompt):
        return (logp.sum(-1) * by_place * by_place_and_prompt.T).sum()

    inline = grad_norm(lambda logp, mask: (logp.sum(-1) * weights * mask.sum(-1)).sum())
    stages = {"stages__by_place__fn": lambda: weights, "stages__by_place_and_prompt__fn": lambda mask: mask.sum(-1).T}
    assert grad_norm(staged, **stages) == pytest.approx(inline, rel=1e-6)
