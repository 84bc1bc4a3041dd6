"""Models as judges, against the NumPy forward pass."""

import datetime

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.judges import FollowUpReward, PairwiseJudge, encode_comparison
from jaxrl_lm.models import Tokenizer
from tests import tiny
from tests.helpers import single_device
from tests.judges.bench import Bench, texts_of, write_classifier

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def bench(llama):
    return Bench(llama)


@pytest.fixture(scope="module")
def outputs(llama):
    """The logits that the classifiers' heads are made of, after each token of a text."""
    weights, tokenizer = tiny.read_weights(llama), Tokenizer(llama)
    return lambda text: tiny.logits(weights, tokenizer.encode_prompt(text))[:, 7:9]


@pytest.mark.parametrize(("pad", "end"), [(tiny.EOS, ""), (tiny.PAD, "<|end|>"), (None, "<|end|>")])
def test_a_reward_model_is_read_at_the_last_token_that_is_not_padding(tmp_path, outputs, pad, end):
    folder = write_classifier(tmp_path, "Sequence", 1, pad_token_id=pad)
    scores = jaxrl_lm.Classifier(folder, mesh=single_device() if end else None)(
        ["Colour: ", "a", CHAT], ["red", "", "Yo"]
    )
    texts = [f"Colour: red{end}", f"a{end}", "<|start|>user\nHi<|end|>\n<|start|>assistant\nYo<|end|>\n"]
    np.testing.assert_allclose(scores, [outputs(x)[-1, 0] for x in texts], atol=1e-5)


def test_a_classifier_is_a_term_and_a_completion_stays_text(tmp_path, bench, outputs, llama):
    folder = str(write_classifier(tmp_path, "Sequence", 2, pad_token_id=tiny.EOS))
    settings = {"terms.a.model": folder, "terms.a.label": "label_1", "terms.a.weight": 3}
    spelled = bench.policy.tokenizer.escape("<|end|>")
    reward = bench.rollout(settings, [[spelled]]).arrays["reward"]
    assert reward.sum() == pytest.approx(3 * np.exp(tiny.log_softmax(outputs("Hi" + spelled)[-1]))[1], abs=1e-5)


def test_a_classifier_can_read_the_completion_alone(tmp_path, bench, outputs):
    folder = str(write_classifier(tmp_path, "Sequence", 1, pad_token_id=tiny.EOS))
    reward = bench.rollout({"model": folder, "include_prompt": False}, [["red"]]).arrays["reward"]
    assert reward.sum() == pytest.approx(outputs("red")[-1, 0], abs=1e-5)
    [score] = jaxrl_lm.Classifier(folder, include_prompt=False)([CHAT], ["Yo"])
    assert score == pytest.approx(outputs("<|start|>assistant\nYo<|end|>\n")[-1, 0], abs=1e-5)


def test_a_process_model_rewards_the_end_of_each_step(tmp_path, bench, outputs):
    folder = str(write_classifier(tmp_path, "Token", 2))
    rollout = bench.rollout({"model": folder, "output": "probability"}, [["ab\n\nc"], [""]], length=6)
    right = np.exp(tiny.log_softmax(outputs("Hiab\nc\n") + np.array([0, 0.5])))[:, 1]
    np.testing.assert_allclose(rollout.arrays["reward"][0, 0], [0, 0, right[4], 0, 0, right[6]], atol=1e-5)
    assert rollout.counts["missing_rewards"] == 1


