"""Every family, tiny and random, against transformers with eager attention, on inputs longer than its window."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_lm
from jaxrl_lm.judges import ProcessRewardModel
from jaxrl_lm.models import _export, read_decoder_config
from tests import tiny
from tests.helpers import distance, tiered, vowels
from tests.models.published import PARAMETERS, published

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("one_device")

PROMPT, RESPONSES = list(range(5, 17)), [list(range(20, 110)), [20, 21, *range(150, 170)]]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": tiny.VOCAB, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
GEMMA3 = {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 24}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "llama": {"model_type": "llama", "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": {"model_type": "mistral", "sliding_window": 8, "head_dim": 16},
    "mistral with layer types": {
        "model_type": "mistral",
        "sliding_window": 8,
        "head_dim": 8,
        "layer_types": [GLOBAL, LOCAL, LOCAL],
    },
    "qwen2": {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1},
    "qwen2 with its window off": {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1},
    "qwen2 with yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3": {"model_type": "qwen3", "rope_scaling": YARN, "tie_word_embeddings": True},
    "qwen3 with all of yarn's settings": {
        "model_type": "qwen3",
        "rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 0.8},
    },
    "qwen3 with yarn's other amplitude": {
        "model_type": "qwen3",
        "rope_scaling": YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "qwen3 with layer types and biases": {
        "model_type": "qwen3",
        "attention_bias": True,
        "sliding_window": 8,
        "use_sliding_window": True,
        "layer_types": [LOCAL, GLOBAL, LOCAL],
    },
    "gemma2": {"model_type": "gemma2", "sliding_window": 8, "attn_logit_softcapping": 2.0, "head_dim": 64},
    "gemma2 by its defaults": {"model_type": "gemma2", "sliding_window": 8, "hidden_act": "gelu"},
    "gemma3": GEMMA3 | {"sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_local_base_freq": 100.0},
    "gemma3 with only local layers": GEMMA3 | {"final_logit_softcapping": 3.0},
    "gemma3 with new keys": GEMMA3
    | {
        "layer_types": [GLOBAL, LOCAL, LOCAL],
        "rope_parameters": {
            GLOBAL: LINEAR | {"rope_theta": 500.0},
            LOCAL: {"rope_type": "default", "rope_theta": 50.0},
        },
    },
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
PUBLISHED = list(PARAMETERS)


def made_tiny(name):
    """Seven layers, so that a Gemma 3 has a global one. A window that is switched off would now matter."""
    config = published(name) | SIZES | {"num_hidden_layers": 7}
    smaller = {"head_dim": 16, "sliding_window": 8, "max_window_layers": 1}
    return config | {key: x for key, x in smaller.items() if config.get(key)}


def write(folder, config, kind="CausalLM"):
    """Random weights in several files, with the keys of `config` spelled as they are given."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{kind}")
    model = auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype="float32")
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="50KB")
    assert (folder / "model.safetensors.index.json").is_file()
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
    return tiny.write_tokenizer(folder)


def load(folder, kind="CausalLM"):
    options = {"dtype": "float32", "attn_implementation": "eager", "output_loading_info": True}
    model, info = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, **options)
    assert not any(info.values())
    return model.eval()


