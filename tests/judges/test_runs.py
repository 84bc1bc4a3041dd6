"""Judges in whole runs of a tiny model."""

import dataclasses

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from tests import tiny
from tests.helpers import roll_out, tiered, trainer_for, vowels

PROMPTS = [{"prompt": x["prompt"]} for x in tiny.PAIRS]


def first_letter(text):
    return text[0] if text[:1].isascii() and text else None


def progress(completions, trainer_state, log_extra):
    log_extra("size", [len(x) for x in completions])
    return [trainer_state.global_step] * len(completions)


def longer(completions, opponents):
    return [len(x) > len(y) for x, y in zip(completions, opponents, strict=True)]


def test_terms_and_answers_are_logged_and_recorded(tmp_path, settings_for, one_device):
    settings = settings_for(
        data__path=PROMPTS[:4], eval__path=PROMPTS[4:], eval__samples=1, reward__answer=first_letter
    )
    settings |= {"reward.terms.a.fn": vowels, "reward.terms.b.fn": progress, "reward.terms.b.weight": 2}
    run = jaxrl_lm.train("online_dpo", tmp_path, settings)
    for done, record in enumerate([*run.metrics, run.evaluations[-1]["metrics"]]):
        assert record["reward/b"] == done
        assert record["reward"] == pytest.approx(record["reward/a"] + 2 * done)
        assert 0 < record["unparsed"] < 1
    assert set(run.evaluations[-1]["samples"][0]["sampled"][0]["extras"]) == {"size"}
    with pytest.raises(UserError, match=r"reward\.answer was .*first_letter.* and is now"):
        jaxrl_lm.train("online_dpo", tmp_path, settings | {"reward.answer": str.strip})


@pytest.mark.parametrize("recipe", ["online_dpo", "dno", "inpo", "sppo", "xpo", "nash_md", "win_rate_self_play"])
def test_no_stage_overwrites_a_pairwise_judge(settings_for, one_device, recipe):
    setup = trainer_for(recipe, settings_for(reward__pairwise=longer)).setup
    assert "preference" in setup.rollouts.spec.filler()
    assert "preference" not in setup.method.stages


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("online_dpo", {"stages.preference.fn": lambda reward: reward}, "would overwrite the pairwise judge"),
        ("grpo", {"group_size": 1}, "group_size must be at least 2"),
        ("a_star_po", {}, "ref_rewards needs a score for each alone"),
        ("sft", {}, "reward.pairwise is set, but would have no effect"),
    ],
)
def test_a_method_that_cannot_use_a_pairwise_judge_is_refused(settings_for, one_device, recipe, settings, message):
    with pytest.raises(UserError, match=message):
        trainer_for(recipe, settings_for(reward__pairwise=longer) | settings)


def test_spans_score_the_responses_of_the_data_in_their_places(settings_for, one_device):
    def spans(completions):
        return [None if x == " you" else [(0, 1, 2.0)] for x in completions]

    setup = trainer_for(
        "tbrm", settings_for(source="data", group_size=None, data__path=tiny.SCORED[:1], reward__spans=spans)
    ).setup
    arrays = roll_out(setup, setup.data.train).arrays
    np.testing.assert_array_equal(arrays["mask"][0].any(-1), [True, False, True])
    np.testing.assert_array_equal(arrays["reward"][0, :, :2], [[2, 0], [0, 0], [2, 0]])


def logs_ids(completion_ids, log_extra):
    log_extra("ids", [str(x) for x in completion_ids])
    return [sum(x) % 7 for x in completion_ids]


@pytest.mark.parametrize(
    "recipe", tiered(["par", "segment_po", "dapo", "repo", "remax"], quick=["par", "repo"], slow=["segment_po", "dapo"])
)
def test_extras_stay_with_their_episodes(settings_for, one_device, recipe):
    """Through reference rewards, segment values, dynamic sampling, replay and an auxiliary episode."""
    trainer = trainer_for(recipe, settings_for(data__path=PROMPTS[:2], batch_size=2, reward__fn=logs_ids))
    state = trainer.first_state()
    for step in range(2):
        drawn = trainer.create_train_batch(state)
        state = dataclasses.replace(state, step=step + 1, program_state=drawn.program_state)
        episodes = [x for group in drawn.streams[""].episodes for x in group if x.token_ids]
        assert episodes and [x.extras for x in episodes] == [{"ids": str(x.token_ids)} for x in episodes]
    assert recipe != "repo" or drawn.counts["replayed"] > 0


@pytest.mark.parametrize(
    ("label", "cause"),
    [({"ground_truth": "2"}, "COLUMN.KEY"), ("x + 2", "is not one number"), ("", "is empty"), (None, "has no value")],
)
@pytest.mark.parametrize("reward", [None, "jaxrl_lm.answers:correct_number"])
def test_a_label_that_cannot_be_read_is_refused_by_its_row(llama, settings_for, one_device, reward, label, cause):
    rows = [{"prompt": f"Row {i}", "answer": x} for i, x in enumerate(["1", "2", label])]
    with pytest.raises(UserError, match=f"row 3.*{cause}"):
        trainer_for("grpo", settings_for(data__path=rows, reward__fn=reward))
    with pytest.raises(UserError, match=f"row 3.*{cause}"):
        jaxrl_lm.evaluate(rows, llama, reward=reward)


def test_a_row_without_a_label_is_left_to_the_other_terms(settings_for, one_device):
    rows = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": None}]
    terms = {"reward.terms.a.fn": "jaxrl_lm.answers:correct_number", "reward.terms.b.fn": vowels}
    assert len(trainer_for("grpo", settings_for(data__path=rows) | terms).setup.data.train) == 2
