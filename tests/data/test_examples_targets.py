"""Reward-augmented pairs."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError, losses
from jaxrl_lm.config import resolve
from jaxrl_lm.data import add_targets, read_table
from jaxrl_lm.training import set_up


def pair(prompt, first, second, **columns):
    return {"prompt": prompt, "chosen": "x", "rejected": "y", "score_chosen": first, "score_rejected": second} | columns


@pytest.fixture
def data_of(settings_for, one_device):
    def build(rows, **changes):
        config = resolve(jaxrl_lm.get_config("reward_augmented_dpo"), settings_for(data__path=rows, **changes))
        return set_up(config, datetime.date.today()).data

    return build


@pytest.mark.parametrize("stream", [False, True])
def test_the_data_doubles_and_the_chosen_response_has_the_target_score(stream):
    table = read_table([pair("a {score}", 8.5, 3, n=[1, 2]), pair("b", 5, 5), pair("c", 2, 10)], stream=stream)
    add_targets(table, "{prompt}={score}")
    assert [(row.prompt, *row.responses, *table.scores(row)) for row in table.rows] == [
        ("a {score}=8.5", "x", "y", 8.5, 3),
        ("a {score}=3", "y", "x", 3, 8.5),
        ("c=2", "x", "y", 2, 10),
        ("c=10", "y", "x", 10, 2),
    ]
    assert [row.columns["n"] for row in table.rows[:2]] == [[1, 2], [2, 1]]
    assert "3 rows read, 2 kept, 1 dropped\n  1 dropped: equal scores" in table.summary()


def test_the_users_last_message_takes_the_target():
    messages = [{"role": role, "content": "m"} for role in ("system", "user", "assistant", "user")]
    add_targets(table := read_table([pair(messages, 9, 1)]), "{prompt} {score}")
    assert [[x["content"] for x in row.prompt] for row in table.rows] == [[*"mmm", "m 9"], [*"mmm", "m 1"]]


def test_a_policy_that_ignores_the_target_is_best_at_the_reference(data_of):
    first, second = (example.group for example in data_of([pair("a", 8, 3)]).train)
    assert first.prompt != second.prompt
    is_x = np.array([[[x == first.trajectories[0]] for x in group.trajectories] for group in (first, second)])

    @jax.jit
    @jax.value_and_grad
    def total(h):
        return 2 * losses.dpo(h * is_x, jnp.zeros(is_x.shape), np.ones(is_x.shape, bool), beta=0.5)

    assert total(0.0) == pytest.approx((2 * np.log(2), 0))
    assert total(3.0) == pytest.approx((np.logaddexp(0, -1.5) + np.logaddexp(0, 1.5), 0.5 * np.tanh(0.75)))


def test_a_pair_whose_target_is_cut_off_is_dropped(data_of):
    rows = [pair("a", 8, 3), pair("b" * 50, 8, 3)]
    assert "2 kept, 0 dropped, 1 truncated" in data_of(rows, max_length=32).summary
    data = data_of(rows, max_length=32, data__target_template="{score} {prompt}")
    assert len(data.train) == 2 and "1 dropped: the target score is not within max_length=32 (row 2)" in data.summary


def test_both_pairs_of_a_prompt_are_held_out_together(data_of):
    data = data_of([pair(str(i % 5), i, -1) for i in range(10)], eval__holdout=1)
    assert len(data.held_out) == 4 and len({x.row.prompt[0] for x in data.held_out}) == 1


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([pair("a", 1, 0), pair("b", 1, None)], {}, "needs a score for each response. data.path, row 2"),
        ([{"prompt": "a", "responses": ["x", "y"]}], {}, "needs preference pairs"),
        ([pair("a", 1, 0)], {"group_size": 1}, "group_size=2"),
        ([pair("a", 1, 0)], {"data__target_template": "{prompt}"}, "must be text with {prompt} and {score}"),
        ([pair("a", 1, 1)], {}, "No usable row"),
    ],
)
def test_what_cannot_be_augmented_is_refused(data_of, rows, changes, message):
    with pytest.raises(UserError, match=message):
        data_of(rows, **changes)
