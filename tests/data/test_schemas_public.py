"""Public data sets as they are published. The expected rows are put together here from the raw JSON."""

import json
import os
from pathlib import Path

import pytest

import jaxrl_lm
from tests import tiny
from tests.helpers import SMOLLM2, trainer_for

pytestmark = pytest.mark.skipif("JAXRL_LM_TEST_DATA" not in os.environ, reason="needs a folder of public data")


def joined(row):
    return [row["prompt"] + response for response in row["responses"]]


def pair(raw):
    return [raw["chosen"], raw["rejected"]]


def sharegpt(raw):
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    return [[{"role": roles[x["from"]], "content": x["value"]} for x in [*raw["conversations"], y]] for y in pair(raw)]


def solved(raw):
    return [raw["question"] + raw["answer"]]


def solutions(raw):
    found = [raw[key] for key in sorted(raw) if key[0].isdigit()]
    return [raw["question"] + x["solution"] for x in sorted(found, key=lambda x: not x["is_correct"])]


# For each file: its whole texts, how many rows have identical responses, and a recipe for it.
FILES = {
    "gsm8k_model_solutions": (solutions, 0, "copg"),
    "gsm8k_test": (solved, 0, "sft"),
    "gsm8k_train_first4000": (solved, 0, "sft"),
    "hh_helpful_base_test": (pair, 0, "dpo"),
    "kto_unpaired": (lambda raw: [raw["messages"]], 0, "kto"),
    "sharegpt_pairs": (sharegpt, 0, "dpo"),
    "ultrafeedback_binarized_h4_layout": (pair, 0, "dpo"),
    "ultrafeedback_binarized_messages": (pair, 2, "dpo"),
}
AUGMENTED = [(name, "reward_augmented_dpo") for name in FILES if name.startswith("ultrafeedback")]


def load(name):
    path = Path(os.environ["JAXRL_LM_TEST_DATA"], f"{name}.jsonl")
    return path, [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_inspect_keeps_every_character_of_every_row(name, capsys):
    (path, raw), (whole, identical, _) = load(name), FILES[name]
    kept = [x for x in raw if "chosen" not in x or x["chosen"] != x["rejected"]]
    rows = jaxrl_lm.inspect(path)
    assert list(map(joined, rows)) == list(map(whole, kept))
    assert [x.get("label") for x in rows] == [x.get("label") for x in kept]
    assert f"{len(raw)} rows read, {len(raw) - identical} kept, {identical} dropped" in capsys.readouterr().err
    for response in (x for row in rows for x in row["responses"]):
        assert "\n\nHuman:" not in response if isinstance(response, str) else len(response) == 1


@pytest.mark.parametrize(
    "whole", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.verify)]
)
@pytest.mark.parametrize(("name", "recipe"), [*((x, FILES[x][2]) for x in FILES), *AUGMENTED])
def test_training_accounts_for_every_row(name, recipe, whole, settings_for, one_device, tmp_path):
    path, raw = load(name)
    # Its tokens are bytes, and a conversation that does not fit is dropped.
    model = tiny.write_model(tmp_path / "model", "llama", max_position_embeddings=512)
    settings = settings_for(data__path=path, model__path=str(model))
    data = trainer_for(recipe, settings).setup.data
    kept, truncated = {x.row.number for x in data.train}, {x.row.number for x in data.train if x.truncated}
    assert f"{len(raw)} rows read, {len(kept)} kept, {len(raw) - len(kept)} dropped" in data.summary
    assert sum(int(x.split()[0]) for x in data.summary.splitlines() if " dropped: " in x) == len(raw) - len(kept)
    assert f" dropped, {len(truncated)} truncated" in data.summary
    assert data.columns == ({"label": ()} if "label" in raw[0] else {})
    if recipe == "reward_augmented_dpo":
        assert len(data.train) == 2 * len(kept)
        for row in (example.row for example in data.train):
            given = raw[row.number - 1]
            [score] = [given[f"score_{x}"] for x in ("chosen", "rejected") if given[x][-1:] == row.responses[0]]
            assert row.prompt[-1]["content"].endswith(f"Target score: {score:g}\n")
    if whole:
        metrics = jaxrl_lm.train(recipe, tmp_path / "run", settings).metrics
        assert [x["updates"] for x in metrics] == [1, 1]


@pytest.mark.verify
@pytest.mark.parametrize(("batch_size", "least"), [(8, 0.75), (32, 0.9), (256, 0.9)])
def test_rows_of_hh_are_well_filled(batch_size, least, one_device):
    path = Path(os.environ["JAXRL_LM_TEST_DATA"], "hh_helpful_base_test.jsonl")
    setup = trainer_for("dpo", {"model.path": SMOLLM2, "data.path": str(path), "batch_size": batch_size}).setup
    starts, shape = range(0, len(setup.data.train) - batch_size, batch_size), setup.rollouts.spec.shape
    steps = [setup.pack([x.group for x in setup.data.draw(i)[0]], shape)[0] for i in starts]
    fill = sum(x.tokens for x in steps) / sum(bucket.tokens for x in steps for bucket in x.buckets)
    print(batch_size, setup.buckets, fill)
    assert fill > least
