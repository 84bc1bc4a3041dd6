import asyncio
import concurrent.futures
import sqlite3
import subprocess
import sys
import threading

import numpy as np
import pytest

from jaxrl_lm import UserError
from jaxrl_lm.envs import EnvFactory, ResetArgs, _environment, open_workers
from tests.envs.games import scripted
from tests.helpers import ROOT

FINE = ("a", 1, False, False, {})


@pytest.fixture(autouse=True)
def abandoned(monkeypatch):
    """Giving up for real would change how this process exits."""
    calls = []
    monkeypatch.setattr(_environment, "abandon_hung_code", lambda: calls.append(True))
    return calls


def step_all(make, count=1, timeout=20.0):
    """One step in each of `count` problems. As in a run, the first failure cancels the others."""
    maker = EnvFactory(make, "game.py:Game", timeout)

    async def step(seed, abort):
        async with open_workers(maker, ResetArgs(seed, {}), 1, abort) as [env]:
            await env.reset()
            return await env.step("go")

    async def run():
        aborted = concurrent.futures.Future()
        tasks = [asyncio.create_task(step(seed, aborted.set_exception)) for seed in range(count)]
        ends = [asyncio.gather(*tasks), asyncio.wrap_future(aborted)]
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(ends[0], *tasks, return_exceptions=True)
        return done.pop().result()

    return asyncio.run(run())


def test_environments_step_at_once_and_each_keeps_its_thread():
    barrier, closed = threading.Barrier(40), []

    class Database:
        def reset(self, *, seed, options):
            self.seed, self.connection = seed, sqlite3.connect(":memory:")
            return "Go", {}

        def step(self, action):
            barrier.wait(10)
            return "a", self.connection.execute("select ?", [self.seed]).fetchone()[0], np.True_, False, {}

        def close(self):
            self.connection.close()
            closed.append(self.seed)

    assert [x.reward for x in step_all(Database, 40)] == sorted(closed) == list(range(40))


def test_async_environments_step_at_once():
    barrier = asyncio.Barrier(5)

    class Remote:
        async def reset(self, *, seed, options):
            return "Go", {}

        async def step(self, action):
            await barrier.wait()
            return action, 1, False, False, {}

    assert [x.observation for x in step_all(Remote, 5)] == ["go"] * 5


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (("a", 1, True, {}), r"must return \(observation, reward, terminated, truncated, info\)"),
        (None, "must return"),
        (("a", None, True, False, {}), "reward must be a finite number, not None"),
        (("a", np.nan, True, False, {}), "reward must be a finite number"),
        (("a", 1e300, True, False, {}), "reward must be a finite number"),
        (("a", "1", True, False, {}), "reward must be a finite number"),
        (("a", 1, "no", False, {}), "terminated must be True or False"),
        (("a", 1, False, False, None), "info must be a dictionary"),
        ((None, 1, False, False, {}), "must be a string or a list of messages"),
        ((np.zeros(3), 1, True, False, {}), "must be a string or a list of messages"),
        (("\ud800", 1, False, False, {}), "surrogate"),
        (([{"role": "usr", "content": ""}], 1, False, False, {}), "has the role 'usr'"),
    ],
)
def test_nonsense_is_named(result, message):
    with pytest.raises(UserError, match=f"game.py:Game, with seed 0, gave a bad result from step: .*{message}"):
        step_all(scripted(result))


def test_failures_are_named():
    class Quits(scripted()):
        def step(self, action):
            sys.exit(0)

    with pytest.raises(
        UserError, match=r"Game, with seed 0, failed in step: SystemExit: 0 \(.*test_environment.py, line"
    ):
        step_all(Quits)
    with pytest.raises(UserError, match="failed in its constructor: ZeroDivisionError"):
        step_all(lambda: 1 / 0)
    with pytest.raises(UserError, match="has no method reset"):
        step_all(object)


def test_one_that_hangs_is_named_and_the_others_are_closed(abandoned):
    release, closed = threading.Event(), []

    class Hangs:
        def reset(self, *, seed, options):
            self.seed = seed
            return "Go", {}

        def step(self, action):
            return release.wait() if self.seed == 1 else FINE

        def close(self):
            closed.append(self.seed)

    with pytest.raises(UserError, match="Game, with seed 1, did not return from step within 1 seconds"):
        step_all(Hangs, 3, timeout=1)
    assert abandoned and sorted(closed) == [0, 2]
    release.set()


def test_when_one_raises_those_still_in_their_step_are_closed():
    closed, stepping = [], threading.Barrier(3)

    class Raises:
        def reset(self, *, seed, options):
            self.seed = seed
            return "Go", {}

        def step(self, action):
            stepping.wait(10)
            threading.Event().wait(0.2 / self.seed)
            return FINE

        def close(self):
            closed.append(self.seed)

    with pytest.raises(UserError, match="seed 0, failed in step: ZeroDivisionError"):
        step_all(Raises, 3)
    assert sorted(closed) == [0, 1, 2]


def test_a_failure_in_close_is_named_unless_another_came_first():
    def fail(self):
        raise OSError("still mounted")

    with pytest.raises(UserError, match="seed 0, failed in close: OSError: still mounted"):
        step_all(type("Game", (scripted(FINE),), {"close": fail}))
    with pytest.raises(UserError, match="bad result from step"):
        step_all(type("Game", (scripted(None),), {"close": fail}))


LOCKED = """
import asyncio, re
from jaxrl_lm import timeouts
from jaxrl_lm.envs._environment import EnvFactory, EnvWorker, ResetArgs

timeouts._LAST_RESORT_SECONDS = 1
maker = EnvFactory(lambda: re.match("(a+)+b", "a" * 99), "game", 1)
asyncio.run(EnvWorker(maker, ResetArgs(0, {}), print).reset())
"""


@pytest.mark.slow
def test_the_process_ends_even_if_the_interpreter_is_locked():
    result = subprocess.run([sys.executable, "-c", LOCKED], cwd=ROOT, text=True, capture_output=True, timeout=120)
    assert result.returncode == 1 and "Timeout" in result.stderr and "in <lambda>" in result.stderr
