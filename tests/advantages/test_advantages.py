"""Each advantage against a hand calculation, or a plain loop that shares no code with it."""

import jax
import numpy as np
import pytest

from jaxrl_lm import advantages, mdp, metrics, rewards
from jaxrl_lm.training._binding import bind
from tests.policy_batches import G, apply, call, close, outcomes, random_batch

BATCH = random_batch()
MASK = BATCH["mask"]
KEY = {"key": BATCH["key"]}
GROUP_METHODS = ("grpo", "dr_grpo", "rloo", "lite_ppo", "repo", "qae", "canon", "canon_length", "seed_grpo")


def first(fn, arrays, **settings):
    """The advantage of each episode's first action."""
    return call(fn, arrays, **settings)[..., 0]


def by_group(rule):
    """Applies a rule to the totals of each group's real episodes."""
    expected = np.zeros(MASK.shape)
    for b, real in enumerate(MASK.any(-1)):
        if real.any():
            expected[b, real] = rule(BATCH["reward"][b, real].sum(-1, np.float64))[:, None]
    return expected * MASK


def test_group_baselines_against_a_loop():
    close(call(advantages.grpo, BATCH), by_group(lambda r: (r - r.mean()) / (r.std(ddof=1) + 1e-6)))
    close(call(advantages.dr_grpo, BATCH), by_group(lambda r: r - r.mean()))
    close(call(advantages.rloo, BATCH), by_group(lambda r: r - (r.sum() - r) / (len(r) - 1)))
    batch_std = BATCH["reward"].sum(-1)[MASK.any(-1)].std(ddof=1)
    close(call(advantages.lite_ppo, BATCH), call(advantages.dr_grpo, BATCH) / (batch_std + 1e-6))
    full = MASK.any(-1).all(-1)
    close(first(advantages.dr_grpo, BATCH)[full], (G - 1) / G * first(advantages.rloo, BATCH)[full])
    close(first(advantages.rloo, BATCH).sum(-1), 0)


def test_grpo_by_hand_and_lite_ppo_on_one_group():
    for fn in (advantages.grpo, advantages.lite_ppo):
        close(first(fn, outcomes([1, 0, 0, 0])), [[1.5, -0.5, -0.5, -0.5]])


def test_a_missing_reward_is_not_zero():
    close(first(advantages.dr_grpo, outcomes([-1, -3, None])), [[1, -1, 0]])


def test_groups_without_variance_get_exactly_zero_and_are_counted():
    arrays = outcomes([[0.1] * 7, [1] * 4 + [None] * 3, [0.7] + [None] * 6, [None] * 7], np.arange(1, 8)) | KEY
    arrays |= {"entropy": arrays["mask"] * 1.0, "kind": np.zeros((4, 7), int), "answer": np.zeros((4, 7), int)}
    results = jax.jit(lambda x: {name: apply(getattr(advantages, name), x) for name in GROUP_METHODS})(arrays)
    assert [name for name, x in results.items() if np.any(np.asarray(x))] == []
    assert not call(advantages.grpo, arrays, eps=0).any()
    assert not call(advantages.whiten, arrays | {"advantage": np.full((4, 7, 7), 0.1, np.float32)}).any()
    logged = call(metrics.groups, outcomes([[0.1] * 3, [3, 1, 2], [5, 5, None], [None] * 3]))
    assert logged == pytest.approx({"no_variance": 2 / 3, "reward_std": 1 / 3})


@pytest.mark.parametrize("name", GROUP_METHODS)
def test_a_group_of_one_is_refused(name):
    with pytest.raises(ValueError, match="group_size"):
        call(getattr(advantages, name), {key: x[:, :1] if x.ndim > 1 else x for key, x in BATCH.items()})


def test_replayed_and_fresh_episodes_are_normalised_apart():
    arrays = outcomes([[1, 0, 9, 5], [1, 0, -4, 70], [1, 0, None, None]]) | {"kind": np.array([[0, 0, 5, 5]] * 3)}
    close(first(advantages.repo, arrays, eps=0) * np.sqrt(2), [[1, -1, 1, -1], [1, -1, -1, 1], [1, -1, 0, 0]])


@pytest.mark.parametrize("quantile", [0, 0.4, 0.5, 1])
def test_qae_interpolates_its_quantile(quantile):
    expected = by_group(lambda r: (r - np.quantile(r, quantile)) / (r.std(ddof=1) + 1e-6))
    close(call(advantages.qae, BATCH, quantile=quantile), expected)


def test_qae_by_hand():
    close(first(advantages.qae, outcomes([1, 1, 0, 0]), eps=0), np.sqrt(3) * np.array([[0.8, 0.8, -0.2, -0.2]]))


def test_segments_are_whitened_among_the_uncertain_actions():
    arrays = {"advantage": np.float32([[[1, 50, 3, 5, 9]]]), "old_logp": np.log([[[0.5, 0.95, 0.1, 0.8, 0.5]]])}
    close(call(advantages.whiten_uncertain, arrays | {"mask": np.arange(5)[None, None] < 4}), [[[-1, 50, 0, 1, 0]]])


