"""The rewards inside whole runs."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from tests.helpers import COMMAND, SMOLLM2, flags, run, trainer_for, vowels

pytestmark = pytest.mark.usefixtures("one_device")
CHECKER = "jaxrl_lm.answers:correct_number"


def sizes(completion_ids):
    return [len(x) for x in completion_ids]


def test_the_default_reward_needs_numeric_answers_and_yields_to_any_other(settings_for, capsys):
    def reward(answers, **changes):
        rows = [{"question": f"Number {i}?", "answer": x} for i, x in enumerate(answers)]
        return trainer_for("grpo", settings_for(data__path=rows, **changes)).setup.config.reward

    found = reward(["So 2.\n#### 1,002", 7])
    assert (found.fn, found.answer) == (CHECKER, "jaxrl_lm.answers:final_number") and CHECKER in capsys.readouterr().err
    assert reward([1, 2], reward__fn=vowels).fn is vowels and not capsys.readouterr().err
    with pytest.raises(UserError, match="needs a reward"):
        reward(["#### 1", "x + 2"])


@pytest.mark.verify
def test_multipliers_follow_the_logged_terms(settings_for, tmp_path):
    terms = {"reward.terms.size.fn": sizes, "reward.terms.other.fn": vowels}
    settings = settings_for(steps=1, stages__lagrangian__thresholds=[None, 10]) | terms
    [logged] = jaxrl_lm.train("constrained_rlhf", tmp_path, settings).metrics
    logits = [x for name, x in logged.items() if "logit" in name]
    assert logits == pytest.approx([0, 0.1 * 0.25 * (10 - logged["reward/size"])])


@pytest.mark.verify
def test_hapo_remembers_each_row(settings_for):
    seen = {}

    def reward(prompts, completion_ids):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            seen.setdefault(prompt, []).append(len(ids) if ids[0] % 2 else np.inf)
        return [ids[0] % 2 for ids in completion_ids]

    rows = [{"prompt": f"Row {i}"} for i in range(6)]
    changes = {"data__path": rows, "reward__fn": reward, "group_size": 2, "stop_ids": list(range(0, 260, 3))}
    trainer = trainer_for("hapo", settings_for(**changes))
    state = trainer.first_state()
    for _ in range(4):
        state, _ = trainer.step(state)
    expected = [np.nan_to_num(min(seen[row["prompt"]]), posinf=0) for row in rows]
    assert state.memory[""]["hapo"].tolist() == expected and len(set(expected)) > 2


@pytest.mark.verify
@pytest.mark.full_size
def test_grpo_runs_smollm2_on_gsm8k_as_it_is(tmp_path):
    if not (folder := os.environ.get("JAXRL_LM_TEST_DATA")):
        pytest.skip("JAXRL_LM_TEST_DATA is not set")
    settings = {"model.path": SMOLLM2, "data.path": Path(folder, "gsm8k_test.jsonl"), "batch_size": 2, "steps": 2}
    result = run([*COMMAND, "train", "grpo", "--workdir", tmp_path, *flags(settings)])
    logged = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    config = json.loads((tmp_path / "config.json").read_text())["config"]
    print(f"\n{result.stderr}\n{logged}")
    assert CHECKER in result.stderr and "1319 rows read, 1319 kept" in result.stderr
    assert config["data"]["chat"] and config["max_new_tokens"] == 1024
    assert all(x["updates"] == 1 and x["missing_rewards"] == 0 and x["cut_off"] < 0.5 for x in logged)
    assert all(x["unparsed"] < 1 for x in logged) and len(logged) == 2
    assert (tmp_path / "model/model.safetensors").exists()
