import functools
import os
import subprocess

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError, advantages
from jaxrl_lm.config import REQUIRED, flatten
from jaxrl_lm.recipes import get_config, recipe_names
from jaxrl_lm.training import complete_steps
from jaxrl_lm.training._programs import bind_environment
from jaxrl_lm.training._workdir import FORMAT_VERSION, describe_run, differences
from tests import tiny
from tests.envs.games import Echo, scripted
from tests.envs.test_play import STOPS
from tests.helpers import COMMAND, ROOT, flags, flat, pack_groups, roll_out, trainer_for, without_timing

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def settings(settings_for):
    """The sampler has the shapes of test_play.py, so that it is compiled once."""
    shape = {"batch_size": 2, "group_size": 2, "max_new_tokens": 4, "max_length": 60, "stop_ids": STOPS}
    base = {"data__path": None, "env__fn": Echo, "env__problems": 6, "env__chat": False, "env__max_turns": 3}
    return lambda **changes: settings_for(**base | shape | changes)


def first_rollout(trainer, step=0, state=None):
    state = state or trainer.first_state()
    return roll_out(trainer.setup, trainer.setup.data.draw(0)[0], state.params, step, memory=state.memory)


@pytest.mark.parametrize("history", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_the_trainer_scores_what_the_sampler_drew(settings, history):
    trainer = trainer_for("reinforce", settings(history=history, temperature=0.8 if history else 1.0))
    state = trainer.first_state()
    rollout = first_rollout(trainer, state=state)
    arrays = rollout.arrays
    logp = trainer.learners[""].read(state.params, pack_groups(trainer, rollout.groups), ["logp"], 0)["logp"]
    np.testing.assert_allclose(logp, arrays["sampler_logp"], atol=1e-5)
    decode = functools.partial(trainer.setup.policy.tokenizer.decode, stop_ids=STOPS)
    for b, group in enumerate(rollout.groups):
        for g, episode in enumerate(group.trajectories):
            turns, expected = np.array([x for x in episode.turns if x >= 0]), np.zeros(12)
            for turn in set(turns):
                expected[np.flatnonzero(turns == turn)[-1]] = len(
                    decode(np.array(episode.actions)[turns == turn]).encode()
                )
            assert -1 in episode.turns and arrays["mask"][b, g].sum() == len(turns)
            assert arrays["reward"][b, g].tolist() == expected.tolist()
            assert (len(episode.next_state) > 0) != episode.terminated == arrays["terminated"][b, g]
    assert (np.diff(arrays["reward"].sum(-1)) <= 0).all()


@pytest.mark.parametrize("observation", ["", "a", "a" * 30])
def test_observations_neither_get_nor_block_credit(settings, observation):
    env = scripted((observation, 0, False, False, {}), (observation, 1, True, False, {}))
    arrays = first_rollout(trainer_for("reinforce", settings(env__fn=env))).arrays
    returns = np.asarray(advantages.reinforce(arrays["reward"], arrays["mask"], gamma=0.5))
    for row, mask in zip(returns.reshape(4, -1), arrays["mask"].reshape(4, -1), strict=True):
        assert row.tolist() == [0.5**k for k in reversed(range(mask.sum()))] + [0] * (~mask).sum()


def test_seeds_and_options(settings):
    seen = []

    class Noting(Echo):
        def reset(self, *, seed, options):
            seen.append((seed, options))
            return super().reset(seed=seed, options=options)

    def resets(draw):
        seen.clear()
        draw()
        return sorted(seen, key=lambda x: x[1]["level"])

    rows = [{"level": 1}, {"level": 2, "seed": 7}]
    trainer = trainer_for("reinforce", settings(env__fn=Noting, data__path=rows, eval__path=rows, env__problems=10_000))
    state = trainer.first_state()
    first, again, later = (resets(lambda step=step: first_rollout(trainer, step, state)) for step in (0, 0, 1))
    assert first == again and first[0] == first[1] and first[0][0] != later[0][0] >= 2**30
    assert first[2:] == later[2:] == [(7, {"level": 2, "seed": 7, "held_out": False})] * 2
    held_out = resets(lambda: trainer.setup.rollouts.create_eval_batch(state, jax.random.key(5), lambda: None))
    assert held_out[0] == (0, {"level": 1, "held_out": True})


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("grpo", {"env__paddin": 3}, "Unknown config key env.paddin. Did you mean env.padding"),
        ("grpo", {"env__fn": lambda size: None}, "no default for size. Set it with --config.env.size"),
        ("grpo", {"env__fn": Echo()}, "a class or a factory, not <"),
        ("grpo", {"env__fn": None, "data__path": tiny.PAIRS}, "would have no effect: no env.fn is set"),
        ("grpo", {"data__path": tiny.PAIRS}, "env.problems is set, but would have no effect"),
        ("grpo", {"env__branch": True}, "goes with a loss that takes branch_turn"),
        ("dpo", {"data__path": tiny.PAIRS, "eval__samples": 1}, "env.fn is set, but would have no effect"),
        ("segment_po", {}, "in the middle of a turn"),
    ],
)
def test_mistakes_are_named(settings, recipe, changes, message):
    with pytest.raises(UserError, match=message):
        trainer_for(recipe, settings(**changes))


