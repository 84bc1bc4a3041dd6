"""Every recipe improves what its user wants on the tiny task of test_recipes.py, and resumes exactly."""

import collections
import functools
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import answers, search
from jaxrl_lm.config import REQUIRED, flatten
from jaxrl_lm.recipes import recipe_names
from tests.helpers import assert_resumed_with_the_same_metrics, flat
from tests.recipes.tasks import Task, all_tasks
from tests.recipes.test_recipes import PROMPTS, needs, pairs, rows, share, share_of_b, without_reports  # noqa: F401

RECIPES = sorted(set(recipe_names()) - {"sentiment"})
TASKS = collections.defaultdict(Task, all_tasks())
BELLMAN = [*recipe_names("bellman"), "distillation", "on_policy_distillation"]  # The last two share their task.
# The offline preference methods, less one that also takes the rows with scores that most recipes get.
OFFLINE = [x for x in recipe_names("direct") if jaxrl_lm.get_config(x).source == "data" and x != "dpo"]
# Those that need longer than their family. The target of ilql takes 200 steps to pass a reward back by one token.
STEPS = {"preference_model": 150, "ilql": 500, "soft_q_learning": 100}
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
    kept = os.environ.get("JAXRL_LM_TEST_MODELS")  # A folder that spares a developer the wait for these.
    folder = Path(kept) if kept else tmp_path_factory.mktemp("letters")
    if not (folder / "vas/roles/critic").exists():
        train_models(folder, llama)
    policies = {name: folder / name / "model" for name in ("start", "teacher", "swapped")}
    return policies | {name: folder / name / "roles/critic" for name in ("success_critic", "vas")}


def train_models(folder, llama):
    first = jax.devices()[:1]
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


def task_of(recipe, models):
    """The model, data and reward of a recipe that needs others than most."""
    ranked = [x for x in pairs(400) if share([x["chosen"]]) != share([x["rejected"]])]
    letters = [[*x["responses"][0]] for x in rows(600)]
    steps = [{"prompt": "x", "completions": x, "labels": [c in "ab" for c in x]} for x in letters]
    return {
        # It is for a model that is better than even the chosen responses.
        "apo_down": {"model.path": models["teacher"], "data.path": [x for x in ranked if x["chosen"].count("a") == 1]},
        "cream": {"model.path": models["teacher"], "roles.ref.path": models["start"], "reward.fn": None},
        "history_resampling": {"data.path": rows(256)},  # With fewer, all are soon solved, which stops the run.
        "rto": {"roles.teacher.path": models["teacher"]},
        "a_lol": {"roles.critic.path": models["vas"]},
        # The answer is the first letter, and a is right. A vote helps a model whose most frequent answer is right.
        "ttrl": {"model.path": models["teacher"], "reward.answer": lambda text: text[:1], "reward.fn": None},
        "seed_grpo": {"reward.answer": lambda text: text[:1]},
        "toolrl": {"reward.fn": tool_reward},
        "tool_use": {"eval.holdout": None},
        "otc": {"env.may_end": True, "env.max_turns": 3},
        "bc": {"data.path": rows(512, (3, 1, 1, 1))},
        "filtered_bc": {"loss.threshold": 0.5},
        "preference_model": {"data.path": ranked, "model.rubric": "More a."},
        "process_reward_model": {"data.path": steps[:400], "eval.path": steps[400:]},
        "reward_augmented_dpo": {
            "data.path": [x | {"score_chosen": 1, "score_rejected": 0} for x in ranked],
            "eval.path": [x | {"score_chosen": 1, "score_rejected": 0} for x in pairs(600)[400:]],
        },
    }.get(recipe, {})


def steps_of(recipe):
    config = jaxrl_lm.get_config(recipe)
    if recipe in STEPS:
        return STEPS[recipe]
    if rounds := [x.copy_every for x in config.roles.values() if "copy_every" in x]:
        return max(rounds) + 10  # The checkpoint then falls inside the second round.
    if recipe in BELLMAN:
        return 80
    if recipe in RANKERS:
        return 60
    return 20 if config.source == "data" else config.critic_warmup + 30


