"""Trains tiny reward, preference and process models, and uses what they save."""

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.judges import PairwiseJudge
from tests import tiny
from tests.helpers import pack_groups, trainer_for, vowels
from tests.judges.bench import Bench, write_classifier

STEPS = [{"prompt": "Count", "completions": list(x), "labels": [y != "x" for y in x]} for x in ("1x", "x2", "12", "x")]
RANKED = [{"prompt": "?", "chosen": a * 5, "rejected": b * 5} for a, b in ("ax", "bx", "ay")]


@pytest.mark.slow
def test_a_reward_model_is_saved_as_the_reward_of_another_run(tmp_path, settings_for, one_device):
    rows = [*tiny.PAIRS, {"prompt": "", "chosen": "Good", "rejected": "Bad"}]
    settings = settings_for(data__path=rows, eval__path=rows, steps=6, loss__centering=0.1)
    run = jaxrl_lm.train("reward_model", tmp_path / "run", settings)
    before, after = (x["metrics"] for x in run.evaluations)
    assert (before["loss"], before["accuracy"]) == pytest.approx((np.log(2), 0.5))
    assert after["accuracy"] > 0.7
    exported = [jaxrl_lm.export(x, tmp_path / name) for name, x in (("a", run.workdir), ("b", run.model))]
    for folder in (run.workdir / "model", *exported):
        classifier = jaxrl_lm.Classifier(folder)
        for side in ("chosen", "rejected"):
            scores = classifier([x["prompt"] for x in rows], [x[side] for x in rows])
            assert np.mean(scores) == pytest.approx(after[f"{side}_reward"], abs=1e-5)
    setup = trainer_for("online_dpo", settings_for(reward__model=str(folder))).setup
    assert setup.config.reward.output == "logit"
    further = trainer_for("reward_model", settings | {"model.path": str(folder)}).first_state()
    np.testing.assert_array_equal(
        further.params["policy"]["heads"]["value"]["weight"], run.model.params["heads"]["value"]["weight"]
    )


@pytest.mark.parametrize("stream", [False, True])
def test_long_rows_are_cut_alike_and_counted(tmp_path, settings_for, one_device, stream):
    rows = [
        {"prompt": "p" * 200, "chosen": "c" * 100, "rejected": "r"},
        {"prompt": "", "chosen": "c" * 200, "rejected": "r"},
    ]
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    for recipe in ("reward_model", "preference_model"):
        trainer = trainer_for(recipe, settings_for(data__path=path, data__stream=stream, max_length=120))
        data = trainer.setup.data
        assert pack_groups(trainer, [x.group for x in data.train])[0].tokens
        assert [x.truncated for x in data.train] == [True, True]
        for group in (x.group for x in data.train):
            assert 115 < max(len(path) for x in group.trajectories for path, _ in x.paths(group.prompt)) <= 120


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("reward_model", {"eval.samples": 2}, "needs eval.samples=0"),
        ("reward_model", {"loss.fn": "jaxrl_lm.losses:dpo"}, "must take value_after, and no other readout"),
        ("reward_model", {"model.rubric": "Be kind."}, "model.rubric is set, but would have no effect"),
        ("process_reward_model", {}, "a process model needs a label for each step"),
    ],
)
def test_settings_that_do_not_suit_the_task_are_refused(settings_for, one_device, recipe, settings, message):
    with pytest.raises(UserError, match=message):
        trainer_for(recipe, settings_for() | settings)


def test_a_classifier_is_no_policy_and_no_reference_but_can_be_the_critic(tmp_path, settings_for, one_device):
    folder = str(write_classifier(tmp_path, "Sequence", 1, tie_word_embeddings=True))
    for key in ("model.path", "roles.ref.path"):
        with pytest.raises(UserError, match="is a classifier, which predicts no tokens"):
            trainer_for("dpo", settings_for() | {key: folder}).first_state()
    critic = (
        trainer_for("ppo", settings_for(roles__critic__path=folder, reward__fn=vowels)).setup.roles["critic"].load()
    )
    np.testing.assert_array_equal(critic["heads"]["value"]["weight"], tiny.read_weights(folder)["score.weight"][0])


