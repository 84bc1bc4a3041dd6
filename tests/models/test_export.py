"""What other programs find in an exported folder."""

import json

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError, files
from jaxrl_lm.models import Tokenizer, _export, import_transformers
from tests import tiny
from tests.helpers import single_device, vowels
from tests.judges.bench import write_classifier
from tests.models.interrupted import check_no_failure_loses_an_export

CHAT = [{"messages": [{"role": "user", "content": "Name a bird."}, {"role": "assistant", "content": "A wren."}]}]


def write_base_model(folder, family="llama"):
    """Its texts end with <pad>, and its template's turns with <|end|>."""
    tiny.write_model(folder, family, eos_token_id=tiny.PAD)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "<pad>"}))
    return folder


def stops_in_transformers(folder):
    return import_transformers().GenerationConfig.from_pretrained(folder).eos_token_id


@pytest.mark.parametrize("generation", [None, {"top_k": 7}, {"eos_token_id": [tiny.PAD], "top_k": 7}])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_export_stops_at_the_end_of_a_turn(tmp_path, family, generation):
    base = write_base_model(tmp_path / "base", family)
    if generation:
        (base / "generation_config.json").write_text(json.dumps(generation | {"do_sample": True}))
    out = jaxrl_lm.export(jaxrl_lm.load_model(base, mesh=single_device()), tmp_path / "out")
    assert stops_in_transformers(out) == list(Tokenizer(out).stop_ids) == [tiny.PAD, tiny.EOS]
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == [tiny.PAD, tiny.EOS]
    assert json.loads((out / "generation_config.json").read_text()).get("top_k") == (7 if generation else None)


@pytest.mark.slow
def test_all_that_a_run_on_conversations_leaves_stops_at_the_end_of_a_turn(tmp_path, settings_for, one_device):
    base = write_base_model(tmp_path / "base")
    settings = settings_for(model__path=str(base), data__path=CHAT, batch_size=1, steps=1, lora__rank=2)
    run = jaxrl_lm.train("sft", tmp_path / "run", settings)
    exports = [jaxrl_lm.export(run.workdir, tmp_path / str(x), adapter=x) for x in (False, True)]
    for folder in (run.workdir / "model", run.workdir / "adapter", *exports):
        assert stops_in_transformers(folder) == [tiny.PAD, tiny.EOS]
        assert tiny.EOS in jaxrl_lm.load_model(folder).tokenizer.stop_ids
    assert tiny.EOS in run.model.tokenizer.stop_ids


def test_an_export_whose_stop_tokens_are_complete_keeps_them(llama, tmp_path):
    out = jaxrl_lm.export(jaxrl_lm.load_model(llama, mesh=single_device()), tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == tiny.EOS
    assert not (out / "generation_config.json").exists()


def test_an_index_tells_the_weights_from_the_heads(critic, tmp_path):
    """vLLM loads every safetensors file that an index lists, or all if there is none."""
    model = jaxrl_lm.load_model(critic, mesh=single_device())
    out = jaxrl_lm.export(model, tmp_path / "out")
    listed = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert listed == dict.fromkeys(tiny.read_weights(critic), "model.safetensors")
    heads = jaxrl_lm.load_model(out, mesh=single_device()).params["heads"]
    np.testing.assert_array_equal(heads["value"]["weight"], tiny.read_weights(critic)["lm_head.weight"][7])


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, pytest.param(2, marks=pytest.mark.verify)])
def test_a_reward_model_with_untied_embeddings_starts_a_critic(llama, tmp_path, settings_for, one_device, lora):
    folder = write_classifier(tmp_path / "scorer", "Sequence", 1, tie_word_embeddings=False)
    settings = settings_for(roles__critic__path=str(folder), reward__fn=vowels, steps=1, lora__rank=lora)
    run = jaxrl_lm.train("ppo", tmp_path / "run", settings | {"roles.critic.optimizer.learning_rate": 1e-12})
    critic = jaxrl_lm.load_model(run.workdir / "roles/critic")
    values = critic.readouts(critic.params, critic.pack([[5, 6]], [[[8, 9]]]), ["value"])["value"]
    np.testing.assert_allclose(values[0, 0], tiny.logits(tiny.read_weights(llama), [5, 6, 8])[1:, 7], atol=1e-5)


@pytest.mark.parametrize(
    ("config", "asked", "dtype"),
    [
        ({"torch_dtype": "bfloat16"}, "auto", "bfloat16"),
        ({"dtype": "float16"}, "auto", "float16"),
        ({}, "auto", "float32"),
        ({}, "bfloat16", "bfloat16"),
        ({"dtype": "bfloat16"}, "float32", "float32"),
    ],
)
def test_an_export_has_the_dtype_that_is_asked_for(tmp_path, config, asked, dtype):
    source = tiny.write_model(tmp_path / "model", "gpt2", **config)
    out = jaxrl_lm.export(jaxrl_lm.load_model(source, mesh=single_device()), tmp_path / "out", dtype=asked)
    assert json.loads((out / "config.json").read_text())["dtype"] == dtype
    exported = tiny.read_weights(out)
    for name, x in tiny.read_weights(source).items():
        np.testing.assert_array_equal(exported[name], x.astype(dtype), strict=True)


