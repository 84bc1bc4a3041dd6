"""Takes a job through set-up and training on a TPU, and starts it again when something has broken it off."""

import dataclasses
import functools
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from jaxrl_lm.errors import UserError, say
from jaxrl_lm.launch._bundle import Bundle
from jaxrl_lm.launch._gcloud import Labels, Place, Rental
from jaxrl_lm.launch._resource import Condition, Resource, look
from jaxrl_lm.launch._shell import Command, CommandError, attempt, capture, show
from jaxrl_lm.launch._ssh import NOT_IN_AGENT
from jaxrl_lm.launch._verdict import Broken, Crashed, Failed, Gone, Preempted, Temporary, raise_for
from jaxrl_lm.launch._watchdog import Limits
from jaxrl_lm.launch._workers import SAVE_SECONDS, Report, Workers

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Waits:
    """In seconds."""

    poll: float = 20
    stragglers: float = 240  # After one worker has failed. JAX ends the others within 100 s.
    silence: float = 1800  # For a TPU that is not ready or does not answer.
    capacity: float = 300  # Between attempts to rent a TPU again, and after a failure that may pass.
    proven: float = 1800  # A job that has trained for so long is not failing for a mistake in its settings.
    watchdog: Limits = dataclasses.field(default_factory=Limits)


def wait_for(place: Place, labels: Labels, waits: Waits, step: Callable[[Resource], T]) -> T:
    """Tries `step` on the ready TPU until it succeeds. Raises if the TPU is lost, or out of reach for too long."""
    deadline, told = time.monotonic() + waits.silence, None
    while True:
        try:
            resource = look(place, labels)
            if resource is None or resource.condition is Condition.WITHDRAWN:
                raise Gone(f"{place.name} has been {'deleted' if resource is None else 'deleted or stopped'}.")
            if resource.condition is Condition.PREEMPTED:
                raise Preempted(f"{place.name} was preempted ({resource.state}).")
            if resource.condition is Condition.FAILED:
                raise Failed(f"The request for {place.name} ended as {resource.state}")
            if resource.condition is Condition.READY:
                return step(resource)
            if resource.condition is Condition.QUEUED:
                deadline = time.monotonic() + waits.silence
            problem = f"{place.name} is {resource.state}."
        except CommandError as error:
            problem = str(error)
            if NOT_IN_AGENT in problem:
                raise
        if time.monotonic() > deadline:
            raise UserError(f"Gave up after {waits.silence / 60:.0f} minutes without an answer. {problem}")
        if problem != told:
            say(f"Waiting: {(told := problem)}")
        time.sleep(waits.poll)


