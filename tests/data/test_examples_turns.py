"""Rewards for single turns. The tiny tokenizer has a token for each character, so places can be counted by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError, inspect
from jaxrl_lm.data import encode, read_table
from jaxrl_lm.models import Tokenizer
from jaxrl_lm.runtime import trajectory_arrays
from jaxrl_lm.training._dataset import data_rewards
from tests import tiny
from tests.helpers import trainer_for


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(tiny.write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def rolled(rows, tokenizer, limit=128, shape=(1, 1, 10), **options):
    table = read_table(rows)
    (example,) = encode(table, tokenizer, limit, **options)
    arrays = trajectory_arrays([example.group], shape) | {"reward": np.zeros(shape, np.float32)}
    arrays["reward"][arrays["mask"]] = np.concatenate(data_rewards(example, table))
    return example.group, {name: x[0].tolist() for name, x in arrays.items()}, table.summary()


# The prompt has 20 tokens and an observation 21. A reply has its characters and a stop token.
EPISODE = {"messages": chat("a", "xy", "b", "z", "c", "uvw"), "turn_rewards": [-1, 0.5, 2]}
STEPS = {"prompt": "Q:", "completions": ["ab", "c\nd", "e"], "labels": [True, False, True]}


def test_each_reward_is_on_the_last_action_of_its_turn(tokenizer):
    _, arrays, _ = rolled([EPISODE | {"reward": 9}], tokenizer)
    assert arrays["reward"] == [[0, 0, -1, 0, 0.5, 0, 0, 0, 2, 0]] and arrays["terminated"] == [True]
    assert arrays["turn"] == [[0, 0, 0, 1, 1, 2, 2, 2, 2, 0]]


@pytest.mark.parametrize("history", [None, 1, 2])
@given(limit=st.integers(2, 80))
def test_a_turn_is_kept_whole_with_its_reward_or_not_at_all(tokenizer, history, limit):
    try:
        group, arrays, summary = rolled([EPISODE], tokenizer, limit, history=history)
    except UserError as error:
        assert limit < 23 and "1 dropped: the last turn of the prompt is too long" in str(error)
        return
    [episode], length = group.trajectories, sum(arrays["mask"][0])
    assert length in (3, 5, 9) and arrays["reward"][0] == [0, 0, -1, 0, 0.5, 0, 0, 0, 2][:length] + [0] * (10 - length)
    assert episode.terminated == (length == 9) == ("lost its end" not in summary)
    assert max(len(episode.next_state), *(len(path) for path, _ in episode.paths(group.prompt))) <= limit


@pytest.mark.parametrize(("history", "seen"), [(None, chat("a", "xy", "b", "z", "c")), (1, chat("c"))])
def test_an_unfinished_episode_is_bootstrapped_after_its_last_observation(tokenizer, history, seen):
    row = {"messages": EPISODE["messages"][:-1], "turn_rewards": [-1, 0.5], "terminated": False}
    group, arrays, summary = rolled([row], tokenizer, history=history)
    assert arrays["reward"][0][:6] == [0, 0, -1, 0, 0.5, 0] and sum(arrays["mask"][0]) == 5
    assert arrays["terminated"] == [False] and "truncated" not in summary
    assert group.trajectories[0].next_state == tokenizer.encode_prompt(seen)


def test_several_episodes_are_sorted_by_their_totals_or_their_scores(tokenizer):
    row = {"prompt": chat("a"), "responses": [chat("a", "x")[1:], chat("a", "y", "b", "z")[1:]]}
    row |= {"turn_rewards": [[1], [3, -1]], "terminated": [True, False]}
    _, arrays, _ = rolled([row], tokenizer, shape=(1, 2, 4))
    assert arrays["reward"] == [[0, 3, 0, -1], [0, 1, 0, 0]] and arrays["terminated"] == [False, True]
    assert inspect([row])[0]["turn_rewards"] == [[3, -1], [1]] and inspect([row])[0]["terminated"] == [False, True]
    _, arrays, _ = rolled([row | {"scores": [1, 0]}], tokenizer, shape=(1, 2, 4))
    assert arrays["reward"] == [[0, 1, 0, 0], [0, 3, 0, -1]] and arrays["terminated"] == [True, False]


def test_rewards_of_turns_that_became_the_prompt_are_left_out(tokenizer):
    row = {"chosen": chat("a", "s", "b", "x"), "rejected": chat("a", "s", "b", "y"), "turn_rewards": [[5, 1], [5, 2]]}
    assert rolled([row], tokenizer, shape=(1, 2, 2))[1]["reward"] == [[0, 1], [0, 2]]
    assert rolled([EPISODE | {"label": True}], tokenizer, shape=(1, 1, 4))[1]["reward"] == [[0, 0, 0, 2]]


def test_steps_are_turns_with_their_labels_as_rewards(tokenizer):
    group, arrays, summary = rolled([STEPS], tokenizer)
    assert tokenizer.pieces(group.trajectories[0].tokens) == list("ab\nc\nd\ne\n") and ": steps;" in summary
    assert arrays["turn"] == [[0, 0, 0, 1, 1, 1, 1, 2, 2, 0]] and arrays["reward"] == [[0, 0, 1, 0, 0, 0, 0, 0, 1, 0]]
    group, arrays, _ = rolled([STEPS], tokenizer, 10, step_separator=";")
    assert tokenizer.pieces(group.trajectories[0].tokens) == list("ab;c\nd;") and arrays["terminated"] == [False]
    group, _, _ = rolled([STEPS | {"completions": ["<|end|>"], "labels": [0]}], tokenizer)
    assert tokenizer.pieces(group.trajectories[0].tokens) == list("<|end|>\n")


@pytest.mark.parametrize(
    ("row", "change", "cause"),
    [
        (EPISODE, {"turn_rewards": [1, 2]}, r"each of the 3 trained assistant turn\(s\), not \[1, 2\]"),
        (EPISODE, {"turn_rewards": [1, None, 2]}, "a finite number"),
        (EPISODE, {"turn_rewards": 1}, "a finite number"),
        (EPISODE, {"turn_rewards": [[1, 2, 3]] * 2}, "a list for each of the 1 response"),
        (EPISODE, {"terminated": "no"}, "'terminated' must be true or false"),
        (STEPS, {"labels": [True]}, "true or false for each of the 3 step"),
        (STEPS, {"labels": [1, 0, -1]}, "true or false for each of the 3 step"),
        (STEPS, {"labels": None}, "layout of prompts .* hold steps"),
    ],
)
def test_rewards_that_do_not_fit_the_turns_are_refused(row, change, cause):
    with pytest.raises(UserError, match=f"row 2: .*{cause}"):
        inspect([row, row | change])


def test_with_history_each_reply_sees_what_a_template_that_drops_old_reasoning_shows(tmp_path):
    dropping = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    tokenizer = Tokenizer(tiny.write_tokenizer(tmp_path, template=tiny.TEMPLATE.replace("{{ m.content }}", dropping)))
    turns = chat("a", "hm</think>x", "b", "so</think>y", "c", "z")
    [example] = encode(read_table([{"messages": turns}]), tokenizer, 128, history=2)
    contexts = [list(ids[: places[0]]) for ids, places in example.group.trajectories[0].paths(example.group.prompt)]
    assert contexts == [tokenizer.encode_prompt(x) for x in (turns[:1], turns[:3], turns[2:5])]
    # As a prompt, the earlier turn is rendered as it would be for sampling.
    [example] = encode(read_table([{"prompt": turns[:3], "completion": turns[3:4]}]), tokenizer, 128, history=2)
    assert "hm" not in tokenizer.decode(example.group.prompt, [])
    assert tokenizer.decode(example.group.trajectories[0].actions, [tiny.EOS]) == "so</think>y"


@pytest.mark.parametrize(("drop_ties", "kept"), [(True, 1), (False, 3)])
def test_tied_and_identical_episodes_can_be_kept(settings_for, one_device, drop_ties, kept):
    cases = [("xy", [[0], [1]]), ("xy", [[0], [0]]), ("xx", [[0], [0]])]
    rows = [{"prompt": "a", "responses": list(texts), "turn_rewards": rewards} for texts, rewards in cases]
    settings = settings_for(data__path=rows, group_size=2, data__drop_ties=drop_ties)
    assert len(trainer_for("sft", settings).setup.data.train) == kept