def test_the_papers_qae_moves_only_the_successes_of_hard_prompts_and_the_failures_of_easy_ones():
    paper = {"interpolate": False, "ddof": 0, "eps": 1e-8}
    for size in (5, 15):  # In float32, 0.4 * 15 is just above 6.
        success = np.arange(size) < np.arange(1, size)[:, None]
        rate = success.mean(-1, keepdims=True)
        expected = (success * 1.0 - (success.sum(-1, keepdims=True) > 3 * size // 5)) / np.sqrt(rate * (1 - rate))
        close(first(advantages.qae, outcomes(success), **paper), expected)
    close(
        call(advantages.qae, BATCH, **paper),
        by_group(lambda r: (r - np.sort(r)[int(np.ceil(0.4 * len(r))) - 1]) / r.std()),
    )


def test_canon_by_hand():
    arrays = outcomes([8, 4, 2, 1, 0, None], [2, 5, 1, 4, 3, 0]) | KEY  # The short half earns 5 and the long 5 / 3.
    inter, intra = np.array([8 - 5 / 3, -1, 2 - 5 / 3, -4, -5, 0]), np.array([3, 7 / 3, -3, -2 / 3, -5 / 3, 0])
    close(first(advantages.canon_length, arrays, mu=0.25)[0], 0.25 * inter + 0.75 * intra)
    close(first(advantages.canon_length, arrays, alpha=0.5)[0], [8 - 5 / 6, -3, 2 - 5 / 6, -4.5, -5, 0])
    entropy = np.array([[0.2, 0.5, 0.1, 0.4, 0.3, 0]])[..., None] * arrays["mask"]
    close(first(advantages.canon, arrays | {"entropy": entropy})[0], inter)
    even = MASK.any(-1).sum(-1) % 2 == 0
    close(call(advantages.canon, BATCH, mu=0.5)[even], call(advantages.dr_grpo, BATCH)[even])


def test_canon_does_not_split_tied_episodes_by_their_place_in_a_sorted_group():
    best = first(advantages.canon_length, outcomes([[1, 1, 0, 0]] * 900) | KEY)[:, 0]
    assert set(best) == {0.5, 1} and (best == 1).mean() == pytest.approx(1 / 3, abs=0.05)


def test_seed_grpo_discounts_groups_that_disagree():
    answers = np.array([[0, 0, 0, 0, 1], [0, 1, 2, 3, 0], [0, 0, 0, 1, 0], [-1, -1, -1, -1, -1]])
    arrays = outcomes([[3, 1, 0, 0, None]] * 4) | {"answer": answers}
    factors = 1 - 0.5 * np.array([0, 1, -(np.log(3 / 4) + np.log(1 / 4)) / 2 / np.log(4), 1])
    close(first(advantages.seed_grpo, arrays, alpha=0.5), factors[:, None] * [2, 0, -1, -1, 0])
    close(call(advantages.seed_grpo, BATCH, alpha=0), call(advantages.dr_grpo, BATCH))


def test_remax_subtracts_the_greedy_reward_with_or_without_that_episode_in_the_mask():
    arrays = outcomes([5, 2, 2], [2, 1, 1]) | {"kind": np.array([[0, 0, 2]])}
    arrays |= {"raw_reward": arrays["reward"], "reward": arrays["reward"] + np.array([[[0.5, 0], [0, 0], [9, 0]]])}
    own = call(advantages.own_episodes, arrays)
    assert own.any(-1).tolist() == [[True, True, False]]
    for mask in (arrays["mask"], own):
        close(call(advantages.remax, arrays | {"mask": mask}), [[[3.5, 3], [0, 0], [0, 0]]])


def test_whitened_returns_have_unit_variance_and_ignore_a_constant():
    def whitened(shift):
        reward = BATCH["reward"] + outcomes(np.full(MASK.shape[:2], shift), MASK.sum(-1))["reward"]
        return call(advantages.whiten, BATCH | {"advantage": call(advantages.reinforce, BATCH | {"reward": reward})})

    close((whitened(0)[MASK].mean(), whitened(0)[MASK].var(ddof=1)), (0, 1))
    close(whitened(3), whitened(0))


@pytest.mark.parametrize(("settings", "expected"), [({}, 0.75), ({"bootstrap": True}, 2.75)])
def test_the_stage_gae_takes_the_reward_of_a_cut_off_episode_as_final_by_default(settings, expected):
    arrays = outcomes([1]) | {"value": np.full((1, 1, 1), 0.25), "step": 0}
    arrays |= {"terminated": np.array([[False]]), "bootstrap_value": np.array([[2.0]])}
    close(bind("stages.advantage", {"fn": advantages.gae} | settings)(arrays), expected)


def looped_gae(gamma, lam, ends):
    expected, lam = np.zeros(MASK.shape), np.broadcast_to(lam, MASK.shape[:2])
    for b, g in np.ndindex(MASK.shape[:2]):
        following, later = ends[b, g], 0.0
        for t in np.flatnonzero(MASK[b, g])[::-1]:
            delta = BATCH["reward"][b, g, t] + gamma * following - BATCH["value"][b, g, t]
            expected[b, g, t] = later = delta + gamma * lam[b, g] * later
            following = BATCH["value"][b, g, t]
    return expected


@pytest.mark.parametrize("lam", [0, 0.7, 1])
def test_gae_and_the_stages_of_ppo_against_a_loop(lam):
    for bootstrap in (False, True):
        expected = looped_gae(0.9, lam, bootstrap * ~BATCH["terminated"] * BATCH["bootstrap_value"])
        arrays = BATCH if bootstrap else {name: BATCH[name] for name in ("reward", "value", "mask")}
        close(call(advantages.gae, arrays, gamma=0.9, lam=lam), expected)
        returns = call(advantages.lambda_return, BATCH, gamma=0.9, lam=lam, bootstrap=bootstrap)
        close(call(advantages.critic_advantage, BATCH | {"returns": returns}), expected)
        if lam == 1 and not bootstrap:
            close(expected, call(advantages.reinforce, BATCH, gamma=0.9) - BATCH["value"])


def test_vapo_adapts_lambda_to_the_length_and_its_targets_ignore_the_critic():
    arrays = outcomes([2, 2], [400, 10])
    arrays["value"] = np.zeros_like(arrays["reward"])
    result = call(advantages.vapo, arrays)[0]
    close((result[0, -3:], result[1, 7:10]), ([2 * 0.95**2, 2 * 0.95, 2], [0, 0, 2]))
    arrays["value"] = np.random.default_rng(0).normal(size=arrays["mask"].shape)
    close(call(advantages.lambda_return, arrays, lam=1), 2 * arrays["mask"])


def test_a_lol_keeps_what_beats_the_value_of_the_prompt_and_topr_gives_signs():
    arrays = outcomes([4, 2, 1, 0.5, None], 2)
    arrays["value"] = np.broadcast_to([1.0, 50], arrays["mask"].shape)
    close(first(advantages.a_lol, arrays, prioritize=False), [[3, 1, 0, 0, 0]])
    close(first(advantages.a_lol, arrays), [[3 * 3, 1, 0, 0, 0]])
    close(first(advantages.topr, arrays), [[1, 1, 1, -1, 0]])


@pytest.mark.parametrize("share", [0.2, 0.37, 1])
def test_high_entropy_keeps_the_actions_above_the_quantile(share):
    kept = MASK & (BATCH["entropy"] >= np.quantile(BATCH["entropy"][MASK], 1 - share))
    result = call(advantages.high_entropy, BATCH, share=share)
    close(result, kept * BATCH["advantage"] * MASK.sum() / kept.sum())
    close(result[MASK].mean(), BATCH["advantage"][kept].mean())


def test_the_sampler_correction_is_truncated_and_vanishes_without_a_gap():
    gap, advantage = BATCH["old_logp"] - BATCH["sampler_logp"], BATCH["advantage"]
    close(call(advantages.sampler_correction, BATCH | {"sampler_logp": BATCH["old_logp"]}), advantage)
    weight = np.minimum(np.exp(gap), 1.2)
    assert (weight == 1.2).any()
    close(call(advantages.sampler_correction, BATCH, cap=1.2, normalize=True), advantage * weight / weight[MASK].mean())
    weight = np.minimum(np.exp(gap.sum(-1, keepdims=True)), 2)
    close(call(advantages.sampler_correction, BATCH, ratio=mdp.episode_ratio), advantage * weight)


@pytest.mark.parametrize(
    ("entropy", "step", "state", "expected"),
    [
        (0.1, 5, -1, (2e-4, 2e-4)),
        (0.01, 5, 1e-3, (1e-3, 1.04e-3)),
        (0.33, 5, 1e-3, (1e-3, 9e-4)),
        (9, 5, 1e-3, (1e-3, 1e-5)),
        (0, 5, 3e-3, (3e-3, 3e-3)),
        (9, 4, 1e-3, (1e-3, 1e-3)),
    ],
)
def test_the_entropy_weight_moves_only_outside_its_band_and_after_its_warmup(entropy, step, state, expected):
    arrays = {"clamped_entropy": np.float32(entropy) * MASK, "mask": MASK, "step": step, "state": np.float32(state)}
    np.testing.assert_allclose(call(advantages.entropy_weight, arrays, warmup=5), expected, rtol=1e-5)


def test_votes_and_unlikeliness_as_advantages():
    arrays = outcomes([[1, 1, 0, 0], [1, 1, 1, 1]]) | {"answer": np.array([[1, 0, 0, 2], [0, 0, 0, 0]])}
    arrays["old_logp"] = np.broadcast_to(np.float32([[-1], [-2], [-4], [-3]]), (2, 4, 1))
    voted, ranked = (
        first(advantages.grpo, arrays | {"reward": call(fn, arrays)})
        for fn in (rewards.majority_vote, rewards.unlikeliness)
    )
    assert np.sign(voted[0]).tolist() == [-1, 1, 1, -1] and ranked[0, 1] > ranked[0, 0] > 0 > ranked[0, 2]
    assert not voted[1].any() and not ranked[1].any()
