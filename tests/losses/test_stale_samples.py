"""The decoupled ratio of `rollout.max_lag`, the mask on the ratio to the sampler, and which methods get weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError, advantages, losses, mdp, metrics
from jaxrl_lm.config import resolve
from jaxrl_lm.signatures import split_signature
from jaxrl_lm.training import streams_for_run
from tests import oracle, tiny
from tests.helpers import stage
from tests.policy_batches import apply, close, random_batch

# One episode whose ratios to the sampler are 0.4, 0.5, 2 and 6, and then padding.
OLD, SAMPLER = (np.log([[x]], dtype=np.float32) for x in ([0.2, 0.25, 0.5, 0.6, 1], [0.5, 0.5, 0.25, 0.1, 0.01]))
MASK, ADVANTAGE = np.array([[[True] * 4 + [False]]]), np.float32([[[1, -2, 3, 4, 5]]])
EPISODE = {"logp": OLD, "old_logp": OLD, "sampler_logp": SAMPLER, "mask": MASK, "advantage": ADVANTAGE}
MASKED = stage("masked", advantages.sampler_mask, "advantage", 10)


def method_of(recipe, changes=None, max_lag=2):
    settings = {"model.path": "model", "data.path": "rows.jsonl", "rollout.max_lag": max_lag} | (changes or {})
    return streams_for_run(resolve(jaxrl_lm.get_config(recipe), settings, jaxrl_lm.get_config)).default


def gradient(method, arrays):
    """Of the loss by `logp`, after the stages."""
    staged = method.run_stages({"step": 0, "key": jax.random.key(0)} | arrays, method.first_memory())[0]
    return jax.grad(lambda logp: method.loss_terms(staged | {"logp": logp})["loss"])(arrays["logp"])


def test_the_mask_by_hand():
    arrays = EPISODE | {"sampler_logp": SAMPLER - np.float32(1e-6)}  # Rounding must not decide at the bound.
    close(apply(advantages.sampler_mask, arrays)[0, 0], [0, -2, 3, 0, 0])
    close(apply(advantages.sampler_mask, arrays, normalize=True)[0, 0], [0, -4, 6, 0, 0])
    close(apply(advantages.sampler_mask, arrays, low=0.3, high=1.5)[0, 0], [1, -2, 0, 0, 0])
    close(apply(advantages.sampler_mask, arrays, ratio=mdp.episode_ratio)[0, 0], [1, -2, 3, 4, 0])  # It is 2.4.
    close(apply(advantages.sampler_mask, arrays, ratio=mdp.episode_ratio, high=2)[0, 0], np.zeros(5))
    with pytest.raises(ValueError, match="low must be a number from 0 to 1"):
        apply(advantages.sampler_mask, arrays, low=5, high=0.5)


@pytest.mark.parametrize(
    ("changes", "max_lag", "weights"),
    [
        ({}, 0, [1, 1, 1, 1]),
        ({}, 2, [0.4, 0.5, 2, 6]),
        ({"rollout.lag_weights": False}, 2, [1, 1, 1, 1]),
        (MASKED | {"stages.masked.low": 0.45}, 0, [0, 1, 1, 0]),
        (MASKED | {"stages.masked.low": 0.45}, 2, [0, 0.5, 2, 0]),
        (stage("corrected", advantages.sampler_correction, "advantage", 10), 2, [0.4, 0.5, 2, 2]),
    ],
)
def test_the_gradient_of_ppo_by_hand(changes, max_lag, weights):
    """The policy has moved by factors of 1.1, 0.9, 1.3 and 1 from `old`, so the third action is clipped."""
    changes = changes | {"loss.fn": losses.ppo, "passes": 2, "stages.advantage.fn": lambda mask: jnp.array(ADVANTAGE)}
    moved = np.float32([1.1, 0.9, 1.3, 1, 1])
    found = gradient(method_of("reinforce", changes, max_lag), EPISODE | {"logp": OLD + np.log(moved)})
    close(found[0, 0], [*(-np.array([1.1 * 1, 0.9 * -2, 0, 1 * 4]) * weights / 4), 0])


def test_the_kl_term_has_the_weights_too_and_one_update_needs_no_further_pass():
    arrays, method = random_batch(), method_of("grpo")
    arrays["old_logp"] = arrays["logp"]
    weight = np.exp(arrays["logp"] - arrays["sampler_logp"])
    close(gradient(method, arrays), weight * gradient(method_of("grpo", max_lag=0), arrays))
    assert method.names_before_update & {"logp", "old_logp"} == set()


def test_padding_is_never_read():
    def total(logp):
        return mdp.decoupled_logp(logp, OLD, np.where(MASK, SAMPLER, -np.inf), MASK).sum()

    value, slope = jax.value_and_grad(total)(np.where(MASK, OLD, np.nan))
    close((value, slope[0, 0]), (OLD.sum(), [0.4, 0.5, 2, 6, 0]))


def test_the_expected_gradient_is_the_policys_at_each_state_that_the_sampler_visits(float64):
    """It is that of `sum_s visits(s) sum_a pi(a | s) Q(s, a)`, with the visits and Q of the sampler."""
    problem, logits, sampler = oracle.MDP, oracle.random_logits(0), oracle.random_logits(1)
    chances = np.asarray(oracle.probabilities(sampler))
    visits = np.bincount(problem.states.ravel(), (problem.mask * chances[:, None]).ravel(), len(logits))
    q, _ = oracle.evaluate(problem, sampler)
    policy = np.exp(tiny.log_softmax(logits))
    wanted = -visits[:, None] * policy * (q - (policy * q).sum(-1, keepdims=True))

    def expected_loss(method, moving):
        def one(arrays):
            arrays = {name: x[None, None] for name, x in arrays.items()} | {"step": 0, "key": jax.random.key(0)}
            return method.loss_terms(method.run_stages(arrays, {})[0])["loss"]

        tables = {"logp": oracle.logp(moving), "sampler_logp": oracle.logp(sampler), "mask": oracle.MASK}
        arrays = {name: x[0] for name, x in tables.items()} | {"reward": problem.along(problem.reward)}
        return chances @ jax.vmap(one)(arrays)

    with_lag, without = (
        jax.jit(jax.grad(functools.partial(expected_loss, method_of("reinforce", max_lag=lag))))(logits)
        for lag in (2, 0)
    )
    np.testing.assert_allclose(with_lag, wanted, atol=1e-12)
    assert np.abs(without - wanted).max() > 0.05


def own_loss(logp, reward, mask):
    return -mdp.token_mean(logp * reward, mask)


def own_weights(advantage, old_logp, sampler_logp):
    return advantage * jnp.exp(old_logp - sampler_logp)


@pytest.mark.parametrize("recipe", ["tbrm", "online_dpo", "rebel", "topr"])
def test_a_method_that_holds_off_policy_or_corrects_itself_stays_as_it_is(recipe):
    arrays = {name: x for name, x in random_batch().items() if name != "kind"}
    arrays |= dict.fromkeys(("log_partition", "ref_log_partition"), arrays["value"])
    with_lag, without = (jax.jit(functools.partial(gradient, method_of(recipe, max_lag=x)))(arrays) for x in (2, 0))
    assert np.abs(without).max() > 0
    np.testing.assert_array_equal(with_lag, without)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("p3o", {}),
        ("sppo", {}),
        ("grpo", {"source": "ref"}),
        ("win_rate_self_play", {}),
        ("reinforce", {"loss.fn": own_loss}),
        ("reinforce", stage("weighted", own_weights, "advantage", 10)),
    ],
)
def test_a_method_that_may_need_fresh_samples_is_refused_until_its_user_chooses(recipe, changes):
    with pytest.raises(UserError, match=r"Set rollout\.lag_weights"):
        method_of(recipe, changes)
    for choice in (True, False):
        [loss] = method_of(recipe, changes | {"rollout.lag_weights": choice}).losses
        assert ("sampler_logp" in loss.inputs) == choice


NEED_WEIGHTS = """
a_lol aent canon cispo clip_cov dapo dr_grpo empg filtered_bc grpo gspo high_entropy kl_cov kl_loss lite_ppo loop poad
ppo ppo_max qae reinforce reinforce_plus_plus remax rloo rto seed_grpo segment_po simple_po success_sft ttrl
unlikeliness vapo
"""
MAY_NEED_WEIGHTS = """
archer bc cream dno inpo nash_md p3o preference_model refuel rspo sft sppo win_rate_self_play xpo
"""
NEED_NO_WEIGHTS = """
a_star_po accelerated_po aligndistil alpha_dpo alphapo aot aot_unpaired apo_down apo_zero apo_zero_unpaired bco_pair
cdpo chosen_sft clamped_entropy_bonus copg cpo cpo_ipo curry_dpo direct_advantage discopop distillation dpo dqo dro
entropy_bonus exact_kl_loss exo_pair ilql inverse_q_star ipo iterated_dpo js_dpo kto ld_dpo lipo monte_carlo_returns
multi_preference nca_pair on_policy_distillation online_dpo oreo oreo_step orpo path_consistency process_reward_model
rebel repo reward_model robust_dpo rover rso rso_sampled sem_dpo shiq simpo slic soft_dpo soft_q_learning sppo_hard
success_critic tbrm tdpo topr udpo value_loss vas wpo
"""


@pytest.mark.parametrize(
    ("names", "wanted"),
    [(NEED_WEIGHTS, True), (MAY_NEED_WEIGHTS, None), (NEED_NO_WEIGHTS, False)],
    ids=["true", "unknown", "false"],
)
def test_which_losses_need_weights_on_stale_samples(names, wanted):
    functions = {name: getattr(losses, name) for name in names.split()}
    found = {name: losses.needs_weights(fn, split_signature(fn, name)[0]) for name, fn in functions.items()}
    assert found == dict.fromkeys(functions, wanted)


def test_the_metrics_tell_rounding_from_staleness():
    arrays = EPISODE | {"lag": np.array([[[2, 1, 0, 0, 7]]]), "ref_logp": np.full_like(OLD, np.log(0.5))}
    wanted = {"sampler_gap": np.log(12) / 2, "stale_gap": np.log(5) / 2, "kl": np.log(1.2), "lag": 0.75, "max_lag": 2}
    assert apply(metrics.stale_samples, arrays) | apply(metrics.lags, arrays) == pytest.approx(wanted, abs=1e-6)
