import time
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError
from jaxrl_lm.answers import correct_number, final_number
from tests.answers.samples import PROSE, RIGHT, WRONG, cases, check_on_gsm8k


def test_only_the_final_answer_earns_and_only_if_it_is_one_number():
    files = "math_ignores_final_answer", "number_inside_expression", "answer_inside_think", "abandoned_box_paid"
    texts, labels, expected = cases(*files)
    assert correct_number(texts, labels) == expected
    assert [x for x in RIGHT if correct_number([x], [18]) != [1]] == []
    assert [x for x in WRONG if correct_number([x], [18]) != [0]] == []


def test_a_sample_that_was_cut_off_earns_only_for_a_complete_marked_answer():
    unfinished = ["9 + 9 = 18", "She has 18 eggs.\nNext", "#### 18", "The answer is 18.", r"\boxed{18", "#### 18 or"]
    complete = [r"\boxed{18}", "#### 18\nQ: Tom has 3", "<answer>18</answer> I", "The answer is 18. That took 3"]
    texts = unfinished + complete
    assert correct_number(texts, [18] * 10, cut_off=[True] * 10) == [0] * 6 + [1] * 4


def test_reasoning_that_the_prompt_opened_must_be_closed():
    texts = [r"Perhaps \boxed{18}. Let me check.", r"Perhaps \boxed{3}.</think>It is 18."]
    assert correct_number(texts, [18, 18], in_reasoning=[True, True]) == [0, 1]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        *((x, 1) for x in ("1,250", "$1250.00", "1250, all told")),
        *((x + PROSE, 1) for x in ("#### 1250", r"\boxed{1250}", "The answer is 1250.", "<answer>1250</answer>")),
        *((x, 0) for x in ("-1250", "12500", "1250.5", "1250 or 1251", "", "none")),
    ],
)
def test_forms_of_one_answer(text, score):
    assert correct_number([text] * 3, [1250, "1,250", "So 2 * 625 = <<2*625=1250>>1250\n#### 1250"]) == [score] * 3


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "16-3": None,
        "a list:\n- 5": "5",
        "it fell to -$5.50.": "-5.5",
        "\u22127 degrees": "-7",
        "-0.0": "0",
        "about .5": "0.5",
        "hmm...5": "5",
        "007": "7",
        "1,2,3": None,
        "12,34": None,
        "1,0000": None,
        "25%": "25",
        "18 cm^2 of CO2, or m^{2}": "18",
        "2.5e3": "2500",
        "2/6": "1/3",
        "1/0": None,
        "9" * 1001: None,
        str(2**400): str(2**400),
        "1e-120": "0." + "0" * 119 + "1",
        "$1.2 million": "1200000",
        "1 250 000": "1250000",
        "-2 1/2": "-2.5",
        "1½ cups": "1.5",
        r"\boxed{x^2 = 49}": None,
        r"$\boxed 7$ by rule 2": "7",
        r"\boxed{\frac12} or 0.5": "0.5",
        "123456789012345678901234567890123": "123456789012345678901234567890123",
        r"\boxed{\frac{-1}{2}}": "-0.5",
        r"-\frac{1}{-4}": "0.25",
        r"$\boxed{-\dfrac{3}{4}}$ by rule 2": "-0.75",
        r"\boxed{\$1{,}250 \text{ in all}} for 2": "1250",
        "**Final Answer:** $18 for 9 eggs": "18",
        "The answer is **18**, as 9 were sold": "18",
        "Answer: 16 - 7 = 9": "9",
        "Answer: She sells 9 eggs for $18": "18",
        "The answer is 4. No, the answer is 5, as step 2 shows": "5",
        "#### 18\nTo question 2 the answer is 3": "18",
        "#### 1. Add\n2 + 3 = 5": "5",
        "#### Step 1\n2 + 3 = 5": "5",
        "A: 18\n\nQ: Tom has 3 hats": "18",
        "A: 3 boys have 2 each, so 6": "6",
    }.items(),
)
def test_final_number(text, expected):
    assert final_number(text) == expected


