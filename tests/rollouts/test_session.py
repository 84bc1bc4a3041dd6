"""Programs give the same results however they are scheduled, and a slow one holds up no other."""

import asyncio
import concurrent.futures
import logging
import random
import signal
import threading

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.rollouts import Program, RolloutInputs, RolloutSettings, Row, SampleDefaults
from jaxrl_lm.rollouts._session import Session
from tests.helpers import vowels
from tests.judges.bench import write_classifier

PROMPTS = ["Hi", "Name a tree.", "Count: 1 2 3 4 5 6 7 8 9 10 11 12", "Up"]


async def agent(row, lm, state, *, delay=0.0):
    async def play(episode):
        for _ in range(2):
            await asyncio.sleep(delay * random.random())
            [episode] = await lm.sample(episode.observe(f" {len(episode.text)}?"), n=1, max_new_tokens=19)
            [read] = await lm.read([episode], "logp")
        return (await lm.score([episode.replace(read=read["logp"])]))[0]

    group = await asyncio.gather(*map(play, await lm.sample(row.prompt, n=3)))
    state["total"] = state.get("total", 0.0) + group[0].reward
    state.setdefault("order", []).append(row.number)
    return group


def test_delays_change_no_bit_of_the_samples_the_readouts_the_scores_or_the_state(run, tmp_path):
    reward = {"model": str(write_classifier(tmp_path / "judge", "Sequence", 1))}
    states = {}, {}
    steady, delayed = (run(agent, PROMPTS, reward=reward, state=x, delay=0.1 * (x is states[1])) for x in states)
    assert steady == delayed
    assert states[0] == states[1]
    assert states[0]["order"] == [1, 2, 3, 4]


def test_the_samples_do_not_depend_on_the_slots_or_the_mesh(run, llama):
    expected = run(agent, PROMPTS, reward=vowels)
    sharded = jaxrl_lm.load_model(llama, mesh=jaxrl_lm.make_mesh(2, 2, 2))
    for found in (
        run(agent, PROMPTS, reward=vowels, slots=1),
        jaxrl_lm.run(agent, PROMPTS, sharded, reward=vowels, max_new_tokens=6, slots=12),
    ):
        for x, y in zip(np.ravel(found), np.ravel(expected), strict=True):
            assert x.token_ids == y.token_ids
            np.testing.assert_allclose(x.sampler_logp, y.sampler_logp, atol=1e-5)


def test_a_slow_tool_holds_up_only_its_own_episode(run):
    finished = threading.Event()

    async def program(row, lm):
        [x] = await lm.sample(row.prompt)
        if row.number == 1:
            return await asyncio.to_thread(finished.wait, 60)
        for _ in range(3):
            [x] = await lm.score(await lm.sample(x.observe("?")))
            await lm.read([x])
        finished.set()
        return True

    assert run(program, ["a", "b"], reward=vowels) == [True, True]


@pytest.mark.parametrize("is_async", [False, True])
def test_decoding_goes_on_while_a_reward_is_computed(run, is_async):
    scoring, finished = threading.Event(), threading.Event()

    def plain(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # Only the main thread can.
        scoring.set()
        return [finished.wait(60)]

    async def waiting(prompts):
        if prompts == ["b"]:
            return [1]
        scoring.set()
        return [await asyncio.to_thread(finished.wait, 60)]

    async def program(row, lm):
        group = await lm.sample(row.prompt)
        if row.number == 1:
            return (await lm.score(group))[0].reward
        await asyncio.to_thread(scoring.wait, 60)
        group = await lm.sample(group[0].observe("?"))
        if is_async:  # It does not even hold up other rewards.
            await lm.score(group)
        finished.set()
        return 1

    assert run(program, ["a", "b"], reward=waiting if is_async else plain) == [1, 1]


def test_other_temperatures_counts_and_lengths_compile_nothing(run, caplog):
    async def program(row, lm, *, size):
        group = await lm.sample(row.prompt * size, n=size, temperature=size / 4 - 0.25, max_new_tokens=3 * size)
        return await lm.sample(group[0][:2].observe("?" * size), top_k=size, stop="." * size)

    run(program, size=2)
    jax.config.update("jax_log_compiles", True)  # The context manager would not reach the driver's thread.
    try:
        with caplog.at_level(logging.WARNING):
            for size in (1, 5, 11):
                run(program, ["Hi"] * size, size=size)
            assert not [x.message for x in caplog.records if "Compiling" in x.message]
            run(program, size=2, slots=5)
            assert [x.message for x in caplog.records if "Compiling" in x.message]
    finally:
        jax.config.update("jax_log_compiles", False)


def test_many_tools_can_block_at_once(run):
    barrier = threading.Barrier(48, timeout=60)

    async def program(row, lm):
        return await asyncio.to_thread(barrier.wait)

    assert sorted(run(program, ["Hi"] * 48)) == list(range(48))


def test_a_library_that_starts_tasks_now_and_then_shifts_no_samples(run):
    async def connect():
        pass

    async def program(row, lm, *, reconnects):
        if reconnects:
            await asyncio.create_task(connect())
        return await asyncio.gather(lm.sample(row.prompt), lm.sample(row.prompt))

    assert run(program, reconnects=False) == run(program, reconnects=True)


def test_later_keys_do_not_depend_on_which_host_ran_an_inner_program(model, monkeypatch):
    async def inner(row):
        return []

    async def draw(rows, lm, rng):
        lm.log("drawn", rng.random())
        return []

    async def outer(rows, lm, *, program):
        await lm.run(program, rows)
        return await asyncio.create_task(lm.run(draw, rows))

    def drawn(hosts):
        program = Program(outer, {"program": Program(inner)})
        inputs = RolloutInputs({"policy": model}, jax.random.key(0), SampleDefaults())
        session = Session(program, RolloutSettings(max_length=16, sequences=1), inputs)
        session._hosts = hosts
        return session.run([Row(i + 1, i, "Hi", {}) for i in range(4)], list, True).log.summary()["drawn"]

    def answered_by_another_host(session, kind, topic, payload):
        future = concurrent.futures.Future()
        future.set_result([])
        return future

    monkeypatch.setattr(Session, "_send", answered_by_another_host)
    assert drawn(hosts=2) == drawn(hosts=1)


def test_it_runs_where_an_event_loop_is_running_already(run):
    async def notebook():
        return run(jaxrl_lm.rollouts.sampled)

    assert asyncio.run(notebook()) == run(jaxrl_lm.rollouts.sampled)
