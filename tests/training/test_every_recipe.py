"""Every recipe improves its own objective on the tiny task of test_recipes.py, and resumes exactly."""

import shutil

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import answers, search
from jaxrl_lm.recipes import _bellman, _names
from jaxrl_lm.recipes._preferences import OFFLINE
from tests.helpers import flat, without_timing
from tests.training.test_recipes import PROMPTS, TEACHERS, needs, pairs, rows, share, share_of_b, without_reports  # noqa: F401

BETA = 0.1
GUIDES = {
    "ilql": search.ILQL(),
    "monte_carlo_returns": search.ILQL(),
    "vas": search.VAS(eta=8, top_k=4),
    "success_critic": search.VAS(eta=2, top_k=4),
}
LISTS = ("lipo", "multi_preference", "curry_dpo")
PLAYED = ("loop", "empg", "poad", "archer", "refuel", "tool_use", "otc")
RANKERS = ("reward_model", "preference_model", "process_reward_model", "reward_augmented_dpo")
QUIET = {"compute_dtype": "float32", "eval.samples": 0, "logging.progress": False, "logging.tensorboard": False}
QUIET |= {"batch_size": 16, "max_new_tokens": 4, "steps": 80}


class Letters:
    """The task in two turns. If it `may_end`, each turn that begins with d is a call that asks for one more."""

    def __init__(self, *, may_end=False):
        self.may_end, self.turns = may_end, 0

    def reset(self, *, seed, options):
        return PROMPTS[seed % 2], {}

    def step(self, action):
        self.turns += 1
        if self.may_end:
            return "y", float(action[:1] != "d"), action[:1] != "d", False, {}
        return "y", share([action])[0], self.turns == 2, False, {}


def tool_reward(completions):
    """ToolRL's reward, where the first letter names the tool and the others are its argument."""
    call = '<think>.</think><tool_call>{{"name": "{}", "parameters": {{"x": "{}"}}}}</tool_call>'
    return answers.toolrl([call.format(x[:1], x[1:2]) for x in completions], [call.format("a", "b")] * len(completions))