@pytest.mark.slow
def test_a_run_is_evaluated_and_resumes_exactly(settings, tmp_path):
    rows = {"data__path": [{"level": i} for i in range(6)], "env__problems": 10_000, "eval__holdout": 3}
    given = settings(steps=3, eval__samples=1, env__padding=4, **rows)
    whole = jaxrl_lm.train("grpo", tmp_path / "whole", given)
    jaxrl_lm.train("grpo", tmp_path / "parts", given | {"steps": 1})
    resumed = jaxrl_lm.train("grpo", tmp_path / "parts", given | {"env.timeout": 50})
    assert without_timing(resumed.metrics) == without_timing(whole.metrics)
    assert (flat(resumed.model.params) == flat(whole.model.params)).all()
    assert whole.metrics[0]["grad_norm"] > 0 and 2 <= whole.metrics[0]["turns"] == whole.metrics[0]["env_turns"] <= 3
    last = whole.evaluations[-1]
    (sample,) = last["samples"]
    assert last["metrics"]["rows"] == 3 and sample["prompt"].startswith("Game")
    assert "1:" in "".join(sample["sampled"][0]["tokens"])
    assert sample["prompt"] in (tmp_path / "whole/report.html").read_text()
    with pytest.raises(UserError, match=r"env.padding was 4 and is now 5"):
        jaxrl_lm.train("grpo", tmp_path / "parts", given | {"env.padding": 5})


def test_a_reward_function_adds_to_the_last_action(settings):
    seen = {}

    def bonus(prompts, completions, completion_ids):
        for name, values in {"prompts": prompts, "completions": completions, "ids": completion_ids}.items():
            seen.setdefault(name, []).extend(values)
        return [100.0] * len(prompts)

    plain, judged = (first_rollout(trainer_for("reinforce", settings(reward__fn=x))) for x in (None, bonus))
    last = np.diff(plain.arrays["mask"].astype(int), append=0) < 0
    assert (judged.arrays["reward"] == plain.arrays["reward"] + 100 * last).all()
    assert sorted(seen["ids"]) == sorted(x.actions for group in plain.groups for x in group.trajectories)
    assert all(x.startswith("Game") for x in seen["prompts"])
    assert all([x["role"] for x in own[::-2]] == ["assistant"] * len(own[::2]) for own in seen["completions"])


@pytest.mark.slow
def test_a_branching_group_shares_its_first_turns(settings):
    trainer = trainer_for("refuel", settings())
    state, found = trainer.first_state(), set()
    for step in range(5):
        rollout = first_rollout(trainer, step, state)
        logp = trainer.learners[""].read(state.params, pack_groups(trainer, rollout.groups), ["logp"], 0)["logp"]
        np.testing.assert_allclose(logp, rollout.arrays["sampler_logp"], atol=1e-5)
        for group, turn in zip(rollout.groups, rollout.arrays["branch_turn"], strict=True):
            a, b = ((list(x.tokens[: list(x.turns).index(turn)]), list(x.tokens)) for x in group.trajectories)
            assert a[0] == b[0] and a[1] != b[1]
            found.add(turn)
    assert found == {0, 1, 2}


