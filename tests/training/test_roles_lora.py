"""Training with adapters: one base for all roles, small checkpoints, and exports that are right or refused."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.cli import main
from jaxrl_lm.models import base_params, combine_params
from jaxrl_lm.models._lora import lora_factors
from tests import tiny
from tests.adapters import largest_gap, merged_weights, read_factors, write_adapter
from tests.helpers import flat, pack_groups, roll_out, tiered, trainer_for, vowels, without_timing
from tests.recipes.test_recipes import without_reports  # noqa: F401

LORA = {"lora__rank": 2, "lora__alpha": 6}


def buffers(params):
    return [shard.data.unsafe_buffer_pointer() for x in jax.tree.leaves(params) for shard in x.addressable_shards]


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-7, err_msg=name)


def test_a_run_resumes_and_exports_from_its_full_precision_base_or_not_at_all(
    settings_for, llama, tmp_path, one_device, monkeypatch
):
    base, workdir = shutil.copytree(llama, tmp_path / "base"), tmp_path / "run"
    monkeypatch.chdir(tmp_path)
    settings = settings_for(model__path="base", compute_dtype="bfloat16", checkpoint_every=1, **LORA)
    run = jaxrl_lm.train("dpo", workdir, settings)
    assert run.metrics[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)
    assert run.model.params["layers"]["up"]["kernel"].dtype == jnp.bfloat16
    expected = merged_weights(workdir / "adapter")
    assert_same_weights(tiny.read_weights(workdir / "model"), expected)
    assert np.abs(flat(expected) - flat(tiny.read_weights(base))).max() > 1e-3
    assert sorted(x.name for x in (workdir / "checkpoints/2").glob("params_*")) == ["params_policy"]
    stored = ocp.PyTreeCheckpointer().metadata(workdir / "checkpoints/2/params_policy").item_metadata.tree
    numbers = sum(np.prod(x.shape) for x in jax.tree.leaves(stored))
    assert numbers == sum(x.size for x in read_factors(workdir / "adapter").values())

    shutil.rmtree(workdir / "checkpoints/2")
    resumed = jaxrl_lm.train("dpo", workdir, settings)
    assert without_timing(resumed.metrics) == without_timing(run.metrics)
    np.testing.assert_array_equal(flat(resumed.model.params), flat(run.model.params))
    with pytest.raises(UserError, match=r"lora\.alpha was 6 and is now 2"):
        jaxrl_lm.train("dpo", workdir, settings | {"lora.alpha": 2})

    monkeypatch.chdir(workdir)
    assert main(["export", str(workdir), "--adapter", "--step=1", f"--out={tmp_path / 'first'}"]) == 0
    first = tiny.read_weights(jaxrl_lm.export(workdir, tmp_path / "first_merged", step=1))
    assert_same_weights(first, merged_weights(tmp_path / "first"))
    assert np.abs(flat(first) - flat(expected)).max() > 1e-4
    assert_same_weights(tiny.read_weights(jaxrl_lm.export(run.model, tmp_path / "held")), expected)
    assert_same_weights(merged_weights(jaxrl_lm.export(run.model, tmp_path / "held_adapter", adapter=True)), expected)
    edited = run.model.with_params(run.model.params | {"embedding": 0 * run.model.params["embedding"]})
    assert not tiny.read_weights(jaxrl_lm.export(edited, tmp_path / "edited"))["model.embed_tokens.weight"].any()
    with pytest.raises(UserError, match="no adapter to export"):
        jaxrl_lm.export(edited, tmp_path / "no", adapter=True)

    weights = tiny.read_weights(base)
    weights["model.norm.weight"][3] += 1e-6
    tiny.write_weights(base, weights)
    monkeypatch.setattr("jaxrl_lm.models.fingerprint_weights", lambda _: None)  # As if it missed that.
    for source, adapter in [(workdir, False), (workdir, True), (run.model, False)]:
        with pytest.raises(UserError, match="not those on which the adapter was trained"):
            jaxrl_lm.export(source, tmp_path / "no", adapter=adapter)
    with pytest.raises(UserError, match="not those on which the adapter was trained"):
        jaxrl_lm.load_model(workdir / "adapter")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="the base model of policy, has changed"):
        jaxrl_lm.train("dpo", workdir, settings)
    shutil.rmtree(base)
    with pytest.raises(UserError, match="Put it back"):
        jaxrl_lm.export(workdir, tmp_path / "no")
    assert not (tmp_path / "no").exists()
    assert_same_weights(
        read_factors(jaxrl_lm.export(workdir, tmp_path / "alone", adapter=True)), read_factors(workdir / "adapter")
    )


def test_all_roles_hold_one_base_which_a_program_takes_once(settings_for, llama, tmp_path):
    adapter = write_adapter(tmp_path, llama, ["v_proj"])
    changes = {"data__path": tiny.SCORED, "compute_dtype": "bfloat16", "roles__ref__path": adapter}
    trainer = trainer_for("oreo", settings_for(mesh__tensor=2, **changes, **LORA))
    state = trainer.first_state()
    assert set(state.params) == {"policy", "ref", "critic"}
    assert len({tuple(buffers(base_params(x))) for x in state.params.values()}) == 1
    up = state.params["policy"]["layers"]["up"]
    assert [up[x].addressable_shards[0].data.shape for x in ("lora_a", "lora_b")] == [(2, 8, 2), (2, 2, 24)]
    trained = flat([lora_factors(state.params["policy"]), lora_factors(state.params["critic"])]).size + tiny.WIDTH + 1
    assert sum(x.size for x in jax.tree.leaves(state.optimizer) if x.dtype == jnp.float32) == 2 * trained

    batch = pack_groups(trainer, [x.group for x in trainer.setup.data.train[:4]])[0].microbatches[0]
    taken = jax.tree.leaves(
        trainer.learners[""].accumulator.jitted_forward.lower(trainer.abstract_state.params, batch, 0).in_avals
    )
    assert sum(x.shape == (tiny.LAYERS, tiny.MLP, tiny.WIDTH) for x in taken) == 1


def test_the_state_of_a_large_model_is_built_from_its_config_alone(settings_for, llama, tmp_path):
    """Llama-3.1-8B's sizes. An adapter of rank 16 has 16 * 32 * (2 * 8192 + 2 * 5120 + 3 * 18432) parameters."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | sizes))
    changes = {"compute_dtype": "bfloat16", "lora__rank": 16, "lora__targets": "all-linear"}
    trainer = trainer_for("dpo", settings_for(model__path=tiny.write_tokenizer(tmp_path), **changes))

    def size(state):
        distinct = {id(x): x for x in jax.tree.leaves((state.params, state.optimizer)) if x.ndim}
        return sum(x.size * x.dtype.itemsize for x in distinct.values())

    in_float32 = 128256 * 4096 + 65 * 4096  # The embedding and the norms.
    assert size(trainer.without_bases(trainer.abstract_state)) == 12 * 41_943_040
    assert size(trainer.abstract_state) == 12 * 41_943_040 + 2 * (8_030_261_248 + in_float32)