@dataclasses.dataclass
class Supervisor:
    place: Place
    rental: Rental
    bundle: Bundle
    labels: Labels  # Of the TPU. One of the same name with others is another TPU, and is left alone.
    watchdog: Path | None  # The script with which the TPU deletes itself, if it is to.
    max_restarts: int
    waits: Waits
    may_be_training: bool  # False only while it is certain that deleting the TPU would end no run.
    _is_proven: bool = False  # Whether the job has earned a second try after an error.

    def run(self, exists: bool) -> None:
        """Returns when the run has finished."""
        if not exists:
            self._rent()
        last: UserError | None = None
        for restart in range(self.max_restarts + 1):
            try:
                if isinstance(last, Preempted):
                    self._replace()
                self._set_up_and_train(pause=isinstance(last, Temporary | Crashed))
                return
            except Crashed as error:
                if not self._is_proven:
                    raise
                self._is_proven = False
                last = error
            except Broken as error:
                last = error
            if isinstance(last, Preempted):
                self._is_proven |= self.may_be_training
                self.may_be_training = False
                if not self.labels.is_mine:
                    raise UserError(f"{last} The launcher did not rent it for you, and so does not replace it.")
            if restart == self.max_restarts:
                raise Failed(f"{last} No restart is left of {restart}. The same command resumes.")
            say(f"{last} Restart {restart + 1} of {self.max_restarts}.")

    def _rent(self) -> None:
        show(self.rental.create(self.place, self.labels, self.watchdog))

    def _replace(self) -> None:
        try:
            if resource := look(self.place, self.labels):
                show(self.place.delete(resource.queued))
            self._rent()
        except CommandError as error:
            time.sleep(self.waits.capacity)
            raise Preempted(f"{self.place.name} could not be rented again: {error}") from error

    def _set_up_and_train(self, pause: bool) -> None:
        workers = self._wait(lambda x: Workers(self.place, x.nodes, self.bundle.secrets.hidden))
        resume_at = time.monotonic() + (self.waits.capacity if pause else 0)
        reports = self._wait(lambda x: workers.poll(x.hosts, None))
        while time.monotonic() < resume_at:  # These looks keep the watchdog waiting too.
            time.sleep(self.waits.poll)
            reports = self._wait(lambda x: workers.poll(x.hosts, None))
        running = [x for x in reports if x.state == "running"]
        self.may_be_training = bool(running)
        if any(x.digest != self.bundle.digest for x in running):
            raise UserError(
                f"{self.place.name} is running a job with other settings, files or code. Follow it with "
                f"{self.place.hint('logs')}, or end it with {self.place.hint('stop')}."
            )
        self._set_watchdog(workers, len(reports))
        number, phases = max(x.attempt for x in reports), ["setup", "train"]
        if running:
            say("This job is running already. Following it.")
            self._follow(workers, number, running[0].phase)
            phases = phases[phases.index(running[0].phase) + 1 :]
        for phase in phases:
            number += 1
            say(f"{'Setting up' if phase == 'setup' else 'Training on'} {len(reports)} worker(s).")
            if phase == "setup":
                self._wait(functools.partial(self._upload, workers))
            self.may_be_training = phase == "train"
            self._send(workers, workers.call("start", number, phase, self.bundle.digest))
            self._follow(workers, number, phase)

    def _set_watchdog(self, workers: Workers, hosts: int) -> None:
        """Starts one, in case the startup script has not, or calls off that of an earlier launch."""
        if not self.labels.is_temporary:
            return
        output = self._send(workers, workers.set_watchdog(self.watchdog))
        reasons = re.findall(r"@jaxrl-lm-cannot-delete (.*)", output)
        if len(reasons) >= hosts:  # One worker that can is enough.
            raise Failed(
                f"{self.place.name} cannot use the TPU API, and so could not delete itself: {reasons[0]}\nIts service "
                "account needs roles/tpu.admin and the cloud-platform scope. With --no-watchdog, only the launcher "
                "deletes it."
            )

    def _upload(self, workers: Workers, _: Resource) -> None:
        with self.bundle.with_secrets() as files:
            for command in workers.upload(files):
                capture(command, timeout=None, meanwhile=functools.partial(_visit, workers))

    def _follow(self, workers: Workers, number: int, phase: str) -> None:
        begun, deadline = time.monotonic(), float("inf")
        while True:
            reports = self._wait(lambda x: workers.poll(x.hosts, number))
            if any(x.attempt > number for x in reports):
                self.may_be_training = True
                raise UserError(f"Another launcher has taken over {self.place.name}.")
            reports = [x if x.attempt == number else _lost(x) for x in reports]
            states = {x.state for x in reports}
            if states - {"running", "0"}:
                deadline = min(deadline, time.monotonic() + self.waits.stragglers)
            elif phase == "train" and "0" in states:  # The results are written, so the others have only to exit.
                deadline = min(deadline, time.monotonic() + self.waits.silence)
            elif phase == "train" and time.monotonic() - begun > self.waits.proven:
                self._is_proven = True
            if "running" not in states or time.monotonic() > deadline:
                break
            time.sleep(self.waits.poll)
        if states != {"0"}:
            # This also looks at the TPU again, as the end of one worker may be the first sign of a preemption.
            self._send(workers, workers.call("end", min(SAVE_SECONDS, self.waits.stragglers)))
        self.may_be_training = False
        try:
            raise_for(reports, phase)
        except Broken:
            self._is_proven |= phase == "train"
            raise

    def _send(self, workers: Workers, commands: Sequence[Command]) -> str:
        meanwhile = functools.partial(_visit, workers)
        return self._wait(lambda _: "".join(capture(command, meanwhile=meanwhile) for command in commands))

    def _wait(self, step: Callable[[Resource], T]) -> T:
        return wait_for(self.place, self.labels, self.waits, step)


def _visit(workers: Workers) -> None:
    """Tells the watchdogs that the launcher is still at work."""
    for command in workers.call("visit"):
        attempt(command, timeout=120)


def _lost(report: Report) -> Report:
    """A worker that knows nothing of this attempt has lost its disk, or was never started."""
    return dataclasses.replace(report, state="lost")