@pytest.mark.verify
def test_a_process_model_learns_which_steps_are_wrong(tmp_path, settings_for, one_device, llama):
    settings = settings_for(
        data__path=STEPS, eval__path=STEPS, steps=25, step_separator=";", optimizer__learning_rate=1e-2
    )
    run = jaxrl_lm.train("process_reward_model", tmp_path, settings)
    assert run.evaluations[-1]["metrics"]["accuracy"] == 1
    bench, judge = Bench(llama), {"model": str(tmp_path / "model"), "output": "logit"}
    reward = bench.rollout(judge, [[";".join(x["completions"])] for x in STEPS], prompt="Count").arrays["reward"]
    signs = [2 * y - 1 for x in STEPS for y in x["labels"]]
    assert np.logaddexp(0, -reward[reward != 0] * signs).mean() == pytest.approx(
        run.evaluations[-1]["metrics"]["loss"], abs=1e-5
    )


@pytest.mark.verify
def test_a_preference_model_learns_both_orders_and_keeps_its_rubric(tmp_path, settings_for, one_device):
    settings = settings_for(data__path=RANKED, eval__path=RANKED, steps=60, batch_size=3, model__rubric="Play.")
    settings |= {"eval.every": 1000, "checkpoint_every": 1000, "optimizer.learning_rate": 3e-3}
    last = jaxrl_lm.train("preference_model", tmp_path, settings).evaluations[-1]["metrics"]
    assert (last["accuracy"], last["consistency"]) == (1, 1)
    pairs = [(x["chosen"], x["rejected"]) for x in RANKED]
    first, second = zip(*pairs, *(x[::-1] for x in pairs), strict=True)
    wins = np.reshape(PairwiseJudge(tmp_path / "model")(["?"] * 6, first, second), (2, 3))
    assert -np.log([wins[0], 1 - wins[1]]).mean() == pytest.approx(last["loss"], abs=1e-5)
    setup = trainer_for("inpo", settings_for(reward__model=str(tmp_path / "model"))).setup
    assert "preference" in setup.rollouts.spec.filler()
    assert "preference" not in setup.method.stages


@pytest.mark.verify
def test_self_play_against_a_cyclic_judge_reaches_the_nash_policy(tmp_path, settings_for, one_device, llama):
    """A token's id decides its move. The moves win by unequal odds, so the equilibrium is far from the start."""
    ids = np.arange(tiny.VOCAB)
    move = np.minimum(ids % 8, 2)
    chances = 0.5 + np.array([[0, 0.25, -0.25], [-0.25, 0, 0.5], [0.25, -0.5, 0]])

    def judge(completion_ids, opponent_ids):
        return [chances[move[a[0]], move[b[0]]] for a, b in zip(completion_ids, opponent_ids, strict=True)]

    def mix(folder):
        prompt = Bench(llama).policy.tokenizer.encode_prompt("?")
        return np.bincount(move, np.exp(tiny.log_softmax(tiny.logits(tiny.read_weights(folder), prompt)[-1])))

    beta, start = 0.1, mix(llama)
    nash = start
    for _ in range(2000):
        nash = nash**0.95 * (start * np.exp(chances @ nash / beta)) ** 0.05
        nash /= nash.sum()
    settings = settings_for(
        data__path=[{"prompt": "?"}] * 16, batch_size=16, group_size=16, max_new_tokens=1, steps=150
    )
    settings |= {"reward.pairwise": judge, "loss.beta": beta, "optimizer.schedule": "linear", "checkpoint_every": 1000}
    # With momentum the policy circles the equilibrium, and rounding decides where it ends.
    jaxrl_lm.train("win_rate_self_play", tmp_path, settings | {"optimizer.learning_rate": 3e-3, "optimizer.b1": 0.0})
    assert np.abs(start - nash).max() > 0.25
    np.testing.assert_allclose(mix(tmp_path / "model"), nash, atol=0.06)