def test_adapters_begin_alike_on_any_mesh(settings_for, request):
    def first(**changes):
        return flat(trainer_for("sft", settings_for(**changes, **LORA)).setup.roles["policy"].load(3))

    split = first(mesh__tensor=2)
    request.getfixturevalue("one_device")
    np.testing.assert_array_equal(first(), split)
    assert split.max() == pytest.approx(tiny.WIDTH**-0.5, rel=0.02)


@pytest.mark.parametrize("case", tiered(["float32", "bfloat16", "merged"], slow=["bfloat16"]))
def test_the_reference_includes_the_adapter_from_which_a_run_starts(settings_for, gpt2, tmp_path, one_device, case):
    adapter = write_adapter(tmp_path / "start", gpt2, ["c_attn", "c_fc"])
    changes = {"lora__rank": 2, "compute_dtype": case} if case != "merged" else {}
    trainer = trainer_for("dpo", settings_for(model__path=adapter, **changes))
    state, packed = trainer.first_state(), pack_groups(trainer, [x.group for x in trainer.setup.data.train[:4]])
    first = trainer.learners[""].read(state.params, packed, {"logp", "ref_logp"}, 0)
    np.testing.assert_array_equal(first["logp"], first["ref_logp"])
    state, logged = trainer.step(state)
    assert logged["loss"] == pytest.approx(np.log(2), abs=1e-6)
    reference = trainer.setup.roles["ref"].model.with_params(state.params["ref"])
    scores = jaxrl_lm.score(tiny.PAIRS[:2], reference)
    assert largest_gap(scores, merged_weights(adapter)) < (0.03 if case == "bfloat16" else 1e-5)
    assert largest_gap(scores, tiny.read_weights(gpt2)) > 0.2
    assert trainer.step(state)[1]["loss"] != logged["loss"]