@pytest.mark.verify
def test_the_mixture_with_the_reference_holds_in_every_turn(settings, llama, gpt2):
    trainer = trainer_for("nash_md", settings(roles__ref__path=str(gpt2), mixture=0.25, group_size=1))
    rollout = first_rollout(trainer)
    for b, group in enumerate(rollout.groups):
        ids, turns = [*group.prompt, *group.trajectories[-1].tokens], np.array(group.trajectories[-1].turns)
        logits = sum(share * tiny.logits(tiny.read_weights(x), ids) for x, share in ((llama, 0.75), (gpt2, 0.25)))
        expected = tiny.log_softmax(logits)[np.arange(len(ids) - 1), ids[1:]][-len(turns) :][turns >= 0]
        np.testing.assert_allclose(rollout.arrays["sampler_logp"][b, -1, : len(expected)], expected, atol=1e-5)


TOOL = '''
def double(x: int):
    """Doubles.

    Args:
        x: A number.
    """
    return 2 * x
'''


def test_tools_come_from_the_config_and_are_part_of_the_run(settings, tmp_path):
    (path := tmp_path / "tools.py").write_text(TOOL)
    given = settings(env__fn="jaxrl_lm.envs:Tools", env__tools=f"{path}:double,jaxrl_lm.envs:calculator")
    setup = trainer_for("reinforce", given).setup
    calls = '[{"name": "double", "arguments": {"x": 4}}, {"name": "calculator", "arguments": {"expression": "2+5"}}]'
    env, stored = bind_environment(setup.config.env)(), describe_run(setup) | {"format_version": FORMAT_VERSION}
    env.reset(seed=0, options={"prompt": "Hi"})
    assert [x["content"] for x in env.step(calls)[0]] == ["8", "7"]
    assert not differences(stored, setup)
    path.write_text(TOOL.replace("2 * x", "3 * x"))
    assert "the code of env.tools[0] has changed" in differences(stored, setup)[0]
    other = trainer_for("reinforce", settings(env__fn=lambda grade: Echo(), env__grade=len)).setup
    assert describe_run(other)["config"]["env"]["grade"] == "builtins:len"


# The first is refused, and the other two bring a judge that needs their own data.
APART = ("segment_po", "sentiment", "toolrl")
ONLINE = [name for name in recipe_names() if get_config(name).source != "data" and name not in APART]
ONLINE = [name for name in ONLINE if get_config(name).rollout.fn is None]  # A program makes its own episodes.


ROLES = dict.fromkeys(("inverse_q_star", "on_policy_distillation"), ("teacher",))
ROLES |= {"aligndistil": ("teacher", "swapped"), "direct_advantage": ("critic",)}


@pytest.mark.verify
@pytest.mark.parametrize("recipe", ONLINE)
def test_every_online_recipe_draws_from_an_environment(settings, critic, recipe):
    """The plan traces the recipe's stages and losses on this source's shapes."""
    own = flatten(get_config(recipe))
    given = {key: str(critic) for key, x in own.items() if x is REQUIRED and key.endswith(".path")}
    given |= {key: 0.1 for key, x in own.items() if x is REQUIRED and key.startswith("loss.")}
    given |= {f"roles.{role}.path": str(critic) for role in ROLES.get(recipe, ())}
    if recipe in ("gdpo", "constrained_rlhf", "maxmin"):
        given |= {f"reward.terms.{name}.fn": lambda completions: [1.0] * len(completions) for name in "ab"}
    given |= {"stages.lagrangian.thresholds": [0.5, None]} if recipe == "constrained_rlhf" else {}
    given |= settings(eval__holdout=None, steps=100, minibatches=1, group_size=min(own.get("group_size", 1), 2))
    trainer = trainer_for(recipe, given)
    state = trainer.first_state()
    rollout, blank = first_rollout(trainer, state=state), trainer.setup.rollouts.spec.filler()
    shapes = {name: x.shape for name, x in rollout.arrays.items() if name != "prompt_id"}
    assert shapes == {name: x.shape for name, x in blank.items()}
    assert rollout.arrays["turn"].max() > 0 < rollout.arrays["reward"].sum()


