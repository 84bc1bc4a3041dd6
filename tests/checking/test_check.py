"""`jaxrl-lm check` passes on sound devices, and catches a broken kernel, sampler or gradient."""

import json

import jax
import jax.numpy as jnp
import pytest

import jaxrl_lm
from jaxrl_lm import checking
from jaxrl_lm.checking import _compare_kernels, as_text
from jaxrl_lm.cli import main
from jaxrl_lm.models import _decoder
from jaxrl_lm.runtime import _attention
from jaxrl_lm.runtime._kernels import Triton
from jaxrl_lm.sampling import Engine
from jaxrl_lm.sampling._attention import Paged
from tests.checking import faults
from tests.helpers import single_device
from tests.hosts.cluster import Cluster


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    """Runs a small check on so many devices. Gives its result and the names of what failed."""
    faults.shrink_check(monkeypatch)
    monkeypatch.setenv("JAXRL_LM_CACHE", str(tmp_path))
    devices = jax.devices()

    def run(count=1):
        monkeypatch.setattr(jax, "devices", lambda *_: devices[:count])
        status, output = main(["check", "--json"]), capsys.readouterr()
        result = json.loads(output.out)
        failed = [x["name"] for x in result["comparisons"] if not x["ok"]]
        assert status == bool(failed) == (not result["ok"]) and all(name in output.err for name in failed)
        return result, failed

    return run


@pytest.fixture
def traced_afresh():
    jax.clear_caches()
    yield
    jax.clear_caches()
    _attention._passes.cache_clear()


@pytest.mark.slow
def test_sound_devices_pass_and_the_rates_follow_from_the_shape(check):
    result, failed = check(2)
    assert not failed and len(result["comparisons"]) == 5 and all(x["error"] > 0 for x in result["comparisons"])
    training, decoding, peak = result["training"], result["decoding"], result["peak"]
    assert (training["tokens"], decoding["tokens"]) == (2 * (21 + 13 + 8 * 24), 16 * 24)

    layers, unembedding = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128), 64 * 512
    pairs = sum(sum(range(1, n + 1)) + 4 * sum(range(n + 1, n + 25)) for n in (21, 13))
    flops = 6 * (226 * layers + 192 * unembedding) + 12 * 2 * 64 * pairs  # On each device.
    assert training["mfu"] == pytest.approx(flops / training["seconds"] / peak["flops_per_second"])
    read = 24 * 2 * (layers + unembedding + (21 + 13 + 8 * 12) * 2 * 2 * 32)
    assert decoding["bandwidth_share"] == pytest.approx(read / decoding["seconds"] / peak["bytes_per_second"])
    assert "measured here" in as_text(result) and "FAILED" not in as_text(result)


@pytest.mark.verify
def test_a_model_takes_a_kernel_that_passes(check, monkeypatch, traced_afresh):
    faults.use_kernel(monkeypatch, Triton)
    result, failed = check()
    assert not failed and result["attention"] == "triton"


@pytest.mark.verify
def test_a_kernel_that_does_not_compile_is_caught(check, monkeypatch, traced_afresh):
    faults.use_kernel(monkeypatch, faults.DoesNotCompile)
    result, [name] = check()
    assert name.startswith("attention") and "Error" in result["comparisons"][0]["note"]
    assert result["attention"] == "blockwise"


@pytest.mark.verify
def test_the_decoding_kernel_is_compared_too(monkeypatch, tmp_path):
    class ForgetsTheWindow(Paged):
        def __call__(self, query, pages, table, oldest, softcap):
            return super().__call__(query, pages, table, 0 * oldest, softcap)

    def verdicts(kind):
        monkeypatch.setattr(checking, "choose_paged_kernel", lambda _, dtype, __: dtype == jnp.bfloat16 and kind(True))
        return [x["ok"] for x in _compare_kernels(single_device(), 256) if "paged" in x["name"]]

    faults.shrink_check(monkeypatch)
    monkeypatch.setenv("JAXRL_LM_CACHE", str(tmp_path))
    assert (verdicts(Paged), verdicts(ForgetsTheWindow)) == ([True], [False])


@pytest.mark.verify
@pytest.mark.parametrize("fault", ["loses the first token", "draws from the likeliest"])
def test_a_broken_sampler_is_caught(fault, check, monkeypatch):
    submit = Engine.submit

    def changed(engine, ticket, request):
        changes = {"context": request.context[1:]} if fault == "loses the first token" else {"top_k": 20}
        submit(engine, ticket, type(request)(**vars(request) | changes))

    monkeypatch.setattr(Engine, "submit", changed)
    assert check()[1] == ["sampler: log-probabilities", *["sampler: draws"] * (fault != "loses the first token")]


@pytest.mark.verify
@pytest.mark.parametrize("dtypes", [["bfloat16"], ["bfloat16", "float32"]], ids=" and ".join)
def test_a_broken_backward_pass_is_caught(dtypes, check, monkeypatch, traced_afresh):
    """The logits keep their values, and pass back too little. If both paths do so, they agree with each other."""
    einsum = _decoder.einsum

    def leaky(equation, hidden, matrix, dtype):
        if jnp.dtype(dtype).name in dtypes:
            matrix = 0.75 * matrix + jax.lax.stop_gradient(matrix - 0.75 * matrix)
        return einsum(equation, hidden, matrix, dtype)

    monkeypatch.setattr(_decoder, "einsum", leaky)
    assert check()[1] == [f"gradient: {dtypes[-1]}"]


@pytest.mark.verify
def test_a_kernel_that_is_wrong_on_one_host_is_caught_and_avoided_on_all():
    cluster = Cluster(["call", "checked"], devices=1)
    assert cluster.wait() == [1, 1], cluster.outputs
    result, other = [json.loads(x) for output in cluster.outputs for x in output.splitlines() if x.startswith("{")]
    assert (result["comparisons"], result["attention"]) == (other["comparisons"], other["attention"])
    assert [x["note"] for x in result["comparisons"] if not x["ok"]] == ["worst on host 1"]
    assert (result["hosts"], result["attention"]) == (2, "blockwise") and "on host 1, it differs" in cluster.outputs[0]


def test_training_does_not_start_after_a_failed_check(monkeypatch, tmp_path, capsys):
    failed = {"ok": False, "comparisons": [{"name": "sampler: draws", "ok": False}]}
    monkeypatch.setattr("jaxrl_lm.api._train.run_check", lambda: failed)
    monkeypatch.setattr("jaxrl_lm.checking.as_text", str)
    assert main(["train", "dpo", "--workdir", str(tmp_path / "run"), "--check-first"]) == 1
    assert checking.failures(failed) in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_shape_follows_from_the_memory(monkeypatch):
    monkeypatch.setattr(checking, "on_cpu", lambda _: False)

    def shape(devices, gib):
        mesh = jaxrl_lm.make_mesh(devices=jax.devices()[:devices])
        return checking._choose_shape(mesh, checking._ON_AN_ACCELERATOR, gib * 2**30)

    assert [shape(8, 71), shape(1, 71), shape(1, 8)] == ["Qwen3-8B", "Qwen3-1.7B", "SmolLM2-135M"]