def their_readouts(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    logp = logits.log_softmax(-1)
    found = logp[range(len(response)), response], -(logp.exp() * logp).sum(-1), logits.logsumexp(-1)
    return dict(zip(("logp", "entropy", "log_partition"), found, strict=True))


def assert_same_before_and_after_export(folder, responses=RESPONSES):
    model = jaxrl_lm.load_model(folder)
    ours = model.readouts(model.params, model.pack([PROMPT], [responses]), ("logp", "entropy", "log_partition"))
    exported, gaps = jaxrl_lm.export(model, folder.with_name("exported")), []
    for theirs in (load(folder), load(exported)):
        for g, response in enumerate(responses):
            for name, x in their_readouts(theirs, PROMPT, response).items():
                gaps.append(np.abs(ours[name][0, g, : len(response)] - x.detach().numpy()).max())
    print(f"Largest gap: {np.max(gaps):.1e}")
    assert np.max(gaps) < 1e-4
    assert read_decoder_config(exported) == model.decoder.config
    return exported


@pytest.mark.parametrize("name", tiered(PUBLISHED, slow=[PUBLISHED[i] for i in (1, 5, 9)]))
def test_published_configs_made_tiny(tmp_path, name):
    assert_same_before_and_after_export(write(tmp_path / "model", made_tiny(name)))


@pytest.mark.verify
def test_gemma3_with_its_published_window_and_heads(tmp_path):
    config = published("google/gemma-3-1b-it") | SIZES | {"num_hidden_layers": 7, "num_key_value_heads": 1}
    response = np.random.default_rng(0).integers(4, 260, 600).tolist()
    assert_same_before_and_after_export(write(tmp_path / "model", config), [response])


@pytest.mark.parametrize("name", tiered(PUBLISHED))
def test_published_configs_mean_the_same_as_transformers_writes_them(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(published(name)))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert read_decoder_config(tmp_path / "again") == read_decoder_config(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert model.num_parameters() == PARAMETERS[name]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"use_sliding_window": True, "num_attention_heads": 64, "n_head": 64}])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3"])
def test_absent_keys_have_the_defaults_of_transformers(tmp_path, name, changes):
    config = {"model_type": name} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert read_decoder_config(tmp_path / "again") == read_decoder_config(tmp_path)


@pytest.mark.parametrize("case", tiered(CASES, slow=["mistral", "qwen2", "gemma2"]))
def test_settings(tmp_path, case):
    assert_same_before_and_after_export(write(tmp_path / "model", SIZES | CASES[case]))


@pytest.mark.parametrize("case", tiered([*FAMILIES, *PUBLISHED], slow=["gemma3"]))
def test_gradients(tmp_path, case):
    folder = write(tmp_path / "model", SIZES | CASES[case] if case in CASES else made_tiny(case))
    model, theirs = jaxrl_lm.load_model(folder), load(folder)
    sum(their_readouts(theirs, PROMPT, x)["logp"].sum() for x in RESPONSES).backward()
    batch = model.pack([PROMPT], [RESPONSES])
    gradient = jax.jit(jax.grad(lambda p: model.readouts(p, batch)["logp"].sum()))(model.params)
    ours = load(jaxrl_lm.export(model.with_params(gradient), tmp_path / "gradient"))
    pairs = zip(ours.parameters(), theirs.parameters(), strict=True)
    gap = max(distance(x.detach().numpy(), y.grad.numpy()) for x, y in pairs)
    print(f"Largest relative gap in a parameter's gradient: {gap:.1e}")
    assert gap < 1e-4


@pytest.mark.slow
def test_an_export_in_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(_export, "_MAX_SHARD_BYTES", 40_000)
    exported = assert_same_before_and_after_export(write(tmp_path / "model", SIZES | CASES["qwen2"]))
    assert len(list(exported.glob("model-*.safetensors"))) > 3


