"""Time limits, and reward functions that hang."""

import asyncio
import concurrent.futures
import contextlib
import faulthandler
import re
import signal
import subprocess
import sys
import time

import pytest

from jaxrl_lm import UserError, timeouts
from jaxrl_lm.judges import RewardFunction
from jaxrl_lm.training import complete_steps
from tests import tiny
from tests.helpers import COMMAND, ROOT, flags


def call(fn, timeout=0.1):
    return RewardFunction(fn, "mine", (), timeout=timeout)({"completions": ["a"]})


def sleeps():
    time.sleep(60)


def spins():
    while True:
        with contextlib.suppress(Exception):
            sum(range(100))


def backtracks():
    re.fullmatch("(a+)+", "a" * 60 + "b")


def swallows():
    with contextlib.suppress(BaseException):
        time.sleep(60)
    return [0]


async def awaits():
    await asyncio.sleep(60)


async def blocks_the_loop():
    time.sleep(60)


@pytest.mark.parametrize("fn", [sleeps, spins, backtracks, swallows, awaits, blocks_the_loop])
def test_a_function_that_hangs_is_named_and_later_ones_work(fn):
    async def works():
        return [1]

    start = time.monotonic()
    with pytest.raises(UserError, match=r"mine did not return within 0\.1 seconds"):
        call(fn)
    assert time.monotonic() - start < 20
    assert call(works, 20) == [1]


def test_the_limit_holds_outside_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(UserError, match="mine did not return"):
        pool.submit(call, sleeps).result(20)


def test_a_function_can_use_alarms_of_its_own():
    def impatient():
        def give_up(*_):
            raise TimeoutError

        previous = signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(10)
        except TimeoutError:
            return [-1]
        finally:
            signal.signal(signal.SIGALRM, previous)

    assert call(impatient, 20) == [-1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_exits_is_named(is_async):
    async def exits():
        sys.exit(0)

    with pytest.raises(UserError, match=r"mine raised .*(SystemExit|sys\.exit)"):
        call(exits if is_async else lambda: sys.exit(0), 20)


def test_the_last_resort_follows_the_earliest_of_overlapping_deadlines(monkeypatch):
    timer = []
    monkeypatch.setattr(timeouts.Deadline, "_ends", {})
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda seconds, **_: timer.append(round(seconds, -2)))
    monkeypatch.setattr(faulthandler, "cancel_dump_traceback_later", lambda: timer.append(None))
    for deadline in [timeouts.Deadline(seconds, print) for seconds in (2000, 1000, 3000)]:
        deadline.cancel()
    assert timer == [2000, 1000, 3000, None]


HANGS = """
import concurrent.futures, time

def reward(completions, trainer_state):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 1000 * trainer_state.global_step).result()
    return [len(x) for x in completions]
"""


@pytest.mark.verify
def test_the_process_ends_although_a_thread_hangs_and_the_checkpoint_stands(tmp_path, settings_for):
    (tmp_path / "hangs.py").write_text(HANGS)
    settings = settings_for(data__path=tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.PAIRS), checkpoint_every=1)
    settings |= {"reward.fn": f"{tmp_path}/hangs.py:reward", "reward.timeout": 2}
    command = [*COMMAND, "train", "online_dpo", "--workdir", str(tmp_path / "run"), *flags(settings)]
    result = subprocess.run(command, text=True, capture_output=True, timeout=300, cwd=ROOT, check=False)
    assert result.returncode == 1
    assert "hangs.py:reward did not return within 2 seconds" in result.stderr
    assert "Traceback" not in result.stderr
    assert complete_steps(tmp_path / "run" / "checkpoints") == [1]
