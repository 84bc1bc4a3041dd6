import dataclasses

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.runtime import Trajectory, TrajectoryGroup, _readouts, read_groups
from tests import tiny
from tests.helpers import single_device


@pytest.fixture(scope="module")
def model(critic):
    return jaxrl_lm.load_model(critic, mesh=single_device())


def random_group(rng, prompt, lengths):
    def ids(count):
        return rng.integers(4, tiny.VOCAB, count).tolist()

    return TrajectoryGroup(ids(prompt), [Trajectory(ids(n), [0] * n) for n in lengths])


def test_readouts_match_a_plain_forward_pass_across_turns_and_rewritten_contexts(critic, model):
    weights = tiny.read_weights(critic)
    rewritten = Trajectory([9, 10, 11, 12], [0, -1, 1, 1], False, [(2, [30, 31])], next_state=[30, 31, 11, 12, 40])
    group = TrajectoryGroup([5, 6], [Trajectory([9, 8], [0, 0]), Trajectory(), rewritten])
    names = ["value_ahead", "logp", "value", "hidden"]
    nothing, [no_episodes, [plain, filler, turns]] = read_groups(model, [[], [TrajectoryGroup([5]), group]], names, 0.5)
    assert nothing == no_episodes == []
    assert (filler["logp"].shape, filler["hidden"].shape) == ((0,), (0, tiny.WIDTH))

    def values(contexts):
        return [tiny.critic_outputs(weights, x)[0][-1] for x in contexts]

    np.testing.assert_allclose(plain["logp"], tiny.logp(weights, [5, 6], [9, 8], 0.5), atol=1e-5)
    logp = [*tiny.logp(weights, [5, 6], [9], 0.5), *tiny.logp(weights, [30, 31], [11, 12], 0.5)]
    states = [[5, 6], [30, 31], [30, 31, 11]]
    np.testing.assert_allclose(turns["logp"], logp, atol=1e-5)
    np.testing.assert_allclose(turns["value"], values(states), atol=1e-5)
    np.testing.assert_allclose(turns["value_ahead"], values([[5, 6, 9], states[2], rewritten.next_state]), atol=1e-5)
    logits = [tiny.logits(weights, x)[-1] for x in states]
    np.testing.assert_allclose(turns["hidden"] @ weights["lm_head.weight"].T, logits, atol=1e-5)


@pytest.mark.parametrize("sizes", [None, (2, 2, 2)])
def test_a_call_gives_the_same_bits_in_any_company(critic, model, sizes):
    model = jaxrl_lm.load_model(critic, mesh=jaxrl_lm.make_mesh(*sizes)) if sizes else model
    rng, weights = np.random.default_rng(0), tiny.read_weights(critic)
    calls = [[random_group(rng, 3 + i, [2, 9 - i]), random_group(rng, 4, [i + 1])] for i in range(6)]
    calls += [[random_group(rng, 20, [90, 80, 70, 60, 50])], [random_group(rng, 100, [20] * 3)]]
    calls.append([TrajectoryGroup([5], [Trajectory([6, 7], [0, 0], allowed=[(1, [7, 8])])])])

    def read(order):
        return dict(zip(order, read_groups(model, [calls[i] for i in order], ["logp", "value"]), strict=True))

    together = read(range(len(calls)))
    for order in ([8, 7, 6, 5, 4, 3, 2, 1, 0], [3], [6], [7, 2, 8, 5]):
        jax.tree.map(np.testing.assert_array_equal, read(order), {i: together[i] for i in order})
    [split] = calls[6]
    for episode, found in zip(split.trajectories, together[6][0], strict=True):
        np.testing.assert_allclose(found["logp"], tiny.logp(weights, split.prompt, episode.tokens), atol=2e-5)


def test_calls_share_microbatches_of_a_few_shapes_and_a_group_shares_its_prompt(critic, monkeypatch):
    model, shapes = jaxrl_lm.load_model(critic, mesh=jaxrl_lm.make_mesh(2, 2, 2)), []

    def program(decoder, mesh, params, batch, names, temperature):
        shapes.append((*batch.tokens.shape, *batch.index.shape))
        return {"logp": np.zeros(batch.index.shape)}

    monkeypatch.setattr(_readouts, "outermost_readouts", lambda mesh: program)
    rng = np.random.default_rng(0)
    calls = [[random_group(rng, 1 + i, [3] * (1 + i % 5))] for i in range(40)]
    read_groups(model, [*calls, [random_group(rng, 100, [3] * 8)]], ["logp"])
    assert shapes == [(4, 64, 4, 1, 64)] * 10 + [(4, 128, 4, 1, 128)]


@pytest.mark.parametrize(
    ("tokens", "name", "temperature", "message"),
    [
        ([6], "logits", 1.0, "Unknown readouts"),
        ([6], "value", 1.0, "Unknown readouts"),
        ([6], "logp", 0.0, "above 0"),
        ([6] * tiny.CONTEXT, "logp", 1.0, "129 tokens, more than the model's context of 128"),
        ([tiny.VOCAB], "logp", 1.0, "from 0 to 271"),
    ],
)
def test_what_the_model_cannot_read_is_refused(model, tokens, name, temperature, message):
    headless = dataclasses.replace(model, params={key: x for key, x in model.params.items() if key != "heads"})
    with pytest.raises(UserError, match=message):
        read_groups(headless, [[TrajectoryGroup([5], [Trajectory(tokens, [0] * len(tokens))])]], [name], temperature)