@pytest.mark.slow
def test_transformers_loads_an_export_in_the_models_own_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(_export, "_MAX_SHARD_BYTES", 40_000)
    folder = write(tmp_path / "model", SIZES | CASES["qwen2"] | {"torch_dtype": "bfloat16"})
    exported = jaxrl_lm.export(jaxrl_lm.load_model(folder), tmp_path / "exported", dtype="auto")
    ours, info = transformers.AutoModelForCausalLM.from_pretrained(exported, dtype="auto", output_loading_info=True)
    assert ours.dtype == torch.bfloat16 and not any(info.values())
    torch.testing.assert_close(
        dict(ours.named_parameters()), dict(load(folder).bfloat16().named_parameters()), rtol=0, atol=0
    )
    index = json.loads((exported / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 2 * ours.num_parameters()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("case", tiered(["mistral", "gemma3"], slow=["mistral"]))
def test_what_transformers_gives_with_padding_is_what_we_give(tmp_path, case, side):
    config = SIZES | CASES[case] | {"pad_token_id": tiny.PAD, "id2label": {"0": "reward"}}
    folder, text = write(tmp_path / "model", config, "SequenceClassification"), "Longer than the window of eight"
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    padded = torch.tensor([[tiny.PAD] * 5 + ids if side == "left" else ids + [tiny.PAD] * 5])
    expected = load(folder, "SequenceClassification")(padded, attention_mask=padded != tiny.PAD).logits.item()
    assert jaxrl_lm.Classifier(folder).logits([text, "A", 3 * text])[0, 0] == pytest.approx(expected, abs=1e-4)


def with_images():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"text_config": SIZES | CASES["gemma3"], "vision_config": vision | {"image_size": 8, "patch_size": 4}}
    return config | {"model_type": "gemma3", "mm_tokens_per_image": 4, "eos_token_id": [tiny.EOS, 9]}


@pytest.mark.slow
def test_of_a_gemma3_that_reads_images_the_language_model_is_used(tmp_path):
    exported = assert_same_before_and_after_export(write(tmp_path / "model", with_images()))
    assert type(load(exported)) is transformers.Gemma3ForCausalLM
    assert jaxrl_lm.load_model(exported).tokenizer.stop_ids == (tiny.EOS, 9)


@pytest.mark.parametrize("case", tiered([*FAMILIES, "images"]))
def test_reward_models_are_imported_trained_and_exported(tmp_path, settings_for, case):
    config = with_images() if case == "images" else SIZES | CASES[case] | {"pad_token_id": tiny.PAD}
    folder = write(tmp_path / "model", config | {"id2label": {"0": "reward"}}, "SequenceClassification")
    settings = settings_for(model__path=str(folder), optimizer__learning_rate=1e-2)
    scores = []
    for path in (folder, jaxrl_lm.train("reward_model", tmp_path / "run", settings).workdir / "model"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        prompts, completions = ([x[key] for x in tiny.PAIRS] for key in ("prompt", "rejected"))
        theirs = load(path, "SequenceClassification").requires_grad_(False)
        ids = [
            tokenizer.encode(f"{p}{c}<|end|>", return_tensors="pt") for p, c in zip(prompts, completions, strict=True)
        ]
        scores.append(jaxrl_lm.Classifier(path)(prompts, completions))
        assert_allclose(scores[-1], [theirs(x).logits.item() for x in ids], atol=1e-4)
    assert np.abs(np.subtract(*scores)).max() > 0.01


@pytest.mark.parametrize("case", tiered(FAMILIES[:-1]))
def test_process_models(tmp_path, settings_for, case):
    rows = [{"prompt": "Count", "completions": ["1", "x y", "3"], "labels": [True, False, True]}]
    settings = settings_for(model__path=str(write(tmp_path / "base", SIZES | CASES[case])), data__path=rows)
    folder = jaxrl_lm.train("process_reward_model", tmp_path / "run", settings).workdir / "model"
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode("Count1\nx y\n3\n", return_tensors="pt")
    expected = load(folder, "TokenClassification")(ids).logits[0, [6, 10, 12]].softmax(-1)[:, 1].detach()
    assert_allclose([x[2] for x in ProcessRewardModel(folder)(["Count"], ["1\nx y\n3"])[0]], expected, atol=1e-5)


@pytest.mark.parametrize("case", tiered(["qwen3", "gemma3"]))
def test_a_run_of_grpo_raises_the_reward_and_transformers_loads_the_result(tmp_path, settings_for, case):
    settings = settings_for(model__path=str(write(tmp_path / "base", SIZES | CASES[case])), reward__fn=vowels)
    settings |= {"steps": 30, "group_size": 8, "max_new_tokens": 12, "optimizer.learning_rate": 1e-2}
    run = jaxrl_lm.train("grpo", tmp_path / "run", settings)
    print(f"Reward in the first and last steps: {run.metrics[0]['reward']:.2f}, {run.metrics[-1]['reward']:.2f}")
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 2
    [ours] = jaxrl_lm.generate(["The sky is"], run.model, max_new_tokens=20)
    theirs = their_readouts(load(tmp_path / "run" / "model"), ours["prompt_ids"], ours["token_ids"][0])
    assert_allclose(ours["logp"][0], theirs["logp"].detach(), atol=1e-4)
