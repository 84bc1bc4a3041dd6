"""Which prompts, groups and episodes each rule chooses."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_lm import advantages, selection

KEY = jax.random.key(0)


def outcomes(rewards):
    """`reward` and `mask` of one-action episodes. NaN is filler."""
    rewards = np.array(rewards, np.float32)[..., None]
    return np.nan_to_num(rewards), ~np.isnan(rewards)


def choose(rule, rewards, count, **settings):
    return np.asarray(jax.jit(functools.partial(rule, count=count, **settings))(*outcomes(rewards), KEY))


def frequencies(rule, rewards, count=1, **settings):
    chosen = choose(rule, np.tile(rewards, (20000, 1)), count, **settings)
    return np.bincount(chosen.ravel(), minlength=len(rewards)) / chosen.size


def test_a_kept_group_has_a_success_and_a_failure():
    groups = [[1, 0, 1], [1, 1, 1], [0.1, 0.1, 0.1], [1, 1, np.nan], [1, np.nan, np.nan], [np.nan] * 3]
    assert selection.varied(*outcomes(groups)).tolist() == [True, False, False, False, False, False]


def test_length_aware_sampling_keeps_the_short_and_the_long_of_the_varied_groups():
    lengths = np.r_[np.random.default_rng(0).permutation(100) + 1, [1] * 20]
    mask = np.broadcast_to(np.arange(100) < lengths[:, None, None], (120, 2, 100))
    reward = np.zeros(mask.shape)
    reward[:100, 0, 0] = 1
    kept = np.asarray(jax.jit(selection.extreme_lengths)(reward, mask))
    assert sorted(lengths[kept]) == [*range(1, 31), *range(65, 96)]


@pytest.mark.parametrize(("decay", "expected"), [(1.0, [3, 2]), (0.5, [2, 1.5]), (0.0, [1, 1])])
def test_counts_are_those_of_the_beta_posterior(decay, expected):
    update, state = jax.jit(functools.partial(selection.success_counts, decay=decay)), jnp.ones((4, 2)).at[1].set(0)
    for group in ([1, 1, 0], [1, 0, np.nan]):
        state = update(*outcomes([group, [np.nan] * 3, [np.nan] * 3]), np.array([1, 2, -1]), state)[1]
    assert state.tolist() == [[1, 1], expected, [1, 1], [1, 1]]


def test_mopps_comes_to_choose_prompts_with_rates_near_a_half():
    rates = jnp.linspace(0, 1, 64)

    def step(state, key):
        candidates, belief, episodes = jax.random.split(key, 3)
        ids = jax.random.permutation(candidates, 64)[:32]
        ids = ids[jnp.argsort(-selection.mopps(state, ids, belief))[:4]]
        reward = 1.0 * (jax.random.uniform(episodes, (4, 8, 1)) < rates[ids, None, None])
        return selection.success_counts(reward, reward < 2, ids, state)[1], abs(rates[ids] - 0.5).mean()

    distance = jax.lax.scan(step, jnp.zeros((64, 2)), jax.random.split(KEY, 200))[1]
    assert distance[100:].mean() < 0.1 < 0.25 < abs(rates - 0.5).mean()


def test_history_resampling_keeps_prompts_that_are_new_mixed_or_all_wrong():
    counts = jnp.array([[0.0, 0], [3, 1], [0, 4], [4, 0]])
    assert selection.unsolved(counts, jnp.arange(4)).tolist() == [0, 0, 0, -np.inf]


def test_rejection_sampling_goes_from_the_best_to_any():
    rewards = [[0.3, np.nan, 2, -1, 0.9, 0.5], [np.nan, 1, np.nan, np.nan, np.nan, 1]]
    for beta in (0.0, 1e-6):
        top = choose(selection.rejection_sampling, rewards, 3, beta=beta)
        assert top[0].tolist() == [2, 4, 5] and set(top[1, :2]) == {1, 5}
    # Groups come best first, so "the first k" of a random order is a uniform choice.
    assert_allclose(frequencies(selection.rejection_sampling, [3, 2, 1, 0], 2, beta=1e6), 0.25, atol=0.01)


def test_from_a_large_pool_accepted_samples_follow_the_optimal_policy():
    ref, reward = np.array([0.6, 0.3, 0.1]), np.array([0.0, 0.5, 1.0])
    pools = -np.sort(-reward[np.random.default_rng(0).choice(3, (4000, 128), p=ref)])
    accepted = np.take_along_axis(pools, choose(selection.rejection_sampling, pools, 4, beta=0.5), 1)
    optimal = ref * np.exp(reward / 0.5)
    assert_allclose((accepted[..., None] == reward).mean((0, 1)), optimal / optimal.sum(), atol=0.015)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (selection.best_worst, [0, 0.5, 0, 0, 0.5]),
        (selection.best_random, [1 / 6, 0.5, 0, 1 / 6, 1 / 6]),
        (selection.by_power, np.array([1, 9, 0, 0, 4]) / 14),
    ],
)
def test_filtration_draws_with_its_weights(rule, expected):
    found = frequencies(rule, [1, 3, np.nan, 0, -2], 2)
    assert_allclose(found, expected, atol=0.01)
    assert_array_equal(found == 0, np.equal(expected, 0))
    assert choose(rule, [[np.nan, 0, np.nan]], 2).tolist() == [[1, 1]]


def test_retrieval_rules():
    reward, mask = outcomes([[0, 2, np.nan, 1, 2]])
    assert selection.most_recent(mask, 3).tolist() == [[0, 1, 3]]
    assert selection.best(reward, mask, 3).tolist() == [[1, 4, 3]]
    uniform = frequencies(lambda _, mask, key, count: selection.at_random(mask, key, count), [0, 2, np.nan, 1, 2], 2)
    assert_allclose(uniform, [0.25, 0.25, 0, 0.25, 0.25], atol=0.01)


def test_the_most_varied_subset_is_that_of_a_full_search():
    rng = np.random.default_rng(0)
    rewards = np.where(rng.random((200, 7)) < 0.3, np.nan, rng.integers(0, 4, (200, 7)))
    for row, chosen in zip(
        rewards, jax.jit(selection.most_varied, static_argnums=2)(*outcomes(rewards), 3), strict=True
    ):
        real, found = row[~np.isnan(row)], row[np.asarray(chosen)]
        subsets = itertools.combinations(real, min(3, len(real)))
        expected = max(subsets, key=lambda x: (round(np.var(x or 0), 9), sum(x)))
        found = found[~np.isnan(found)]
        assert len(set(chosen.tolist())) == 3 and len(found) == len(expected)
        assert (np.var([*found] or 0), found.sum()) == pytest.approx((np.var(expected or 0), sum(expected)))


def test_segments_add_up_and_siblings_cancel():
    nan, mask = np.nan, np.arange(5) < np.array([[[5], [3], [2], [0]]])
    values = np.array([[[0.5, nan, 0.8, nan, 0.6], [0.5, 0.2, nan, 9, nan], [nan, 0.4, nan, nan, nan], [nan] * 5]])
    reward = np.zeros(mask.shape)
    reward[0, 0, 4] = 1
    found = jax.jit(advantages.segment_advantage)(values, reward, mask)[0]
    assert_allclose(
        found, [[0.3, 0.3, -0.2, -0.2, 0.4], [-0.3, -0.2, -0.2, 0, 0], [0, -0.4, 0, 0, 0], [0] * 5], atol=1e-6
    )
    assert found[0, [0, 2, 4]].sum() == pytest.approx(1 - 0.5)
    assert found[0, 0] + found[1, 0] == pytest.approx(0, abs=1e-6)  # 0.5 is the mean of the children's 0.8 and 0.2.
