import asyncio

import numpy as np
import pytest

from jaxrl_lm import UserError
from jaxrl_lm.data import DataRow
from jaxrl_lm.judges import RewardFunction

ROWS = [DataRow(1, "p", [], {"answer": "a"}), DataRow(2, "q", [], {"answer": "c"})]
INPUTS = RewardFunction(lambda **_: [], "any", ["answer"]).arguments(ROWS, ["a", "bb"], [[1], [2, 3]])


def call(fn):
    return RewardFunction(fn, "rewards.py:mine", ["answer"])(INPUTS)


def test_a_function_gets_what_it_names_and_cannot_edit_it():
    def exact(completions, answer, completion_ids):
        completion_ids[0].append(9)
        return [x == y for x, y in zip(completions, answer, strict=True)]

    np.testing.assert_array_equal(call(exact), [1, 0])
    assert INPUTS["completion_ids"][0] == [1]


def test_an_async_function_works_inside_a_running_event_loop():
    async def length(completions, **_):
        await asyncio.sleep(0)
        return [len(completions[1]), None]

    async def notebook_cell():
        return call(length)

    np.testing.assert_array_equal(asyncio.run(notebook_cell()), [2, np.nan])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda **_: [1.0], "returned 1 scores for 2 completions"),
        (lambda **_: 1.0, "must return a list"),
        (lambda **_: ["1", "2"], "must return a list"),
        (lambda **_: [[1, 2], [3, 4]], "must return a list"),
        (lambda **_: [1, float("inf")], "infinite"),
        (lambda **_: 1 / 0, r"raised ZeroDivisionError: division by zero \(.*test_functions.py, line \d+\)"),
        (lambda solution: [], "takes solution, which is not a column"),
    ],
)
def test_a_faulty_function_is_named(fn, message):
    with pytest.raises(UserError, match=f"rewards.py:mine .*{message}"):
        call(fn)
