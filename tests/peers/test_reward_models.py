"""Reward models against TRL's trainer and transformers' classes, and TRL's own reward functions in a run."""

import json

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import losses
from jaxrl_lm.judges import ProcessRewardModel
from tests import tiny
from tests.helpers import distance, pack_groups, roll_out, trainer_for
from tests.judges.bench import Bench, write_classifier

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def chat(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [x | {key: [{"role": role, "content": x[key]}] for key, role in roles.items()} for x in rows]


def set_pad(folder, token):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": token}))
    return folder


MARGINS = [x | {"margin": i / 4} for i, x in enumerate(tiny.PAIRS)]


@pytest.mark.parametrize(
    ("rows", "pad", "centering"), [(tiny.PAIRS, "<|end|>", 0), (MARGINS, "<pad>", 0.1), (chat(MARGINS), "<|end|>", 0.1)]
)
def test_the_reward_trainer(tmp_path, settings_for, one_device, rows, pad, centering):
    folder = set_pad(write_classifier(tmp_path / "model", "Sequence", 1), pad)
    trainer = trainer_for("reward_model", settings_for(model__path=str(folder), data__path=rows, batch_size=len(rows)))
    setup, params = trainer.setup, trainer.first_state().params["policy"]
    rollout = roll_out(setup, setup.data.train)
    arrays, batches = rollout.arrays, pack_groups(trainer, rollout.groups)[0].microbatches

    def loss(params):
        value = sum(setup.policy.readouts(params, x, ["value_after"])["value_after"] for x in batches)
        return losses.reward_model(value, arrays["mask"], arrays.get("data_margin"), centering=centering)

    value, slope = jax.jit(jax.value_and_grad(loss))(params)
    quiet = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.RewardConfig(
        tmp_path / "out", per_device_train_batch_size=len(rows), center_rewards_coefficient=centering or None, **quiet
    )
    theirs = trl.RewardTrainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(folder),
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    expected = theirs.compute_loss(theirs.model, next(iter(theirs.get_train_dataloader())))
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-5)
    assert distance(slope["embedding"], theirs.model.get_input_embeddings().weight.grad.numpy()) < 1e-5
    assert distance(slope["heads"], theirs.model.score.weight.grad.numpy()) < 1e-5


def load(kind, folder):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(("family", "pad"), [("gpt2", None), ("llama", "<pad>")])
def test_transformers_gives_a_saved_reward_model_the_same_scores(tmp_path, settings_for, one_device, family, pad):
    base = set_pad(tiny.write_model(tmp_path / "base", family), pad)
    settings = settings_for(model__path=str(base), eval__path=tiny.PAIRS, loss__centering=0.5, steps=3)
    run = jaxrl_lm.train("reward_model", tmp_path / "run", settings | {"optimizer.learning_rate": 1e-2})
    model, tokenizer = load(transformers.AutoModelForSequenceClassification, run.workdir / "model")
    classifier = jaxrl_lm.Classifier(run.workdir / "model")
    for rows in (chat(tiny.PAIRS), tiny.PAIRS):
        texts = [x["prompt"] + x["chosen"] for x in rows]
        if rows is tiny.PAIRS:
            texts = [x + tokenizer.eos_token for x in texts]
        else:
            texts = tokenizer.apply_chat_template(texts, tokenize=False)
        ours = classifier([x["prompt"] for x in rows], [x["chosen"] for x in rows])
        for side in ("right", "left")[: 1 + (family == "llama")]:  # transformers' GPT-2 counts padding as positions.
            scores = model(**tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")).logits[:, 0]
            np.testing.assert_allclose(ours, scores, atol=1e-5)
    assert scores.mean() == pytest.approx(run.evaluations[-1]["metrics"]["chosen_reward"], abs=1e-5)
    assert scores.std() > 0.01


def test_transformers_gives_a_saved_process_model_the_same_scores(tmp_path, settings_for, one_device, family):
    rows = [{"prompt": "Count", "completions": ["1", "x y", "3"], "labels": [True, False, True]}]
    settings = settings_for(model__path=str(family), data__path=rows, eval__path=rows, optimizer__learning_rate=1e-2)
    run = jaxrl_lm.train("process_reward_model", tmp_path, settings)
    model, tokenizer = load(transformers.AutoModelForTokenClassification, tmp_path / "model")
    logits = model(**tokenizer("Count1\nx y\n3\n", return_tensors="pt")).logits[0, [6, 10, 12]]
    (spans,) = ProcessRewardModel(tmp_path / "model")(["Count"], ["1\nx y\n3"])
    np.testing.assert_allclose([x[2] for x in spans], logits.softmax(-1)[:, model.config.label2id["right"]], atol=1e-5)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([1, 0, 1]))
    assert run.evaluations[-1]["metrics"]["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_transformers_loads_a_preference_model_as_a_language_model(tmp_path, settings_for, one_device):
    rows = [{"prompt": "?", "chosen": "a", "rejected": "b"}]
    run = jaxrl_lm.train("preference_model", tmp_path, settings_for(data__path=rows, eval__path=rows))
    model, tokenizer = load(transformers.AutoModelForCausalLM, tmp_path / "model")
    loss = 0
    for right, (a, b) in enumerate(["ab", "ba"]):
        text = f"Request:\n?\n\nResponse A:\n{a}\n\nResponse B:\n{b}\n\nWhich is better? Answer A or B."
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        loss -= model(**inputs).logits[0, -1, tokenizer.encode("AB")].log_softmax(-1)[right].item() / 2
    assert run.evaluations[-1]["metrics"]["loss"] == pytest.approx(loss, abs=1e-5)


def test_trls_reward_functions_run_unchanged(llama):
    from trl import rewards

    bench, texts = Bench(llama), ["<think>a</think>b", "aaaaaaaa"]
    settings = {
        "terms.a.fn": "trl.rewards:think_format_reward",
        "terms.b.fn": rewards.get_repetition_penalty_reward(ngram_size=2),
        "terms.c.fn": rewards.get_soft_overlong_punishment(max_completion_len=20, soft_punish_cache=4),
    }
    rollout = bench.rollout(settings, [texts], prompt=[{"role": "user", "content": "Hi"}], length=20)
    np.testing.assert_allclose(rollout.arrays["reward_terms"][0], [[1, -5 / 17, -0.5], [0, -0.75, 0]], atol=1e-6)


def test_trls_accuracy_reward_runs_unchanged(llama):
    pytest.importorskip("math_verify")
    options = {
        "prompt": [{"role": "user", "content": "Half?"}],
        "columns": {"solution": r"$\frac{1}{2}$"},
        "length": 16,
    }
    rollout = Bench(llama).rollout({"fn": "trl.rewards:accuracy_reward"}, [[r"\boxed{3}", r"\boxed{0.5}"]], **options)
    np.testing.assert_array_equal(rollout.arrays["reward"].sum(-1), [[1, 0]])
    assert "answer_parsed" in rollout.groups[0][0].extras