@pytest.mark.parametrize("case", tiered(["float32", "sharded", "bfloat16"], slow=["float32"]))
def test_the_sampler_agrees_with_rescoring_after_a_large_update(settings_for, llama, request, case):
    if case != "sharded":
        request.getfixturevalue("one_device")
    changes = {"reward__fn": vowels, "group_size": 2, "optimizer__learning_rate": 0.05, **LORA}
    changes |= {"sharded": {"mesh__tensor": 2}, "bfloat16": {"compute_dtype": "bfloat16"}}.get(case, {})
    trainer = trainer_for("grpo", settings_for(**changes))
    state = trainer.first_state()
    before = buffers(base_params(state.params["policy"]))
    params = trainer.step(state)[0].params
    assert buffers(base_params(params["policy"])) == before
    rollout = roll_out(trainer.setup, trainer.setup.data.train[:4], params)
    rescored = trainer.learners[""].read(params, pack_groups(trainer, rollout.groups), {"logp"}, 0)["logp"]
    np.testing.assert_allclose(rollout.arrays["sampler_logp"], rescored, atol=0.03 if case == "bfloat16" else 1e-5)
    group = rollout.groups[0]
    stale = tiny.logp(tiny.read_weights(llama), group.prompt, group.trajectories[0].tokens)
    assert np.abs(stale - rescored[0, 0, : len(stale)]).max() > 0.3


@pytest.mark.verify
def test_an_update_that_bfloat16_weights_would_lose_reaches_the_sampler(settings_for, llama, tmp_path, one_device):
    base = shutil.copytree(llama, tmp_path / "base")
    tiny.write_weights(
        base, {k: np.where(x > 0, 0.125, -0.125).astype("f") for k, x in tiny.read_weights(base).items()}
    )
    adapter = write_adapter(tmp_path / "adapter", base, ["down_proj"], lora_alpha=0.004)
    assert np.array_equal(flat(merged_weights(adapter)).astype(jnp.bfloat16), flat(tiny.read_weights(base)))
    changes = {"reward__fn": vowels, "compute_dtype": "bfloat16", "lora__rank": 2}
    trainer = trainer_for("grpo", settings_for(model__path=adapter, **changes))
    policy = trainer.first_state().params["policy"]
    off = combine_params(policy, jax.tree.map(jnp.zeros_like, lora_factors(policy)))
    draws = [roll_out(trainer.setup, trainer.setup.data.train[:4], {"policy": x}) for x in (policy, off)]
    assert not np.array_equal(*(x.arrays["sampler_logp"] for x in draws))


@pytest.mark.slow
def test_a_target_averages_the_adapter_and_heads_of_its_critic(settings_for, one_device):
    changes = {"data__path": tiny.SCORED, "roles__target__follow_rate": 0.25, "lora__targets": "v_proj, up_proj"}
    changes["stages__value_start__fn"] = None  # It would move both heads at once.
    trainer = trainer_for("ilql", settings_for(**changes, **LORA))
    state = trainer.first_state()
    assert set(lora_factors(state.params["target"])["layers"]) == {"value", "up"}

    def moving(params):
        return flat([lora_factors(params), params["heads"]["q"]])

    start, before = moving(state.params["critic"]), buffers(base_params(state.params["critic"]))
    params = trainer.step(state)[0].params
    assert np.abs(moving(params["critic"]) - start).max() > 5e-6
    np.testing.assert_allclose(moving(params["target"]), 0.75 * start + 0.25 * moving(params["critic"]), atol=3e-8)
    assert all(buffers(base_params(x)) == before for x in params.values())


