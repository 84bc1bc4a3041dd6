"""What programs are run with: settings, models and their tokenizers."""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import gather, handed_over, is_sharing, own_share
from jaxrl_lm.judges import Grader, RewardFunction, TrainerProgress
from jaxrl_lm.rollouts._episode import Group
from jaxrl_lm.rollouts._jobs import Job, Key, Program, as_groups, as_key, make_task, row_keys
from jaxrl_lm.rollouts._lm import LM, SampleDefaults, as_tuple
from jaxrl_lm.rollouts._row import Row
from jaxrl_lm.rollouts._services import Models, Names, RolloutLog, Scorer
from jaxrl_lm.rollouts._state import Change, from_bytes, merge, to_bytes
from jaxrl_lm.runtime import Model, TrajectoryGroup
from jaxrl_lm.sampling import Request, Sample
from jaxrl_lm.timeouts import abandon_hung_code, drain, event_loop, run_in_thread, set_result


@dataclasses.dataclass(frozen=True)
class RolloutSettings:
    """What stays the same from step to step."""

    max_length: int
    sequences: int  # How many are expected at once. The default number of slots is no larger.
    slots: int | None = None
    engine_memory: int | None = None  # Bytes on each device, for all engines together. None asks the device.
    stop_ids: tuple[int, ...] | None = None  # In place of the policy's own.
    temperature: float = 1.0  # Of readouts.
    seed: int = 0
    timeout: float | None = 600.0
    max_calls: int = 10_000


@dataclasses.dataclass(frozen=True)
class RolloutInputs:
    """What one run of the programs is given, besides its rows."""

    models: Mapping[str, Model]  # By role, the policy first.
    key: jax.Array
    defaults: SampleDefaults
    grader: Grader | None = None
    first: int = 0  # The index of the first row among all that share `key`.
    step: int = 0
    held_out: bool = False
    state: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    memory: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The states of the stages.
    progress: TrainerProgress | None = None
    next_rows: Callable[[int], list[Row]] = lambda _: []  # All hosts call it together.


_SETTLING_PASSES = 32  # Of the event loop, in which programs turn a tick's results into their next requests.
_SETTLING_SECONDS = 1.0  # The driver waits no longer for a program that blocks the loop.
_PROMPT_SECONDS = 5.0  # For the loop or the driver to answer at the end.
_CLEAN_UP_SECONDS = 60.0  # For programs to close their environments after a failure.
_SECONDS_BETWEEN_CHECKS = 0.5
# Seconds between idle ticks. A host with news waits out the others' pause, which is about a fifth of the wait so far.
_FIRST_PAUSE, _PAUSE_GROWTH, _LONGEST_PAUSE = 0.002, 1.2, 0.05


class RolloutOutputs(NamedTuple):
    results: list[Any]  # For each row or, from a program over rows, just one.
    state: dict[Any, Any]
    log: RolloutLog


class _Message(NamedTuple):
    """A request that all hosts serve together. The one that sent it keeps the result."""

    kind: str
    ticket: tuple[int, int]  # The sender, and its count of messages.
    topic: Any  # Messages of one kind and topic are served in one call.
    payload: Any


def run_programs(
    program: Program,
    rows: Sequence[Row],
    settings: RolloutSettings,
    inputs: RolloutInputs,
    check: Callable[[Any], Any] = as_groups,
    *,
    keep_results_local: bool = False,
) -> RolloutOutputs:
    """Runs `program` for each row, or once for all. Every host calls this, and gets all that `check` made of them.

    With `keep_results_local` a host gets only the results of its own programs. Those of the hosts follow each other.
    """
    return Session(program, settings, inputs).run(rows, check, keep_results_local)