def settings_of(recipe, models):
    config = jaxrl_lm.get_config(recipe)
    settings = QUIET | {"model.path": models["start"], "data.path": rows(512), "optimizer.learning_rate": 1e-3}
    settings |= needs(recipe, models["teacher"], models["swapped"], models["success_critic"])
    settings["steps"] = TASKS[recipe].steps or steps_of(recipe)
    if "optimizer" in config.roles.get("critic", ()):
        settings["roles.critic.optimizer.learning_rate"] = 3e-3
    if config.source != "data" and recipe not in BELLMAN:
        settings["data.path"] = rows(96)  # Few enough that they come again, for what is remembered of each.
    if "overlong" in str(config.stages):
        settings["max_new_tokens"] = 8  # A whole response, of four tokens, is then not too long.
    if recipe in (*OFFLINE, *RANKERS) and recipe not in LISTS:
        settings["data.path"] = [row | {"probability": 0.9, "similarity": 0.5} for row in pairs(512)]
    if recipe in PLAYED:
        settings |= {"env.fn": Letters, "env.chat": False, "env.max_turns": 2, "max_length": 16, "reward.fn": None}
    if recipe in RANKERS:
        settings["eval.path"] = pairs(800)[512:]
    return settings | task_of(recipe, models) | TASKS[recipe].settings(models)


def sample(model, **guided):
    return jaxrl_lm.generate(PROMPTS, model, samples=1000, max_new_tokens=4, seed=1, **guided)


sample_once = functools.cache(sample)


def objective(recipe, models, results):
    """What the user wants of these samples: the task's reward, or in distillation the teacher's distribution."""
    texts = [x for result in results for x in result["responses"]]
    if recipe in ("distillation", "on_policy_distillation"):
        teacher = jaxrl_lm.load_model(models["teacher"])
        batch = teacher.pack([x["prompt_ids"] for x in results], [x["token_ids"] for x in results])
        logp = np.mean([sum(x) for result in results for x in result["logp"]])
        return teacher.readouts(teacher.params, batch)["logp"].sum(-1).mean() - logp
    reward, other = np.mean(share(texts)), np.mean(share_of_b(texts))
    return {
        "ttrl": np.mean([x[:1] == "a" for x in texts]),
        "toolrl": np.mean(tool_reward(texts)) / 6,
        "otc": np.mean([x[:1] != "d" for x in texts]),
        "gdpo": reward + other,
        "maxmin": min(reward, other),
        "constrained_rlhf": min(reward - 0.5, 0),
    }.get(recipe, reward)


def test_the_tasks_leave_each_recipe_its_own_settings():
    """Only learning rates, which are for models a million times the size, and what a user has to give are set."""
    method = ("loss.", "stages.", "selection.", "roles.", "group_size", "passes", "minibatches", "critic_warmup")
    given = ("stages.lagrangian.thresholds", ".path", ".learning_rate")
    for recipe in RECIPES:
        required = {key for key, x in flatten(jaxrl_lm.get_config(recipe)).items() if x is REQUIRED}
        keys = settings_of(recipe, collections.defaultdict(str)).keys() - required
        assert [key for key in keys if key.startswith(method) and not key.endswith(given)] == [], recipe


@pytest.mark.verify
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_improves_its_true_objective_and_resumes_exactly(models, tmp_path, recipe, one_device):
    settings = settings_of(recipe, models)
    settings["checkpoint_every"] = settings["steps"] - 7
    run = jaxrl_lm.train(recipe, tmp_path, settings)
    if measure := TASKS[recipe].objective:
        before, after = measure(models, None), measure(models, run)
    elif recipe in RANKERS:
        before, after = (run.evaluations[i]["metrics"]["accuracy"] for i in (0, -1))
    else:
        guided = {"guide": GUIDES[recipe], "critic": run.roles["critic"]} if recipe in GUIDES else {}
        before = objective(recipe, models, sample_once(settings["model.path"]))
        after = objective(recipe, models, sample(run.model, **guided))
    print(f"\n{recipe}: {before:.3f} to {after:.3f}")
    assert after > before + (0.2 if recipe in RANKERS else 0.05)  # Over five standard errors.

    shutil.rmtree(tmp_path / f"checkpoints/{settings['steps']}")
    resumed = jaxrl_lm.train(recipe, tmp_path, settings)
    assert_resumed_with_the_same_metrics(resumed.metrics, run.metrics)
    np.testing.assert_array_equal(flat(resumed.model.params), flat(run.model.params))