@pytest.mark.verify
def test_evaluations_use_the_starting_adapter_as_reference(settings_for, llama, tmp_path, one_device):
    adapter = write_adapter(tmp_path / "start", llama, ["v_proj", "up_proj"])
    changes = {"model__path": adapter, "lora__rank": 2, "eval__samples": 1, "eval__holdout": 2}
    run = jaxrl_lm.train("sft", tmp_path / "run", settings_for(optimizer__learning_rate=0.02, **changes))
    first, last = (x["samples"][0] for x in run.evaluations)
    assert not np.any(first["given"][0]["credit"])
    row = [x for x in tiny.PAIRS if x["prompt"] == last["prompt"]]
    expected = jaxrl_lm.score(row, tmp_path / "run/model", adapter, beta=1.0)[0]["credit"]
    np.testing.assert_allclose(last["given"][0]["credit"], expected, atol=1e-5)
    assert np.abs(expected).max() > 0.05

    from_run = jaxrl_lm.evaluate(row, run=tmp_path / "run", samples=2)
    merged = jaxrl_lm.evaluate(row, tmp_path / "run/model", adapter, samples=2, max_new_tokens=6)
    kl = merged.metrics["kl"]["mean"]
    assert from_run.metrics["kl"]["mean"] == pytest.approx(kl, abs=1e-4) and abs(kl) > 1e-3


@pytest.mark.verify
def test_the_reference_cache_tells_adapters_apart(settings_for, llama, tmp_path, one_device):
    def first_loss(name, cache, **changes):
        reference = write_adapter(tmp_path / f"{name}-ref", llama, ["v_proj"], **changes)
        settings = settings_for(roles__ref__path=reference, reference_cache=cache, steps=1, **LORA)
        return jaxrl_lm.train("dpo", tmp_path / name, settings).metrics[0]["loss"]

    cache = str(tmp_path / "cache")
    losses = [first_loss("a", cache), first_loss("b", cache, lora_alpha=12), first_loss("c", cache, seed=1)]
    assert len(set(losses)) == 3 and first_loss("d", "off", lora_alpha=12) == losses[1]


def test_mistakes_are_named(settings_for, llama, critic, tmp_path, one_device):
    adapter = write_adapter(tmp_path, llama, ["v_proj"])
    for changes, message in [
        ({"lora__alpha": 4}, "lora.alpha is set, but would have no effect"),
        ({"lora__rank": 0}, "lora.rank must be a whole number"),
        ({"lora__targets": ["qproj"], **LORA}, "Did you mean q_proj"),
        ({"model__path": adapter, "lora__rank": 4}, "has lora.rank=2, lora.alpha=6 and lora.targets=self_attn.v_proj"),
        ({"roles__ref__path": critic, "roles__ref__copy_every": 2, **LORA}, "both need the same base"),
    ]:
        with pytest.raises(UserError, match=message):
            trainer_for("dpo", settings_for(**changes))


@pytest.mark.verify
def test_a_run_from_before_these_keys_resumes_and_exports(settings_for, tmp_path, one_device):
    jaxrl_lm.train("sft", tmp_path, settings_for(steps=1))
    record = json.loads((tmp_path / "config.json").read_text())
    del record["lora"], record["config"]["lora"]
    (tmp_path / "config.json").write_text(json.dumps(record))
    exported = tiny.read_weights(jaxrl_lm.export(tmp_path, tmp_path / "out"))
    assert_same_weights(exported, tiny.read_weights(tmp_path / "model"))
    with pytest.raises(UserError, match="no adapter to export"):
        jaxrl_lm.export(tmp_path, tmp_path / "no", adapter=True)
    with pytest.raises(UserError, match=r"lora\.rank was None and is now 2"):
        jaxrl_lm.train("sft", tmp_path, settings_for(**LORA))
    assert len(jaxrl_lm.train("sft", tmp_path, settings_for()).metrics) == 2
