import dataclasses
import itertools

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.models import Tokenizer
from jaxrl_lm.runtime import (
    Bucket,
    HistoryEncoder,
    Trajectory,
    TrajectoryGroup,
    longest_path,
    pack,
    read_all,
    restarted_prompt,
)
from jaxrl_lm.runtime._microbatches import largest_tree
from jaxrl_lm.runtime._trees import limit_history
from jaxrl_lm.training._binding import BOOTSTRAP, origin
from tests import tiny
from tests.helpers import single_device

SYSTEM = [{"role": "system", "content": "Go"}]


def conversation(seed, turns):
    rng = np.random.default_rng(seed)
    words = {"user": ["a", "b", "<|end|>"], "assistant": ["red", "no"]}
    return [{"role": role, "content": str(rng.choice(x))} for _ in range(turns) for role, x in words.items()]


def latest(messages, turn, history):
    """The messages that the policy sees before it replies."""
    return messages[2 * max(turn + 1 - (history or 99), 0) : 2 * turn + 1]


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer(llama)


@pytest.mark.parametrize(("system", "history"), list(itertools.product([[], SYSTEM], [1, 2, 3, 9, None])))
def test_logged_and_played_turns_both_see_the_prompt_of_the_latest_messages(tokenizer, system, history):
    messages = conversation(len(system), 5)
    prompt = [*system, messages[0]]
    expected = [tokenizer.encode_prompt([*system, *latest(messages, turn, history)]) for turn in range(5)]
    whole = Trajectory(*tokenizer.encode_response(prompt, messages[1:]))
    openings = [tokenizer.encode_prompt(restarted_prompt(prompt, [x])) for x in messages[::2]]

    logged, played = HistoryEncoder(tokenizer, history)(prompt, messages[1:]), limit_history(whole, openings, history)
    assert list(logged.paths(openings[0])) == list(played.paths(openings[0]))
    assert logged.actions == played.actions == whole.actions
    states = [list(path[:i]) for path, places in logged.paths(openings[0]) for i in places if i - 1 not in places]
    assert states == expected
    assert (logged == whole) == (history in (9, None))


@pytest.mark.parametrize("history", [1, 2])
def test_packed_scores_are_those_of_each_turn_alone(llama, tokenizer, history):
    model, weights = jaxrl_lm.load_model(llama, mesh=single_device()), tiny.read_weights(llama)
    logs = [[*conversation(9, 1)[:1], *conversation(seed, 4)[1:]] for seed in range(3)]
    encode = HistoryEncoder(tokenizer, history)
    group = TrajectoryGroup(tokenizer.encode_prompt(logs[0][:1]), [encode(x[:1], x[1:]) for x in logs])
    packed = pack([group], (1, 3, 12), Bucket(1, longest_path([group])), single_device())
    assert sum(packed.is_partial) > 1
    logp = read_all(model.decoder, model.mesh, model.params, packed.microbatches, ("logp",))["logp"]
    for g, messages in enumerate(logs):
        seen = [(latest(messages, turn, history), messages[2 * turn + 1]["content"]) for turn in range(4)]
        parts = [tiny.logp(weights, tokenizer.encode_prompt(x), tokenizer.encode_response(x, y)[0]) for x, y in seen]
        expected = np.concatenate(parts)
        np.testing.assert_allclose(logp[0, g], np.pad(expected, (0, 12 - len(expected))), atol=1e-5)


def test_equal_states_are_computed_once_however_long_the_episode(tokenizer):
    def sizes(turns):
        prompt, *response = conversation(0, turns)
        groups = [
            TrajectoryGroup(tokenizer.encode_prompt([prompt]), [HistoryEncoder(tokenizer, 1)([prompt], response)])
        ]
        return largest_tree(groups), longest_path(groups)

    assert sizes(60) == sizes(600)


def test_a_cut_off_episode_bootstraps_from_the_state_that_came_next(critic):
    model, weights = jaxrl_lm.load_model(critic, mesh=single_device()), tiny.read_weights(critic)
    cut = Trajectory([6, 7, 8, 9], [0, -1, 1, 1], False, [(2, [20, 7])])
    episodes = [cut, dataclasses.replace(cut, next_state=[20, 21, 22])]
    batches = pack([TrajectoryGroup([5], episodes)], (1, 2, 3), Bucket(1, 6), single_device()).microbatches
    arrays = read_all(model.decoder, model.mesh, model.params, batches, ("value_after", origin(BOOTSTRAP)))
    after, following = (tiny.critic_outputs(weights, x)[0][-1] for x in ([20, 7, 8, 9], [20, 21, 22]))
    np.testing.assert_allclose(arrays["value_after"][0, :, 2], [after, after], atol=1e-5)
    np.testing.assert_allclose(arrays[origin(BOOTSTRAP)][0, :, 2], [after, following], atol=1e-5)