def test_a_label_that_is_no_number_is_an_error():
    labels = ["", "Paris", "(1, 2)", "x + 2", r"2\sqrt{3}", "2x", r"\boxed{2x}", float("nan"), True, [2], "#### 2 or 3"]
    labels += ["2 and a half", "2 pi", "2 or so", {"ground_truth": "2"}, "We add 1 and 1 to get 2"]
    for label in labels:
        with pytest.raises(UserError, match=r"^the answer "):
            correct_number(["2"], [label])
    assert correct_number(["2", "2", "0.3"], [None, "2 million", 0.1 + 0.2]) == [None, 0, 1]
    labels = [2.0, " $2 ", "2 apples", "2 oranges", "2 pies", r"\frac{4}{2}", r"So \boxed{2}."]
    assert correct_number(["2"] * len(labels), labels) == [1] * len(labels)


def test_only_the_model_s_last_message_is_graded():
    messages = [{"role": "assistant", "content": "4"}, {"role": "assistant", "content": "5"}]
    messages += [{"role": "tool", "content": "6"}]
    assert correct_number([messages] * 3 + [messages[2:]], [4, 5, 6, 6]) == [0, 1, 0, 0]


@given(
    st.decimals(-(10**12), 10**12, places=3),
    st.sampled_from(["{:f}", "{:,f}", "${:,.5f}"]),
    st.sampled_from(["{}", "7 + 1 is {}.", "#### {}\n8", "\\boxed{{{}}} 8", "8? The answer is {}, not 9"]),
)
def test_a_number_survives_any_format(number, form, sentence):
    found = final_number(sentence.format(form.format(number)))
    assert Decimal(found) == number and found == final_number(f"{number:f}") == final_number(found)


@given(st.fractions(-1000, 1000, max_denominator=1000), st.integers(1, 9))
def test_equal_fractions_get_one_form(x, k):
    found = final_number(f"{k * x.numerator}/{k * x.denominator}")
    assert Fraction(found) == x and found == final_number(str(x))


PIECES = [*"10,.-/e$ \n{}*^\u0663\u00b2\x00", ",000", "####", "\\boxed{", "\\frac{", "answer is", "answer*", "\nA:"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join) | st.text())
def test_any_text_gives_a_number_or_none(text):
    found = final_number(text)
    assert found is None or Fraction(found) == Fraction(final_number(found) or found)


@pytest.mark.parametrize("start", ["", "#### 1", "\\boxed{\\frac{1", "answer"])
def test_time_is_linear(start):
    """At this length a quadratic pattern takes several seconds."""
    for piece in [
        *PIECES,
        "1,",
        "1/",
        "1.",
        ",111",
        "111,",
        "#### 1+",
        " a",
        "\\(",
        "\\[",
        "<answer>",
        "**1 ",
        "\\text{",
    ]:
        text, began = start + piece * (30_000 // len(piece)) + "+1", time.process_time()
        correct_number([text], [1])
        assert time.process_time() - began < 0.5, piece


def test_agreement_with_the_labels_of_gsm8k():
    check_on_gsm8k(correct_number)


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "The answer is negative 5.": "-5",
        "The answer is the square root of 7.": None,
        "The answer is between 4 and 6.": None,
        "Answer: less than 5": None,
        "Answer: 2 to the power of 5": None,
        "Answer: 5 mod 7": None,
        "Answer: 4, maybe 5": None,
        "The difference between 20 and 2 is 18.": "18",
        "So she needs 5 t-shirts.": "5",
        r"\boxed{18 \text{ kWh}}": "18",
        "I will use <answer> tags. <answer>18</answer>": "18",
        '{"final_answer": 18, "confidence": 0.9}': "18",
        "She drinks 240 / 16 = 15 gallons of water in 30 days.": "15",
        "She saves 40 / 2 = 20 a week, and has enough in 5 weeks.": "5",
        r"[THINK]\boxed{3}[/THINK]It is 18.": "18",
        r"<|begin_of_thought|>\boxed{3}<|end_of_thought|>It is 18.": "18",
        r"<seed:think>\boxed{3}": None,
    }.items(),
)
def test_the_words_and_tags_around_a_number_are_read(text, expected):
    assert final_number(text) == expected
