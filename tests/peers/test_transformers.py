"""Our models against transformers', in float32."""

import json

import jax
import numpy as np
import pytest

import jaxrl_lm
from tests import tiny
from tests.helpers import DISTILGPT2, SMOLLM2, SST2, distance

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]

TEXT = [
    {"prompt": "The café on the corner", "chosen": " serves tea 🙂.\nIt opens at 7.", "rejected": " serves nothing."},
    {"prompt": "Q: What is 12 + 30?\nA:", "chosen": " 42", "rejected": " I would rather not say, thank you."},
]
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
MESSAGES = [{key: [{"role": ROLES[key], "content": x.strip()}] for key, x in row.items()} for row in TEXT]


def load(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model.eval()


def their_logp(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


def largest_gap(scores, folder):
    model = load(folder)
    with torch.no_grad():
        return max(np.abs(their_logp(model, x["prompt_ids"], x["token_ids"]).numpy() - x["logp"]).max() for x in scores)


@pytest.mark.parametrize(
    ("name", "rows"),
    [(DISTILGPT2, TEXT), pytest.param(SMOLLM2, MESSAGES, marks=[pytest.mark.verify, pytest.mark.full_size])],
)
def test_real_models_before_and_after_training(name, rows, tmp_path):
    long = [{"prompt": "Counting:", "responses": ["".join(f" {i}," for i in range(100))]}]
    data = jaxrl_lm.inspect(rows) + long
    before = jaxrl_lm.score(data, name)
    settings = {"model.path": name, "data.path": rows, "steps": 2, "batch_size": 2, "optimizer.learning_rate": 1e-5}
    run = jaxrl_lm.train("dpo", tmp_path, settings | {"eval.samples": 0})
    assert run.metrics[0]["loss"] == pytest.approx(np.log(2), abs=1e-5), "in bfloat16 too"
    after = jaxrl_lm.score(data, jaxrl_lm.load_model(name).with_params(run.model.params))
    unrounded = jaxrl_lm.export(tmp_path, tmp_path / "unrounded", dtype="float32")
    gaps = largest_gap(before, name), largest_gap(after, unrounded)
    print(f"{name}: largest gaps before and after training: {gaps}")
    assert max(gaps) < 1e-3
    if name == SMOLLM2:  # It comes in bfloat16, so its default export is rounded, which keeps it the run's policy.
        assert largest_gap(jaxrl_lm.score(data, tmp_path / "model"), tmp_path / "model") < 1e-3
        own = jaxrl_lm.score(data, run.model)
        by_default, in_float32 = largest_gap(own, tmp_path / "model"), largest_gap(own, unrounded)
        print(f"From the run's own policy: {by_default} by default, {in_float32} in float32")
        assert by_default < in_float32 / 2
    else:
        assert largest_gap(after, tmp_path / "model") < 1e-3
    assert sum(after[0]["logp"]) - sum(after[1]["logp"]) > sum(before[0]["logp"]) - sum(before[1]["logp"]) + 1

    tokenizer, row = transformers.AutoTokenizer.from_pretrained(tmp_path / "model"), rows[0]
    if rows is TEXT:
        expected = [*tokenizer.encode(row["prompt"] + row["chosen"]), tokenizer.eos_token_id]
    else:
        expected = tokenizer.apply_chat_template(row["prompt"] + row["chosen"])["input_ids"][:-1]
    assert before[0]["prompt_ids"] + before[0]["token_ids"] == expected


def test_greedy_generation():
    [ours] = jaxrl_lm.generate(["The film was"], DISTILGPT2, temperature=0, max_new_tokens=20)
    theirs = load(DISTILGPT2).generate(torch.tensor([ours["prompt_ids"]]), do_sample=False, max_new_tokens=20)
    assert ours["prompt_ids"] + ours["token_ids"][0] == theirs[0].tolist()


@pytest.mark.verify
@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_beam_search(length_penalty):
    model, prompts, stop_ids = (
        load(DISTILGPT2),
        ["The film was", "In 1905, a clerk in Bern", "Yes"],
        [11, 13, 262, 50256],
    )
    search = jaxrl_lm.search.Beam(width=4, length_penalty=length_penalty)
    options = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": length_penalty, "early_stopping": "never"}
    options |= {"eos_token_id": stop_ids, "max_new_tokens": 10, "output_scores": True, "return_dict_in_generate": True}
    results = jaxrl_lm.generate(prompts, DISTILGPT2, search=search, samples=4, max_new_tokens=10, stop_ids=stop_ids)
    for ours in results:
        theirs = model.generate(torch.tensor([ours["prompt_ids"]]), do_sample=False, **options)
        for tokens, sequence in zip(ours["token_ids"], theirs.sequences[:, len(ours["prompt_ids"]) :], strict=True):
            assert tokens == sequence[: len(tokens)].tolist()
        np.testing.assert_allclose(ours["scores"], theirs.sequences_scores, atol=1e-3)
    assert {x for ours in results for x in ours["terminated"]} == {True, False}


def test_the_classifier():
    prompts = ["The film", "", "It was dull. " * 200, "Café"]
    completions = [" was a delight.", "Not good, not bad.", "But the ending is wonderful!", " society bored me 🙂"]
    texts = [p + c for p, c in zip(prompts, completions, strict=True)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2, truncation_side="left")
    with torch.no_grad():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2).eval()
        logits = model(**tokenizer(texts, truncation=True, padding=True, return_tensors="pt")).logits
    classifier = jaxrl_lm.Classifier(SST2, "positive")
    print(f"Largest gap in the classifier's logits: {np.abs(classifier.logits(texts) - logits.numpy()).max()}")
    np.testing.assert_allclose(classifier.logits(texts), logits, atol=1e-3)
    np.testing.assert_allclose(classifier(prompts, completions), logits.softmax(-1)[:, 1], atol=1e-4)
    np.testing.assert_allclose(classifier.logits(texts[:1]), classifier.logits(texts)[:1], atol=1e-5)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"activation_function": "relu", "tie_word_embeddings": False}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True}),
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ],
)
def test_model_settings_in_value_and_gradient(tmp_path, family, changes):
    folder = tiny.write_model(tmp_path / "model", family, **changes)
    config = (folder / "config.json").read_text()
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    for weight in theirs.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    theirs.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads(config)))  # Keeps the keys as they were spelled.

    prompt, response = [5, 6], list(range(10, 110))
    model = jaxrl_lm.load_model(folder)
    batch = model.pack([prompt], [[response]])
    expected = their_logp(theirs, prompt, response)
    np.testing.assert_allclose(model.readouts(model.params, batch)["logp"][0, 0], expected.detach(), atol=1e-4)

    expected.sum().backward()
    gradient = jax.grad(lambda p: model.readouts(p, batch)["logp"].sum())(model.params)
    ours = load(jaxrl_lm.export(model.with_params(gradient), tmp_path / "gradient"))
    assert (
        distance([x.detach().numpy() for x in ours.parameters()], [x.grad.numpy() for x in theirs.parameters()]) < 1e-5
    )