def write_bfloat16_model(folder):
    tiny.write_model(folder, "llama", dtype="bfloat16")
    tiny.write_weights(folder, {name: x.astype("bfloat16") for name, x in tiny.read_weights(folder).items()})
    return folder


def dtypes_in(folder):
    return {x.dtype.name for x in tiny.read_weights(folder).values()}


@pytest.mark.parametrize(
    ("stored", "options", "dtype"),
    [
        ("bfloat16", {"compute_dtype": "bfloat16"}, "bfloat16"),
        ("bfloat16", {"compute_dtype": "bfloat16", "lora_rank": 2}, "float32"),
        ("bfloat16", {"compute_dtype": "float32"}, "float32"),
        ("float16", {"compute_dtype": "bfloat16"}, "float32"),
        ("float32", {"compute_dtype": "bfloat16"}, "float32"),
    ],
)
def test_by_default_only_a_model_that_came_and_computes_in_bfloat16_is_rounded(tmp_path, stored, options, dtype):
    source = tiny.write_model(tmp_path / "model", "llama", dtype=stored)
    out = jaxrl_lm.export(jaxrl_lm.load_model(source, mesh=single_device(), **options), tmp_path / "out")
    assert dtypes_in(out) == {dtype} == {json.loads((out / "config.json").read_text())["dtype"]}


@pytest.mark.slow
def test_an_export_lacks_the_changes_that_a_run_in_bfloat16_never_saw(tmp_path, settings_for, one_device):
    """Adam's first step is its rate, 1e-5. From 2^-6 up, bfloat16 numbers are at least 6e-5 apart."""
    base, workdir = write_bfloat16_model(tmp_path / "base"), tmp_path / "run"
    settings = settings_for(model__path=str(base), compute_dtype=None, steps=1, optimizer__learning_rate=1e-5)
    run = jaxrl_lm.train("sft", workdir, settings | {"optimizer.schedule": "constant"})
    name = "model.layers.0.mlp.up_proj.weight"
    start = tiny.read_weights(base)[name]
    is_large = np.abs(start.astype(np.float32)) >= 2**-6
    for folder in (
        workdir / "model",
        jaxrl_lm.export(workdir, tmp_path / "a"),
        jaxrl_lm.export(run.model, tmp_path / "b"),
    ):
        np.testing.assert_array_equal(tiny.read_weights(folder)[name][is_large], start[is_large], strict=True)

    unrounded = tiny.read_weights(jaxrl_lm.export(workdir, tmp_path / "c", dtype="float32"))[name]
    assert np.median(np.abs(unrounded - start.astype(np.float32))) == pytest.approx(1e-5, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [{}, {"export_dtype": "float32"}], ids=["before the key", "with its old default"])
def test_a_run_that_began_with_float32_exports_keeps_them(tmp_path, settings_for, one_device, stored):
    base, workdir = write_bfloat16_model(tmp_path / "base"), tmp_path / "run"
    settings = settings_for(model__path=str(base), compute_dtype=None, steps=1)
    jaxrl_lm.train("sft", workdir, settings)
    record = json.loads((workdir / "config.json").read_text())
    assert record["config"].pop("export_dtype") is None
    record["config"] |= stored
    (workdir / "config.json").write_text(json.dumps(record))
    assert dtypes_in(jaxrl_lm.export(workdir, tmp_path / "out")) == {"float32"}
    jaxrl_lm.train("sft", workdir, settings | {"steps": 2})
    assert dtypes_in(workdir / "model") == {"float32"}


def test_an_export_that_cannot_be_right_is_refused_and_leaves_no_model(llama, tmp_path):
    model, out = jaxrl_lm.load_model(llama, mesh=single_device()), tmp_path / "out"
    with pytest.raises(UserError, match="dtype must be"):
        jaxrl_lm.export(model, out, dtype="int8")
    with pytest.raises(UserError, match="An adapter is always float32"):
        jaxrl_lm.export(model, out, dtype="auto", adapter=True)
    with pytest.raises(UserError, match="too large for float16"):
        jaxrl_lm.export(
            model.with_params(model.params | {"embedding": model.params["embedding"] * 1e6}), out, dtype="float16"
        )
    assert not out.exists()


@pytest.mark.parametrize("adapter", [False, True])
def test_no_failure_of_an_export_loses_the_one_that_it_replaces(critic, tmp_path, adapter):
    check_no_failure_loses_an_export(critic, tmp_path / "out", adapter)


@pytest.mark.slow
def test_a_finished_run_is_exported_again_in_another_dtype_and_never_as_a_mixture(
    tmp_path, settings_for, one_device, monkeypatch
):
    settings, model = settings_for(steps=1, lora__rank=2), tmp_path / "model"
    jaxrl_lm.train("sft", tmp_path, settings)
    exact, move = tiny.read_weights(model), files.move

    def cut_short(path, target):
        if target.name.startswith("model-00002"):
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_export, "_MAX_SHARD_BYTES", 30_000)
        patch.setattr(files, "move", cut_short)
        jaxrl_lm.train("sft", tmp_path, settings | {"export_dtype": "float16"})
    assert not (model / "config.json").exists()

    jaxrl_lm.train("sft", tmp_path, settings | {"export_dtype": "bfloat16"})
    assert [x.name for x in model.glob("model*")] == ["model.safetensors"]
    for name, x in tiny.read_weights(model).items():
        np.testing.assert_array_equal(x, exact[name].astype("bfloat16"), strict=True)
