import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError
from jaxrl_lm.answers import toolrl

THINK, SAY = "<think>Hm.</think>\n", "<response>Done.</response>"


def calls(*items, key="parameters"):
    return "<tool_call>\n" + "".join(json.dumps({"name": n, key: x}) + "\n" for n, x in items) + "</tool_call>"


ADD, NOW = ("add", {"a": 1, "b": 2}), ("now", {})


@pytest.mark.parametrize(
    ("text", "form", "points"),  # Of 5: 1 for the names, 3 for add and 1 for now.
    [
        (THINK + calls(ADD, NOW), 1, 5),
        (THINK + calls(NOW) + "\n" + calls(("add", {"b": 2, "a": 1}), key="arguments"), 1, 5),
        (calls(ADD, NOW), 0, 5),
        (THINK + calls(ADD, NOW) + SAY, 0, 5),
        (THINK + calls(ADD, NOW) + " Bye.", 0, 5),
        (THINK + calls(ADD), 1, 1 / 2 + 3),
        (THINK + calls(("add", {"a": 1, "c": 2}), NOW), 1, 1 + (1 / 3 + 1) + 1),
        (THINK + calls(("add", {}), ADD, NOW), 1, 2 / 3 + 3 + 1),
        (THINK + calls(("sub", ADD[1])), 1, 0),
        (THINK + calls(ADD, NOW).replace("}}", "}"), 1, 0),
        (THINK + "<tool_call>" + "[" * 100_000 + "</tool_call>", 1, 0),
        (THINK + SAY, 0, 0),
    ],
    ids=range(12),
)
def test_by_hand(text, form, points):
    assert toolrl([text], [THINK + calls(ADD, NOW)]) == [pytest.approx(form + 6 * points / 5 - 3)]


def test_a_prediction_is_used_once():
    assert toolrl([THINK + calls(NOW)], [calls(NOW, NOW)]) == [1 + 6 * 1.5 / 3 - 3]


def test_targets_without_calls():
    assert toolrl([THINK + SAY, THINK + calls(NOW)], [THINK + SAY] * 2) == [1, 0]
    assert toolrl([THINK + SAY], [None]) == [None]


@pytest.mark.parametrize("target", ["42", "<tool_call>{</tool_call>", {"ground_truth": SAY}])
def test_a_target_that_cannot_be_read_is_an_error(target):
    with pytest.raises(UserError, match="must be a reply with <response>"):
        toolrl([THINK + SAY], [target])


def test_a_match_that_scores_nothing_leaves_the_prediction_free():
    # The names give 1/2, f(c=1) nothing and f() 1, of 4.
    assert toolrl([THINK + calls(("f", {}))], [calls(("f", {"c": 1}), ("f", {}))]) == [0.25]


def test_a_call_that_is_only_drafted_earns_nothing():
    texts = [f"<think>{calls(NOW)}</think>{SAY}", f"<think>{calls(NOW)}"]
    assert toolrl(texts, [calls(NOW)] * 2) == [-3, -3]


def test_the_prompt_may_open_the_reasoning():
    assert toolrl(["Hm.</think>" + calls(NOW)] * 2, [calls(NOW)] * 2, in_reasoning=[True, False]) == [4, 3]


CALLS = st.lists(
    st.tuples(st.sampled_from("fg"), st.dictionaries(st.sampled_from("abc"), st.integers(0, 1))), min_size=1
)
NOISE = st.lists(st.sampled_from(["<tool_call>", "</tool_call>", "\n", "1", "[]", '"name"', '{"name": [], "a": 1}']))


@given(CALLS, CALLS, NOISE.map("".join))
def test_the_range(wanted, given, noise):
    exact, *others = toolrl([THINK + calls(*wanted), THINK + calls(*given), noise], [calls(*wanted)] * 3)
    assert exact == 4 and all(-3 <= x <= 4 for x in others)