HANGS = """
import concurrent.futures, pathlib, threading
from tests.envs.games import Echo

class Hangs(Echo):
    def step(self, action):
        if pathlib.Path("run/metrics.jsonl").read_text():
            concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait).result()
        return super().step(action)
"""


@pytest.mark.verify
def test_the_command_ends_when_an_environment_hangs(settings, tmp_path):
    (tmp_path / "game.py").write_text(HANGS)
    given = settings(env__fn="game.py:Hangs", env__timeout=3, steps=3, checkpoint_every=1)
    command = [*COMMAND, "train", "grpo", "--workdir", "run", *flags(given)]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=variables, text=True, capture_output=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "game.py:Hangs" in result.stderr and "did not return from step within 3 seconds" in result.stderr
    assert list(complete_steps(tmp_path / "run/checkpoints")) == [1]


def test_long_turns_escape_no_cost_in_training_or_in_evaluation(settings, tmp_path):
    env = scripted(*[("x" * 12, -1, False, False, {})] * 8)
    given = settings(env__fn=env, env__max_turns=8, steps=1, eval__holdout=2)
    run = jaxrl_lm.train("reinforce", tmp_path, given)
    for record in (run.metrics[0], run.evaluations[-1]["metrics"]):
        assert (record["reward"], record["turns"], record["forgetful_share"]) == (-8, 8, 1)
        assert record["sampler_gap"] < 1e-5


def test_the_bootstrap_value_is_read_after_an_observation_that_overflows(settings):
    env = scripted(*[(digit * 40, -1, False, False, {}) for digit in "123"])
    trainer = trainer_for("ppo", settings(env__fn=env, stages__returns__bootstrap=True))
    rollout = first_rollout(trainer)
    for episode in (x for group in rollout.groups for x in group.trajectories):
        text = "".join(trainer.setup.policy.tokenizer.pieces(episode.next_state))
        assert text.startswith("Go") and text.endswith("3" * 40) and len(episode.next_state) <= 60
    assert pack_groups(trainer, rollout.groups)[0].actions


class Coin:
    """A hidden coin makes the game 1 or 6 turns long."""

    def reset(self, *, seed, options):
        self.left = options["length"]
        return "Go", {}

    def step(self, action):
        self.left -= 1
        return ".", 0.0, self.left == 0, False, {}


def test_every_turn_weighs_the_same_however_long_its_episode(settings):
    rows = [{"length": 1}, {"length": 6}]
    given = settings(env__fn=Coin, data__path=rows, data__shuffle=False, env__problems=10_000, env__max_turns=6)
    trainer = trainer_for("refuel", given)
    state = trainer.first_state()
    drawn = [first_rollout(trainer, step, state).arrays for step in range(12)]
    assert {x["branch_turn"][0] for x in drawn} == {0} and len({x["branch_turn"][1] for x in drawn}) > 3
    # A turn of the short game is drawn for certain, and one of the long game one time in six.
    np.testing.assert_allclose([x["branch_weight"] * [1, 1 / 6] for x in drawn], 1 / 6, rtol=1e-6)
    assert "branch_weight" in trainer.setup.method.losses[0].inputs


def test_archer_warms_its_critic_up_and_poad_rewards_entropy(settings):
    assert trainer_for("archer", settings(steps=21)).setup.optimizers["policy"].first_update == 20
    weight, loss = trainer_for("poad", settings()).setup.method.terms["entropy"]
    entropy, mask = np.float32([[[1, 3, 9]]]), np.array([[[True, True, False]]])
    assert weight * loss({"entropy": entropy, "mask": mask, "step": 0}) == pytest.approx(-0.02)


def test_a_branching_loss_must_take_the_weights(settings):
    def unweighted(logp, branch_turn):
        return logp.sum()

    with pytest.raises(UserError, match="must also take branch_weight"):
        trainer_for("refuel", settings(loss__fn=unweighted))


def test_the_calls_that_an_environment_counts_are_an_array(settings):
    env = scripted(("", 0, False, False, {"calls": 3}), ("", 1, True, False, {"calls": 3}))
    assert first_rollout(trainer_for("reinforce", settings(env__fn=env))).arrays["tool_calls"].tolist() == [[3, 3]] * 2