class Session:
    """Any thread may ask it for work, and gets a future."""

    def __init__(self, program: Program, settings: RolloutSettings, inputs: RolloutInputs) -> None:
        self.settings, self.inputs, self.log = settings, inputs, RolloutLog()
        self._news = threading.Event()
        hooks = self._call_judge, self._news.set, self.fail
        self.scorer = Scorer(inputs.grader, inputs.progress, self.log, *hooks) if inputs.grader else None
        self._host: int = jax.process_index() if is_sharing() else 0
        self._hosts: int = jax.process_count() if is_sharing() else 1
        self._program, self._names = program, Names(program, inputs, self._hosts)
        self.models = Models(settings, inputs, self._names)

        self._loop = event_loop()
        self._jobs: list[Job] = []
        self._tasks: dict[asyncio.Task[Any], Job] = {}
        self._outbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._for_caller: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._futures: dict[tuple[int, int], Future[Any]] = {}
        self._tickets = itertools.count()
        self._settling: Future[None] | None = None
        self._failure: BaseException | None = None
        self._is_closed = False
        self._last_check = time.monotonic()  # For programs that hang.

    # What programs ask for.

    def sample(self, request: Request, role: str, guide: Any, critic: Any) -> Future[list[Sample]]:
        topic = self.models.sampling_topic(role, guide, critic, request.max_new_tokens)
        return self._send("sample", topic, vars(request))

    def read(self, groups: Sequence[TrajectoryGroup], role: str, names: Sequence[str]) -> Future[Any]:
        plain = [(group.prompt, [vars(x) for x in group.trajectories]) for group in groups]
        return self._send("read", (role, tuple(names)), plain)

    def next_rows(self, count: int) -> Future[list[Row]]:
        return self._send("rows", None, count)

    def start(self, program: Program, row: Row, key: Key, order: int, defaults: SampleDefaults) -> Future[list[Group]]:
        """Starts a job. The hosts take turns, if all of them have the program."""
        host = order % self._hosts
        if host == self._host or not self._names.is_known(program):
            return self._launch(program, row, key, order, defaults, as_groups)
        payload = self._names.of(program), to_bytes(row), key, order, _with_guide(vars(defaults), self._names.of)
        return self._send("job", host, payload)

    def track(self, job: Job) -> None:
        """Notes the running task, to end it with the session."""
        if (task := asyncio.current_task()) and task not in self._tasks:
            self._tasks[task] = job
            task.add_done_callback(lambda done: self._tasks.pop(done, None))
        if self._is_closed:
            raise asyncio.CancelledError

    def fail(self, error: BaseException) -> None:
        """Ends the session on all hosts at the next tick."""
        self._failure = self._failure or error
        self._news.set()

    def _send(self, kind: str, topic: Any, payload: Any) -> Future[Any]:
        ticket = self._host, next(self._tickets)
        future = self._futures[ticket] = Future()
        self._outbox.put(_Message(kind, ticket, topic, payload))
        self._news.set()
        if self._is_closed:
            future.cancel()
        return future

    def _launch(
        self,
        program: Program,
        subject: Any,
        key: Key,
        order: int,
        defaults: SampleDefaults,
        check: Callable[[Any], Any],
    ) -> Future[Any]:
        job = Job(self, program, subject, key, order)
        self._jobs.append(job)
        return self._on_loop(job.run(LM(job, job.row, defaults), check))

    def _on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _call_judge(self, function: RewardFunction, keywords: dict[str, Any]) -> Any:
        """Calls a judge where it must run: on the mesh, in the caller's thread or, if it is async, right here."""
        if function.on_mesh:
            assert self.inputs.grader
            return self._send("judge", self.inputs.grader.functions.index(function), keywords).result()
        if function.is_async:
            return function.call(keywords)
        ticket = -1, next(self._tickets)
        future = self._futures[ticket] = Future()
        future.add_done_callback(lambda _: self._futures.pop(ticket, None))
        self._for_caller.put((functools.partial(function.call, keywords), future))
        if self._is_closed:
            future.cancel()
        return future.result()

    # The caller's thread.

    def run(self, rows: Sequence[Row], check: Callable[[Any], Any], keep_results_local: bool) -> RolloutOutputs:
        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                raise UserError("A program or an async function cannot start a run. Use lm.run.")
        self._loop.set_task_factory(make_task)
        key, first, defaults = as_key(self.inputs.key), self.inputs.first, self.inputs.defaults
        if self._program.is_by_row:
            own = own_share(len(rows))
            jobs = list(zip(rows[own.start : own.stop], row_keys(key, first + own.start, len(own)), own, strict=True))
        else:
            jobs = [(list(rows), row_keys(key, first, 1)[0] if first else key, -1)] * (self._host == 0)  # type: ignore[list-item]
        futures = [self._launch(self._program, *job, defaults, check) for job in jobs]

        with handed_over() as take_over:
            driver = run_in_thread(functools.partial(contextvars.copy_context().run, self._drive, futures, take_over))
            driver.add_done_callback(lambda _: self._for_caller.put(None))
            try:
                self._serve_caller()
            except BaseException as error:
                self.fail(UserError(f"The run was interrupted ({type(error).__name__})."))
                wait([driver], _PROMPT_SECONDS)
                raise
            finally:
                self._close()
            driver.result()
        return self._collect([future.result() for future in futures], self._hosts > 1 and not keep_results_local)

    def _serve_caller(self) -> None:
        for call, future in iter(self._for_caller.get, None):
            try:
                if not self._failure:
                    set_result(future, call())
            except Exception as error:
                future.set_exception(error)

    def _close(self) -> None:
        """Frees the engines, and gives the tasks that are left a moment to clean up."""
        self._is_closed = True
        self.models.close()
        for future in list(self._futures.values()):
            future.cancel()

        async def cancel_tasks() -> None:
            if tasks := list(self._tasks):
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

        if not self._tasks:
            return
        cleaning, answer = self._on_loop(cancel_tasks()), self._on_loop(asyncio.sleep(0))
        if not (wait([answer], _PROMPT_SECONDS).done and wait([cleaning], _CLEAN_UP_SECONDS).done):
            abandon_hung_code()

    def _collect(self, results: list[Any], shares_results: bool) -> RolloutOutputs:
        """Gives every host the changes of state and the logs of all, and their results if it `shares_results`."""

        def own_part() -> Any:
            with self._blaming_program():
                drafts = [(x.order, x.key, x.row and x.row.number, x.draft) for x in self._jobs if x.draft is not None]
                changes = [(*place, [tuple(x) for x in draft.changes()]) for *place, draft in drafts]
                # State always goes through bytes, so that a resumed run sees just what an unbroken one does.
                return to_bytes(results) if shares_results else None, to_bytes(changes), self.log.means, self.log.sums

        parts, log = gather(own_part), RolloutLog()
        if shares_results:
            results = [x for part in parts for x in from_bytes(part[0], self.models.codecs)]
        drafts = sorted((x for part in parts for x in from_bytes(part[1], self.models.codecs)), key=lambda x: x[:2])
        for *_, means, sums in parts:
            log.include(means, sums)
        with self._blaming_program():
            state = merge(self.inputs.state, [(row, [Change(*x) for x in changes]) for *_, row, changes in drafts])
        return RolloutOutputs(results, state, log)

    @contextlib.contextmanager
    def _blaming_program(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            user_program = next((x for x in self._program.parts() if x.label), None)
            if user_program is None:
                raise
            raise type(error)(f"{user_program} failed: {error}") from error

    # The driver's thread.

    def _drive(self, futures: Sequence[Future[Any]], take_over: Callable[[], None]) -> None:
        take_over()
        running = set(futures)

        def finish(future: Future[Any]) -> None:
            self._note_failure(future)
            running.remove(future)
            self._news.set()

        def report() -> list[Any]:
            is_done = not running
            self._raise_failure()
            return [is_done, list(map(list, drain(self._outbox)))]

        for future in futures:
            future.add_done_callback(finish)
        self._news.set()
        pause = _FIRST_PAUSE
        while True:
            if self._news.is_set():
                self._news.clear()
                self._let_programs_run()
            if self.scorer:
                self.scorer.flush()
            reports = gather(report)
            if all(is_done for is_done, _ in reports):
                return
            messages = [_Message(*x) for _, own in reports for x in own]
            with self._blaming_program():
                self._serve(messages)
                is_busy = self.models.is_busy
                for ticket, samples in self.models.tick():
                    self._deliver(ticket, samples)
            if messages or is_busy:
                pause = _FIRST_PAUSE
            else:  # The pause only spares the CPU. What the hosts do depends on the messages.
                self._news.wait(pause if self._hosts > 1 else _LONGEST_PAUSE)
                pause = min(_PAUSE_GROWTH * pause, _LONGEST_PAUSE)

    def _let_programs_run(self) -> None:
        """Waits until the programs have acted on the last results, so that what is ready together is sent together."""

        async def pass_by() -> None:
            for _ in range(_SETTLING_PASSES):
                await asyncio.sleep(0)

        if self._settling is None or self._settling.done():
            self._settling = self._on_loop(pass_by())
            wait([self._settling], _SETTLING_SECONDS)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
        now = time.monotonic()
        if now - self._last_check < _SECONDS_BETWEEN_CHECKS:
            return
        self._last_check = now
        if hanging := [job for job in list(self._jobs) if job.is_hanging(now)]:
            blocking = self._tasks.get(asyncio.current_task(self._loop))  # type: ignore[arg-type]
            abandon_hung_code()
            raise (blocking or hanging[0]).error(
                f"has neither returned nor called lm for {self.settings.timeout:g} seconds. "
                "If it is only slow, raise rollout.timeout."
            )

    def _serve(self, messages: Sequence[_Message]) -> None:
        batches = collections.defaultdict(list)
        for message in messages:
            if message.kind == "sample":
                self.models.submit(message.ticket, message.topic, message.payload, message.ticket[0] == self._host)
            elif message.kind == "rows":
                self._deliver(message.ticket, self.inputs.next_rows(message.payload))
            elif message.kind == "job" and message.topic == self._host:
                self._take_job(message)
            elif message.kind == "result" and message.topic[0] == self._host:
                self._deliver(message.topic, from_bytes(message.payload, self.models.codecs))
            elif message.kind in ("read", "judge"):
                batches[message.kind, message.topic].append(message)
        for (kind, topic), batch in batches.items():
            results = (self.models.read if kind == "read" else self.models.judge)(topic, [x.payload for x in batch])
            for message, result in zip(batch, results, strict=True):
                self._deliver(message.ticket, result)

    def _deliver(self, ticket: Any, result: Any) -> None:
        if future := self._futures.pop(ticket, None):
            set_result(future, result)
            self._news.set()

    def _note_failure(self, job: Future[Any]) -> bool:
        """Whether a job that is done has failed. That ends the session."""
        if job.cancelled():
            self.fail(UserError(f"{self._program} was cancelled, or let a CancelledError of its own pass."))
        elif error := job.exception():
            self.fail(error)
        return job.cancelled() or job.exception() is not None

    def _take_job(self, message: _Message) -> None:
        """Runs a job for another host, and sends back its groups."""
        program, row, key, order, defaults = message.payload
        defaults = SampleDefaults(**_with_guide(defaults, self._names.find))

        def reply(future: Future[bytes]) -> None:
            if not self._note_failure(future):
                self._outbox.put(_Message("result", message.ticket, message.ticket, future.result()))

        program, row = self._names.find(program), from_bytes(row, self.models.codecs)
        job = self._launch(program, row, key, order, defaults, lambda result: to_bytes(as_groups(result)))
        job.add_done_callback(reply)


def _with_guide(defaults: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """The defaults with their guide and critics converted to or from names."""
    critics = tuple(map(convert, as_tuple(defaults["critic"])))
    return {**defaults, "guide": convert(defaults["guide"]), "critic": critics}
