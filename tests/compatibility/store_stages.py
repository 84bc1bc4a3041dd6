"""Stores a small run with numbered stages and `loss.terms`. Run it with the release whose run is to be kept.

`python tests/compatibility/store_stages.py N tests/compatibility/stages-vN.tar.gz`, with that release on PYTHONPATH.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import jaxrl_lm
from tests import tiny
from tests.compatibility.store_run import _anonymous

STORED_STEPS, STEPS = 2, 4
TASK = """
import jax

import jaxrl_lm


def noisy(reward, mask, key, *, order=1):
    return reward**order + mask * jax.random.normal(key, mask.shape)


def tracked(reward, state=0.0):
    return reward, state + reward.sum()


def lengths(mask):
    return mask.sum(-1, keepdims=True) / 4


def noise(mask, key):
    return jax.random.uniform(key, mask.shape)


def weighted(logp, hidden, action, mask):
    return -jaxrl_lm.mdp.token_mean(logp * hidden * action, mask)


async def given(row, lm):
    group = [lm.episode(row.prompt, text).replace(reward=reward) for text, reward in ((" a", 1.0), (" no", 0.0))]
    return [group, [x.replace(stream="other") for x in group]]


def get_config():
    config = jaxrl_lm.get_config("reinforce_plus_plus")
    config.rollout.fn = given
    config.stages.reward_3.fn = "jaxrl_lm.rewards:adaptive_kl"
    del config.stages.advantage_1
    config.stages.reward_2 = {"fn": noisy, "order": 3}
    config.stages.unread = {"fn": tracked}
    config.streams.other = {"recipe": "rloo", "loss": {"terms": {"own": {"fn": "jaxrl_lm.losses:rloo", "weight": 2}}}}
    return config
"""
COMMON = {"model.path": "start", "data.path": "rows.jsonl", "batch_size": 2, "compute_dtype": "float32"}
COMMON |= {"max_new_tokens": 6, "optimizer.learning_rate": 1e-2, "keep_checkpoints": 1, "eval.samples": 0}
COMMON |= {"logging.tensorboard": False}
# By format version, a recipe and its overrides. Only format 1 allowed the name `hidden`, and only format 2 had streams.
COMMANDS = {
    1: (
        "rloo",
        {
            "source": "data",
            "group_size": None,
            "stages.reward_1.fn": "jaxrl_lm.rewards:running_normalize",
            "stages.reward_2.fn": "task.py:noisy",
            "stages.reward_3.fn": "jaxrl_lm.rewards:adaptive_kl",
            "stages.reward_3.target": 0.01,
            "stages.hidden.fn": "task.py:lengths",
            "stages.action.fn": "task.py:noise",
            "loss.terms.policy.fn": "jaxrl_lm.losses:rloo",
            "loss.terms.own.fn": "task.py:weighted",
            "loss.terms.own.weight": 0.5,
        },
    ),
    2: ("task.py", {"group_size": 2, "streams.other.stages.reward_3.beta": 0.5}),
}


def _main(version, archive):
    tiny.WIDTH, tiny.MLP, tiny.LAYERS, tiny.HEADS, tiny.KV_HEADS = 4, 8, 1, 1, 1
    recipe, overrides = COMMANDS[version]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny.write_model(Path("start"), "llama")
        tiny.write_jsonl("rows.jsonl", tiny.SCORED)
        Path("task.py").write_text(TASK)
        stored = jaxrl_lm.train(recipe, "run", COMMON | overrides | {"steps": STORED_STEPS})
        unbroken = jaxrl_lm.train(recipe, "unbroken", COMMON | overrides | {"steps": STEPS})
        Path("run/report.html").unlink()  # It is larger than all the rest.
        [scored] = jaxrl_lm.score([{"prompt": "Hi", "completion": " there"}], stored.model)
        Path("expected.json").write_text(json.dumps({"unbroken": unbroken.metrics, "logp": scored["logp"]}))
        with tarfile.open(archive, "w:gz") as file:
            for name in ("start", "rows.jsonl", "task.py", "run", "expected.json"):
                file.add(name, filter=_anonymous)


if __name__ == "__main__":
    _main(int(sys.argv[1]), Path(sys.argv[2]).resolve())