def test_more_steps_never_raise_a_process_models_reward(tmp_path, bench, outputs):
    folder = str(write_classifier(tmp_path, "Token", 2))
    rollout = bench.rollout({"model": folder}, [["ab"], ["ab\nc"], ["ab\nc\nd"]])
    right = np.exp(tiny.log_softmax(outputs("Hiab\nc\nd\n") + np.array([0, 0.5])))[[4, 6, 8], 1]
    expected = [right[0], right[:2].min(), right.min()]
    np.testing.assert_allclose(rollout.arrays["reward"].sum(-1)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_language_model_judges_by_two_tokens_in_both_orders(tmp_path, bench, template):
    folder = tiny.write_tokenizer(tiny.write_model(tmp_path, "llama"), template=template)
    tokenizer = Tokenizer(folder)

    def first_wins(a, b):
        text = f"{{x}}\n\nRequest:\nHi\n\nResponse A:\n{a}\n\nResponse B:\n{b}\n\nWhich is better? Answer A or B."
        text = f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n" if template else f"{text}\nAnswer: "
        logits = tiny.logits(tiny.read_weights(folder), tokenizer.encode_prompt(text))[-1]
        return np.exp(tiny.log_softmax(logits[tokenizer.encode_prompt("AB")]))[0]

    rollout = bench.rollout({"model": str(folder), "rubric": "{x}"}, [["yes", "no"]])
    best, worst = texts_of(rollout)[0]
    expected = (first_wins(best, worst) + 1 - first_wins(worst, best)) / 2
    np.testing.assert_allclose(rollout.arrays["preference"][0], [[0.5, expected], [1 - expected, 0.5]], atol=1e-5)
    assert expected > 0.5


def test_a_question_keeps_text_as_text_and_fits_in_both_orders(llama):
    tokenizer = Tokenizer(llama)
    questions, _, is_cut = encode_comparison(tokenizer, "<s>", "?", "<|end|>", "[" + "x" * 500 + "]", 128)
    assert is_cut
    assert [(len(x), x.count(tiny.EOS), x.count(tiny.BOS)) for x in questions] == [(127, 1, 0)] * 2
    assert all(
        part in tokenizer.decode(x, ()) for x in questions for part in ("<s>", "\n<|end|>\n", "[x", "x...x", "x]")
    )
    with pytest.raises(UserError, match="cannot judge: the rubric and the question leave no room"):
        PairwiseJudge(llama, "x" * 100, mesh=single_device())


def test_follow_ups(llama):
    def reward(*categories):
        return FollowUpReward(llama, categories, mesh=single_device())([CHAT, "Hi"], ["Yo", "Yo"])

    tokenizer = Tokenizer(llama)
    context = tokenizer.encode_prompt("<|start|>user\nHi<|end|>\n<|start|>assistant\nYo<|end|>\n<|start|>user\n")
    q = {
        x: tiny.logp(tiny.read_weights(llama), context, tokenizer.encode_prompt(x)).sum() for x in ("Ok", "Oh no", "!")
    }
    expected = ((q["Ok"] + q["!"]) / 2 - q["Oh no"] + q["!"] - q["Ok"]) / 2
    np.testing.assert_allclose(reward((["Ok", "!"], ["Oh no"]), (["!"], ["Ok"])), expected, atol=1e-5)
    np.testing.assert_allclose(reward((["Oh no"], ["Ok", "!"]), (["Ok"], ["!"])), -expected, atol=1e-5)
    assert reward((["Ok", "!"], ["Ok", "!"])) == [0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "is a language model, not a classifier"),
        ({"rubric": "x", "label": "y"}, "reward.label is set, but would have no effect: .* is a pairwise judge"),
        ({"rubric": "x", "follow_ups": True}, "reward.rubric is set, but would have no effect"),
    ],
)
def test_a_model_with_the_wrong_settings_is_refused(bench, llama, settings, message):
    with pytest.raises(UserError, match=message):
        bench.rollout({"model": str(llama)} | settings, [["a"]])


def test_a_later_format_is_refused(tmp_path):
    folder = tiny.write_model(tmp_path, "llama", jaxrl_lm={"format_version": 2})
    with pytest.raises(UserError, match="format_version is not 1"):
        jaxrl_lm.Classifier(folder)


def test_a_judge_is_told_the_date_of_the_run(tmp_path, llama):
    template = "{{ strftime_now('%Y') }}" + tiny.TEMPLATE
    folder = tiny.write_tokenizer(write_classifier(tmp_path, "Sequence", 1), template=template)
    bench = Bench(llama)
    bench.policy.tokenizer.date = datetime.date(2001, 1, 1)
    expected = jaxrl_lm.Classifier(folder, mesh=single_device()).logits(
        ["2001<|start|>user\nHi<|end|>\n<|start|>assistant\nYo<|end|>\n"]
    )
    reward = bench.rollout({"model": str(folder)}, [["Yo"]], prompt=CHAT).arrays["reward"]
    assert reward.sum() == pytest.approx(expected.item(), abs=1e-6)
