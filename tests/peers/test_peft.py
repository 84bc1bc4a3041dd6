"""Our adapters against PEFT's, in float32: logits in both directions, and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_lm
from tests import tiny
from tests.adapters import read_factors
from tests.helpers import DISTILGPT2, SMOLLM2, distance, tiered
from tests.peers import test_families as families

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("one_device")

IDS = [5, 60, 7, 80, 9, 100, *range(11, 25)]  # Longer than the windows.
EXACT = {"dtype": "float32", "attn_implementation": "eager"}
CASES = {
    "llama": {"target_modules": "all-linear"},
    "gpt2": {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True},
    "llama-rslora": {"target_modules": r".*\.(q|down)_proj", "use_rslora": True},
    **{name: {"target_modules": "all-linear"} for name in families.FAMILIES},
    "images": {"target_modules": ["q_proj", "down_proj"]},  # PEFT adapts the image encoder too.
}


def our_logits(model):
    """By scoring every token of the tiny vocabulary in each action's place."""
    batch = model.pack([IDS[:1]], [[IDS[1:]]])

    def logit(token):
        read = model.readouts(model.params, batch.replace(actions=batch.actions * 0 + token), ["logp", "log_partition"])
        return (read["logp"] + read["log_partition"])[0, 0]

    return jax.lax.map(logit, jnp.arange(0, tiny.VOCAB, 16)).T


def largest_gap(ours, theirs):
    with torch.no_grad():
        return np.abs(our_logits(ours) - theirs(torch.tensor([IDS])).logits[0, :-1, : tiny.VOCAB : 16].numpy()).max()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **EXACT).eval()


def base_for(case, request, folder):
    if case == "images":
        return families.write(folder, families.with_images())
    if case in families.FAMILIES:
        return families.write(folder, families.SIZES | families.CASES[case])
    return request.getfixturevalue(case.partition("-")[0])


@pytest.mark.parametrize("case", tiered(CASES, slow=["gpt2"]))
def test_an_adapter_goes_from_peft_through_a_gradient_step_and_back(request, settings_for, tmp_path, case):
    base = base_for(case, request, tmp_path / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **CASES[case])
    theirs = peft.get_peft_model(load(base), config).eval()
    theirs.save_pretrained(start := tmp_path / "start")
    ours = jaxrl_lm.load_model(start)
    gaps = [largest_gap(ours, theirs)]
    assert largest_gap(ours, load(base)) > 0.1

    changes = {"optimizer__fn": "optax:sgd", "optimizer__learning_rate": 0.1, "optimizer__max_grad_norm": None}
    changes |= {"data__path": tiny.PAIRS[1:2], "batch_size": 1, "steps": 1, "lora__rank": 3}
    run = jaxrl_lm.train("sft", tmp_path / "run", settings_for(model__path=start, **changes))
    row = jaxrl_lm.score(tiny.PAIRS[1:2], ours)[0]
    ids, labels = row["prompt_ids"] + row["token_ids"], [-100] * len(row["prompt_ids"]) + row["token_ids"]
    theirs(torch.tensor([ids]), labels=torch.tensor([labels])).loss.backward()
    expected = {k.replace(".default", ""): x.grad.numpy() for k, x in theirs.named_parameters() if x.grad is not None}
    before, after = read_factors(start), read_factors(tmp_path / "run/adapter")
    assert after.keys() == expected.keys()
    error = distance({name: (before[name] - after[name]) / 0.1 for name in after}, expected)

    back = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter", **EXACT).eval()
    gaps += [largest_gap(run.model, back), largest_gap(run.model, load(tmp_path / "run/model"))]
    print(f"\n{case}: logits {gaps}, gradient {error}")
    assert max(gaps) < 1e-4 and error < 1e-4


@pytest.mark.verify
@pytest.mark.full_size
@pytest.mark.parametrize("name", [DISTILGPT2, SMOLLM2])
def test_peft_loads_the_adapter_of_a_real_model(settings_for, tmp_path, name):
    changes = {"model__path": name, "lora__rank": 8, "lora__alpha": 16, "batch_size": 2}
    run = jaxrl_lm.train("dpo", tmp_path, settings_for(**changes))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32").eval()
    gaps = largest_gap(run.model, theirs), largest_gap(run.model, load(tmp_path / "model"))
    print(f"\n{name}: logits {gaps}")
    assert max(gaps) < 1e-3 and largest_gap(run.model, load(name)) > 0.1


@pytest.mark.verify
@pytest.mark.parametrize("recipe", ["reward_model", "process_reward_model"])
def test_peft_loads_the_adapter_of_a_reward_model(settings_for, family, tmp_path, recipe):
    is_process = recipe == "process_reward_model"
    steps = [{"prompt": "x", "completions": ["a", "b"], "labels": [True, i < 2]} for i in range(4)]
    changes = {"model__path": family, "lora__rank": 2, "optimizer__learning_rate": 0.02}
    jaxrl_lm.train(recipe, tmp_path, settings_for(data__path=steps if is_process else tiny.PAIRS, **changes))
    kind = getattr(transformers, f"AutoModelFor{'Token' if is_process else 'Sequence'}Classification")
    merged = kind.from_pretrained(tmp_path / "model").eval()
    adapted = peft.PeftModel.from_pretrained(kind.from_pretrained(family, config=merged.config), tmp_path / "adapter")
    with torch.no_grad():
        actual, expected = (x(torch.tensor([IDS])).logits.numpy() for x in (adapted.eval(), merged))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.abs(expected).max() > 0.01


@pytest.mark.verify
@pytest.mark.parametrize(("kind", "labels"), [("CausalLM", 1), ("CausalLM", 3), ("SequenceClassification", 1)])
def test_a_classifier_that_peft_adapted_scores_alike_here(tmp_path, kind, labels):
    config = families.SIZES | families.CASES["qwen2"] | {"pad_token_id": tiny.PAD}
    base = families.write(tmp_path / "base", config | ({} if kind == "CausalLM" else {"num_labels": 1}), kind)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels, **EXACT)
    lora = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="SEQ_CLS")
    theirs = peft.get_peft_model(model, lora).eval().requires_grad_(False)
    theirs.score.modules_to_save["default"].weight.normal_()
    theirs.save_pretrained(tmp_path / "adapter")
    ids = transformers.AutoTokenizer.from_pretrained(base).encode("The sky is blue today", return_tensors="pt")
    ours = jaxrl_lm.Classifier(tmp_path / "adapter", "LABEL_0").logits(["The sky is blue today"])
    np.testing.assert_allclose(ours, theirs(ids).logits, atol=1e-4)
