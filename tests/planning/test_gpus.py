"""Runs that XLA compiles for GPUs that are not there."""

import json
import re

import pytest

from jaxrl_lm.accelerators import CARDS
from jaxrl_lm.planning._compiler import find_collectives
from tests.helpers import ROOT
from tests.mixtures import QWEN_30B
from tests.planning.command import needs_cuda, plan
from tests.planning.test_scale import LAYERS, LLAMA, LLAMA_8B, LLAMA_70B, MLP, QWEN_9B, SMALL, VOCAB, WIDTH, model_in

QWEN_8B = LLAMA_8B | {"intermediate_size": 12288, "vocab_size": 151936, "num_hidden_layers": 36, "head_dim": 128}
QWEN_8B |= {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_theta": 1e6, "tie_word_embeddings": False}
MODELS = {"Qwen3-8B": QWEN_8B, "Llama-3.1-8B": LLAMA | LLAMA_8B, "Llama-3.1-70B": LLAMA | LLAMA_70B}
MODELS |= {"Qwen3-30B-A3B": QWEN_30B, "Qwen3.5-9B": QWEN_9B}
MANUAL = (ROOT / "docs/planning.md").read_text(encoding="utf-8")
TABLE = [[x.strip() for x in line.split("|")[1:-1]] for line in MANUAL.splitlines() if "| h100-" in line]


def fields_in_the_manual():
    table = MANUAL[MANUAL.index("| Field |") :].partition("\n\n")[0]
    return {name for line in table.splitlines() for name in re.findall(r"`(\w+)`", line.split("|")[1])}


@pytest.mark.slow
@pytest.mark.cuda
@needs_cuda
def test_a_small_run_compiles_for_eight_h100s_and_gathers_weights_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    settings = model_in(tmp_path, SMALL) | {"max_length": 512, "max_new_tokens": 256, "loss.beta": 0.0}
    result, texts = plan(tmp_path, "grpo", "h100-8", settings)
    assert result.keys() == fields_in_the_manual()
    assert result["fits"] and result["attention"] == "triton" and "triton" in texts["gradient"]
    assert result["hbm_limit_gib"] == pytest.approx(79.11 / 2, abs=0.01) and 0 < result["hbm_gib"] < 4
    assert result["mesh"] == {"data": 1, "fsdp": 8, "tensor": 1} and result["step"]["slots"]["policy"] > 0

    gathers = [x for x in find_collectives(texts["gradient"]) if x.kind == "all-gather"]
    assert not [x for x in gathers if re.search(rf"f32\[[^]]*({MLP}|{VOCAB})", x.shape)]
    layers = LAYERS * WIDTH * (3 * MLP + 2 * (16 + 4) * 128)
    assert sum(x.size * x.runs for x in gathers) == pytest.approx(2 * (2 * layers + VOCAB * WIDTH), rel=0.02)


@pytest.mark.verify
@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("name", ["a100-40gb-2", "a100-80gb-1", "h200-16", "b200-4"])
def test_every_other_card_compiles(name, tmp_path):
    result, _ = plan(tmp_path, "dpo", name, model_in(tmp_path, SMALL) | {"max_length": 256})
    assert result["fits"] and result["gpu"] == name and result["attention"] == "triton"
    assert result["hbm_limit_gib"] == pytest.approx(0.9 * CARDS[name.rpartition("-")[0]].memory / 2**30)


@pytest.mark.verify
@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("row", TABLE, ids=[f"{i}-{row[0]}-{row[1]}" for i, row in enumerate(TABLE, 1)])
def test_each_run_of_the_table_fits_with_default_settings(row, tmp_path):
    model, recipe, gpus, given, *listed = row
    (tmp_path / "config.json").write_text(json.dumps(MODELS[model]))
    settings = {"model.path": tmp_path} | dict(re.findall(r"`([\w.]+)=(\d+)`", given))
    result, _ = plan(tmp_path, recipe, gpus, settings)
    [(name, engine)], chosen = result["engines"].items(), result["settings"]
    sizes = [
        f"{chosen['mesh.fsdp']} x {chosen['mesh.tensor']}",
        f"{chosen['microbatch.rows'] * chosen['microbatch.length']:,}",
        f"{engine['tensor']}",
        f"{result['step']['slots'][name]}",
    ]
    sampling = [x["hbm_gib"] for x in result["programs"] if x["name"].endswith(name)]
    peaks = [max(sampling), max(x["hbm_gib"] for x in result["programs"] if not x["name"].endswith(name))]
    print("|", " | ".join([*row[:4], *sizes, *(f"{x:.1f}" for x in peaks)]), "|")
    assert result["fits"] and result["attention"] == "triton" and sizes == listed[:4]
    [tick] = (x for x in result["programs"] if x["name"] == f"sample {name}")
    gathers = tick["collectives"].get("all-gather")
    assert not gathers or gathers["gib"] < engine["weights_gib"] / 4  # It sends no weights.
    assert peaks == pytest.approx(list(map(float, listed[4:])), rel=0.05)
