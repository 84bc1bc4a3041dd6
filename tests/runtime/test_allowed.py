"""Readouts of actions that were chosen from a set of allowed tokens."""

import dataclasses
import inspect

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError, vocabulary
from jaxrl_lm.runtime import Bucket, Trajectory, TrajectoryGroup, longest_path, pack, read_all, read_together
from tests import tiny
from tests.helpers import single_device

NAMES = ("logp", "entropy", "log_partition", "mean_logp")
PROMPT, SMALL, LARGE = [5, 6, 7], (8, 9, 271), tuple(range(4, 40))
# The same tokens under different sets, one of which holds a single token.
EPISODES = [
    Trajectory([8, 9, 30, 9], [0, 0, -1, 1], allowed=[(0, SMALL)]),
    Trajectory([8, 9, 30, 9], [0, 0, -1, 1], allowed=[(0, SMALL), (1, LARGE), (2, None)]),
    Trajectory([8, 9, 30, 9], [0, 0, -1, 1]),
    Trajectory([8, 9, 30, 9], [0, 0, -1, 1], allowed=[(2, [9])]),
]
SETS = [[SMALL] * 3, [SMALL, LARGE, None], [None] * 3, [None, None, [9]]]
SHAPE = (1, 4, 3)


def expected_readouts(weights):
    """`[G, T]` for each name, from the logits of the allowed tokens alone."""
    logits = tiny.logits(weights, [*PROMPT, 8, 9, 30])[[2, 3, 5]] / 0.7
    found = np.zeros((len(NAMES), *SHAPE[1:]))
    for g, t in np.ndindex(SHAPE[1:]):
        ids = list(SETS[g][t] or range(tiny.VOCAB))
        logp = tiny.log_softmax(logits[t, ids])
        chosen = logp[ids.index(EPISODES[g].actions[t])]
        found[:, g, t] = chosen, -np.exp(logp) @ logp, np.logaddexp.reduce(logits[t, ids]), logp.mean()
    return dict(zip(NAMES, found, strict=True))


@pytest.fixture(scope="module")
def model(llama):
    return jaxrl_lm.load_model(llama, mesh=single_device())


@pytest.mark.parametrize(("sizes", "bucket"), [(None, Bucket(1, 7)), ((2, 2, 2), Bucket(4, 32))])
def test_readouts_are_those_of_the_distribution_on_each_actions_own_set(llama, model, sizes, bucket):
    model = jaxrl_lm.load_model(llama, mesh=jaxrl_lm.make_mesh(*sizes)) if sizes else model
    batches = pack([TrajectoryGroup(PROMPT, EPISODES)], SHAPE, bucket, model.mesh).microbatches
    assert len({x.allowed.shape for x in batches}) == 1
    arrays = read_all(model.decoder, model.mesh, model.params, batches, NAMES, 0.7)
    for name, expected in expected_readouts(tiny.read_weights(llama)).items():
        np.testing.assert_allclose(arrays[name][0], expected, atol=1e-5, err_msg=name)


def test_the_gradient_matches_finite_differences_and_spares_tokens_that_are_not_allowed(llama, model, tmp_path):
    [batch] = pack([TrajectoryGroup(PROMPT, EPISODES)], SHAPE, Bucket(1, 32), model.mesh).microbatches

    @jax.jit
    @jax.grad
    def gradient_of(params, scale):
        return sum((x[0] * scale).sum() for x in model.readouts(params, batch, NAMES, temperature=0.7).values())

    first_only = gradient_of(model.params, np.float32([[1], [0], [0], [0]]))
    assert tuple(np.flatnonzero(np.asarray(first_only["unembedding"]).any(1))) == SMALL

    gradient = gradient_of(model.params, np.ones((4, 1), np.float32))
    gradient = tiny.read_weights(jaxrl_lm.export(model.with_params(gradient), tmp_path / "gradient"))
    weights, rng = tiny.read_weights(llama), np.random.default_rng(0)
    for name, weight in weights.items():
        direction = rng.standard_normal(weight.shape)
        up, down = (sum(expected_readouts(weights | {name: weight + x * direction}).values()) for x in (1e-6, -1e-6))
        error = (gradient[name] * direction).sum() - (up - down).sum() / 2e-6
        assert abs(error) < 1e-5 * np.linalg.norm(gradient[name]), name


def test_every_role_and_head_gives_functions_of_logits_the_same_set(critic, model):
    other = jaxrl_lm.load_model(critic, mesh=model.mesh)
    [batch] = pack([TrajectoryGroup(PROMPT, EPISODES)], SHAPE, Bucket(1, 32), model.mesh).microbatches
    names = {"policy": ["logits"], "other": ["logits", "q_logits"]}

    def count(wide, action):
        return {f"{role} {x}": (wide[role][x] > vocabulary.EXCLUDED).sum(-1) for role in names for x in names[role]}

    decoders = {"policy": model.decoder, "other": other.decoder}
    read = jax.jit(lambda params: read_together(decoders, model.mesh, params, batch, names, 1.0, count)[1])
    counts = read({"policy": model.params, "other": other.params})
    expected = [[len(ids or range(tiny.VOCAB)) for ids in sets] for sets in SETS]
    assert [x[0].tolist() for x in counts.values()] == [expected] * 3


@pytest.mark.parametrize("name", vocabulary.__all__)
def test_a_built_in_function_of_logits_sees_only_the_allowed_tokens(name):
    function, rng = getattr(vocabulary, name), np.random.default_rng(0)
    parameters = inspect.signature(function).parameters
    logits = {x: rng.normal(0, 2, (3, 10)).astype(np.float32) for x in parameters if x.endswith("logits")}
    action = {"action": np.array([0, 4, 9])} if "action" in parameters else {}
    evaluate = jax.jit(jax.value_and_grad(lambda x: function(**x, **action).sum()))

    def widened(arrays, fill):
        return {key: np.pad(x, [(0, 0), (0, 40)], constant_values=fill) for key, x in arrays.items()}

    value, gradient = evaluate(widened(logits, vocabulary.EXCLUDED))
    expected, expected_gradient = evaluate(logits)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    for key, x in widened(expected_gradient, 0).items():
        np.testing.assert_allclose(gradient[key], x, atol=1e-5)


def test_a_batch_without_sets_has_no_table(model):
    episodes = [EPISODES[2], dataclasses.replace(EPISODES[2], allowed=[(0, None), (3, SMALL)])]
    packed = pack([TrajectoryGroup(PROMPT, episodes)], SHAPE, Bucket(1, 32), model.mesh)
    assert packed.microbatches[0].allowed is packed.microbatches[0].sets is None
    assert packed.tokens == 7


def test_sets_do_not_lengthen_the_row_that_an_episode_and_its_next_state_need():
    episode = dataclasses.replace(EPISODES[1], next_state=[*PROMPT, 8, 9, 30, 9, 31])
    assert longest_path([TrajectoryGroup(PROMPT, [episode])]) == 8


def test_a_cut_episode_keeps_the_sets_of_its_actions():
    assert list(EPISODES[1].within(PROMPT, 6).allowed) == [(0, SMALL), (1, LARGE)]


def test_an_action_outside_its_set_is_refused(model):
    with pytest.raises(UserError, match="token 7 as an action, but does not allow it"):
        pack(
            [TrajectoryGroup(PROMPT, [Trajectory([8, 7], [0, 0], allowed=[(0, SMALL)])])],
            SHAPE,
            Bucket(1, 32),
            model.mesh,
        )
