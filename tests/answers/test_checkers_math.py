import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxrl_lm import UserError
from jaxrl_lm.answers import _checkers, correct_math
from tests.answers.samples import RIGHT, WRONG, cases, check_on_gsm8k

CASES = [
    (r"So $\boxed{\frac{\sqrt{2}}{2}}$, by rule $3$.", r"\frac{1}{\sqrt{2}}", 1),
    (r"\boxed{(x + 1)^2}", r"We expand it to $\boxed{x^2 + 2x + 1}$.", 1),
    (r"\boxed{(1, 2)}", "(2, 1)", 0),
    (r"\boxed{2}", r"2\sqrt{3}", 0),
    ("She pays 1,250 in all.", "It is $2 * 625 = $1250\n#### 1,250", 1),
    ("one half is 1/2", 0.5, 1),
    ("I do not know.", "4", 0),
    ("4", None, None),
]


@pytest.mark.slow
def test_expressions_are_compared_from_any_thread_and_within_a_time_limit(monkeypatch):
    pytest.importorskip("math_verify")
    texts, labels, expected = map(list, zip(*CASES, strict=True))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(correct_math, [texts] * 2, [labels] * 2)) == [expected] * 2
    for seconds in (1, 0):  # At 0 math-verify sets no alarm, so the process has to be ended.
        monkeypatch.setattr(_checkers, "_TIMEOUT_SECONDS", seconds)
        assert correct_math([r"\boxed{9^{9^{9^{9}}}}"], ["4"]) == [0]
        assert (_checkers._worker().poll() is None) == bool(seconds)
    monkeypatch.undo()
    assert correct_math([r"\boxed{2 + 2}"], ["4"]) == [1]


EQUAL = [
    (r"Let $k = 6$. Answer: $2\sqrt{3}$", r"\sqrt{12}"),
    (r"With $k = 6$, <answer>\frac{\pi}{2}</answer>", r"$\pi/2$"),
    (r"Half of $6$ is 3, so we get \(x^2 + 1\).", "1 + x^2"),
    (r"The answer is $(1, 2]$, as $3$ fails.", r"\left( 1, 2 \right]"),
    (r"$x = \boxed{2}$ or $x = \boxed{3}$", "3, 2"),
    ("The answer is 2 and 3.", r"\{2, 3\}"),
    (r"\boxed{\{1, 2\}}", r"\{2, 1\}"),
    ("Answer: 2√3", r"2\sqrt3"),
    ("The answer is 8π.", r"8\pi"),
    (r"\boxed{8\pi \text{ cm}^2}", r"8\pi"),
    (r"\boxed{2\sqrt{3} cm}", r"2\sqrt{3}\text{ cm}"),
    (r"\boxed{y = 2x + 1}", "y = 1 + 2x"),
    (r"\boxed{5}", "x = 5"),
    (r"\boxed{\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}"),
    ("Of the 4, the answer is (B).", "B"),
    (r"\boxed{\text{(B)}}", r"\text{(B)}"),
    ("There are 2 cities. Answer: Paris", r"\text{Paris}"),
    (r"\boxed{\text{no real solutions at all}}", r"\text{no real solutions at all}"),
    (r"\boxed{25\%}", "0.25"),
    (r"\boxed{0.333333}", r"\frac13"),
    (r"\boxed{1.414214}", r"\sqrt2"),
    (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}"),
    (r"\boxed{\sqrt{2} + \sqrt{3}}", r"\sqrt{5 + 2\sqrt{6}}"),
    (r"\boxed{0.1x}", r"\frac{x}{10}"),
    (r"\boxed{(1 + i)^2}", "(i + 1)(1 + i)"),
    (r"\boxed{2^{100}}", 2**100),
    (r"\boxed{(-\infty, 3)}", r"(-\infty,3)"),
]
UNEQUAL = [
    (r"\boxed{y = 5}", "x = 5"),
    (r"\boxed{2 ab}", "2 ac"),
    (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
    (r"\boxed{1 + 2^{-99}}", "1 + 2^{-98}"),
    (r"\boxed{0}", "e^{-100}"),
    (r"\boxed{0.0000001}", "0.0000002"),
    (r"\boxed{0.0000001}", r"\frac{1}{3^{20}}"),
    (r"\boxed{3 \times 10^{-30}}", r"\pi \cdot 10^{-30}"),
    (r"\boxed{(1, 3^{-60})}", "(1, 3^{-61})"),
    (r"\boxed{(1.0000001, 2)}", "(1, 2)"),
    (r"\boxed{\frac{x}{3^{60}}}", r"\frac{x}{3^{61}}"),
    (r"\boxed{x = 3^{-60}}", "x = 3^{-61}"),
    (r"\boxed{\begin{pmatrix} 3^{-60} \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 3^{-61} \\ 2 \end{pmatrix}"),
    (r"\boxed{10^{40} + 1}", "10^{40}"),
    (r"\boxed{2ab}", "2xy"),
    (r"\boxed{y = 5}", "x = 5 + y"),
    (r"\boxed{?? \frac{1}{2} ??}", "0.5"),
]


@pytest.mark.slow
def test_only_the_final_answer_is_compared():
    pytest.importorskip("math_verify")
    files = "math_ignores_final_answer", "number_inside_expression", "answer_inside_think", "abandoned_box_paid"
    texts, labels, expected = cases(*files, "tiny_values_equal")
    assert correct_math(texts, labels) == expected
    equal, unequal = EQUAL + [(x, 18) for x in RIGHT], UNEQUAL + [(x, 18) for x in WRONG]
    assert [text for text, label in equal if correct_math([text], [label]) != [1]] == []
    assert [text for text, label in unequal if correct_math([text], [label]) != [0]] == []
    assert correct_math([r"So far $\sqrt{2}$"] * 2, [r"\sqrt{2}"] * 2, cut_off=[False, True]) == [1, 0]


@pytest.mark.slow
def test_agreement_with_the_labels_of_gsm8k():
    pytest.importorskip("math_verify")
    check_on_gsm8k(correct_math)


@pytest.mark.parametrize(
    "label", ["", r"\boxed{}", {"ground_truth": "4"}, ["4"], '{"a": 4}', "?", "We add the two and get $4$."]
)
def test_a_label_without_an_answer_is_an_error(label):
    with pytest.raises(UserError, match=r"^the answer "):
        _checkers.expected_math(label)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match=r"^math-verify is not installed\. .* pip install math-verify$"):
        correct_math(["4"], ["4"])


@pytest.mark.slow
def test_words_and_bases_are_compared_as_they_are_written():
    pytest.importorskip("math_verify")
    pairs = [("listen", "silent"), ("52_9", "52_8"), ("Evelyn", r"\text{evelyn}"), ("52_{8}", "52_8")]
    pairs += [(r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}"), ("pi/2", r"\frac{\pi}{2}")]
    assert correct_math([rf"\boxed{{{x}}}" for x, _ in pairs], [x for _, x in pairs]) == [0, 0, 1, 1, 1, 1]