@pytest.fixture(scope="module")
def models(llama, tmp_path_factory):
    """A start that writes any three letters, one that favours a, one that avoids it, and two critics of the start."""
    folder, first = tmp_path_factory.mktemp("letters"), jax.devices()[:1]
    settings = QUIET | {"optimizer.learning_rate": 5e-3, "optimizer.schedule": "cosine"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax.devices", lambda *_: first)
        for name, weights in {"start": (1, 1, 1, 1), "teacher": (3, 1, 1, 1), "swapped": (1, 2, 2, 2)}.items():
            start = llama if name == "start" else folder / "start/model"
            changes = {"model.path": start, "data.path": rows(2000, weights, 1), "steps": 120}
            jaxrl_lm.train("sft", folder / name, settings | changes)
        changes = {"model.path": folder / "start/model", "data.path": rows(64), "reward.fn": share}
        for name in ("success_critic", "vas"):
            jaxrl_lm.train(name, folder / name, settings | changes)
    policies = {name: folder / name / "model" for name in ("start", "teacher", "swapped")}
    return policies | {name: folder / name / "roles/critic" for name in ("success_critic", "vas")}


def settings_of(recipe, models):
    config = jaxrl_lm.get_config(recipe)
    settings = QUIET | {"model.path": models["start"], "data.path": rows(512), "optimizer.learning_rate": 1e-3}
    settings |= needs(recipe, models["teacher"], models["swapped"], models["success_critic"])
    settings |= {"roles.critic.optimizer.learning_rate": 3e-3} if "optimizer" in config.roles.get("critic", ()) else {}
    settings |= {"roles.target.follow_rate": 0.3} if "target" in config.roles else {}
    settings |= {"roles.previous.copy_every": 8} if "previous" in config.roles else {}
    settings |= {"critic_warmup": 3} if config.critic_warmup else {}
    if recipe in _bellman.RECIPES:
        settings |= {"loss.beta": BETA} if recipe not in ("rover", *GUIDES, *TEACHERS[2:]) else {}
    elif config.source != "data":  # Few enough rows that they come again, for what is remembered of each.
        settings |= {"steps": 30, "data.path": rows(96)}
    else:
        settings |= {"steps": 20}
    if "overlong" in str(config.stages):  # Every response has four tokens.
        settings["stages.reward_1.limit"] = 8
    if recipe in (*OFFLINE, *RANKERS) and recipe not in LISTS:
        settings["data.path"] = [row | {"probability": 0.9, "similarity": 0.5} for row in pairs(512)]
    if recipe in PLAYED:
        settings |= {"env.fn": Letters, "env.chat": False, "env.max_turns": 2, "max_length": 16, "reward.fn": None}
    if recipe in RANKERS:
        settings |= {"eval.path": pairs(800)[512:], "steps": 60}

    ranked = [x for x in pairs(400) if share([x["chosen"]]) != share([x["rejected"]])]
    letters = [[*x["responses"][0]] for x in rows(600)]
    steps = [{"prompt": "x", "completions": x, "labels": [c in "ab" for c in x]} for x in letters]
    return (
        settings
        | {
            # At its default tau, DiscoPOP's slope has the wrong sign at the reference. test_preferences.py shows it.
            "discopop": {"loss.tau": 0.5},
            "cream": {"model.path": models["teacher"], "roles.ref.path": models["start"], "reward.fn": None},
            "history_resampling": {"data.path": rows(256)},  # With fewer, all are soon solved, which stops the run.
            "rto": {"roles.teacher.path": models["teacher"]},
            "a_lol": {"roles.critic.path": models["vas"]},
            "ttrl": {"reward.answer": lambda text: text[:1], "reward.fn": None},
            "seed_grpo": {"reward.answer": lambda text: text[:1]},
            "toolrl": {"reward.fn": tool_reward},
            "tool_use": {"eval.holdout": None},
            "otc": {"env.may_end": True, "env.max_turns": 3},
            "constrained_rlhf": {"stages.reward_3.beta": 0.1},
            "bc": {"data.path": rows(512, (3, 1, 1, 1))},
            "filtered_bc": {"loss.threshold": 0.5},
            "preference_model": {"data.path": ranked, "model.rubric": "More a.", "steps": 150},
            "process_reward_model": {"data.path": steps[:400], "eval.path": steps[400:]},
            "reward_augmented_dpo": {
                "data.path": [x | {"score_chosen": 1, "score_rejected": 0} for x in ranked],
                "data.target_template": "{prompt}{score}",
                "eval.path": [x | {"score_chosen": 1, "score_rejected": 0} for x in pairs(600)[400:]],
            },
        }.get(recipe, {})
    )


def objective(recipe, models, model, **guided):
    """From fresh samples: the KL to the teacher, or the reward less the penalty that a Bellman method has."""
    start, teacher = (jaxrl_lm.load_model(models[name]) for name in ("start", "teacher"))
    if recipe == "apo_down":  # It lowers both sides of every pair, so its aim is the ranking alone.
        fresh = [x for x in pairs(700)[512:] if share([x["chosen"]]) != share([x["rejected"]])]
        credit = [sum(x["credit"]) for x in jaxrl_lm.score(fresh, model, start)]
        return np.mean(1 + np.sign(np.subtract(credit[::2], credit[1::2]))) / 2
    results = jaxrl_lm.generate(PROMPTS, model, samples=1000, max_new_tokens=4, seed=1, **guided)
    texts = [x for result in results for x in result["responses"]]
    reward, other = np.mean(share(texts)), np.mean(share_of_b(texts))
    if recipe not in _bellman.RECIPES or recipe in ("rover", *GUIDES, *TEACHERS[:2]):
        agreement = np.mean([max(sum(x[:1] == c for x in result["responses"]) for c in "abcd") for result in results])
        return {
            "ttrl": agreement / 1000,
            "toolrl": np.mean(tool_reward(texts)) / 6,
            "otc": np.mean([x[:1] != "d" for x in texts]),
            "gdpo": reward + other,
            "maxmin": min(reward, other),
            "constrained_rlhf": min(reward - 0.5, 0),
        }.get(recipe, reward)

    batch = start.pack([x["prompt_ids"] for x in results], [x["token_ids"] for x in results])
    logp = np.mean([sum(x) for result in results for x in result["logp"]])
    if recipe in ("soft_q_learning", "path_consistency"):
        return reward - BETA * logp
    anchor = teacher if recipe in TEACHERS else start
    kl = logp - anchor.readouts(anchor.params, batch)["logp"].sum(-1).mean()
    return -kl if recipe in TEACHERS else reward - BETA * kl


@pytest.mark.verify
@pytest.mark.parametrize("recipe", sorted(set(_names()) - {"sentiment"}))
def test_a_recipe_improves_its_own_objective_and_resumes_exactly(models, tmp_path, recipe, one_device):
    settings = settings_of(recipe, models)
    settings["checkpoint_every"] = settings["steps"] - 7  # Past the start of a round, and before the end of one.
    run = jaxrl_lm.train(recipe, tmp_path, settings)
    if recipe in RANKERS:
        before, after = (run.evaluations[i]["metrics"]["accuracy"] for i in (0, -1))
    else:
        guided = {"guide": GUIDES[recipe], "critic": run.roles["critic"]} if recipe in GUIDES else {}
        before, after = (
            objective(recipe, models, settings["model.path"]),
            objective(recipe, models, run.model, **guided),
        )
    print(f"\n{recipe}: {before:.3f} to {after:.3f}")
    assert after > before + (0.2 if recipe in RANKERS else 0.05)  # Over five standard errors.

    shutil.rmtree(tmp_path / f"checkpoints/{settings['steps']}")
    resumed = jaxrl_lm.train(recipe, tmp_path, settings)
    assert without_timing(resumed.metrics) == without_timing(run.metrics)
    np.testing.assert_array_equal(flat(resumed.model.params), flat(run.model.params))
