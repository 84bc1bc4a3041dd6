"""Writes a run's numbers: JSON Lines, TensorBoard, Weights & Biases and the progress bar. One host does so."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ml_collections import ConfigDict
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tqdm.auto import tqdm

from jaxrl_lm import files
from jaxrl_lm.errors import TemporaryError, UserError, import_extra, say, summarize
from jaxrl_lm.files import to_json, write_atomically
from jaxrl_lm.hosts import on_leader
from jaxrl_lm.training._binding import POLICY
from jaxrl_lm.training._folder import RunFolder, append_record, read_records

History = Sequence[tuple[int, dict[str, float]]]  # What was logged before a resume, by step.

_HEADLINES = ("loss", "reward", "kl", "accuracy")
_FLUSH_SECONDS = 30


class Logs(contextlib.ExitStack):
    """The logs of a run that goes on after step `done`. What was logged later is dropped: it runs again.

    An object in a bucket cannot be appended to, so the logs of a remote folder are kept here and uploaded whole.
    Write through `on_leader`, so that all hosts learn of a write that fails.
    """

    def __init__(self, folder: RunFolder, config: ConfigDict, done: int, steps: int, source: str) -> None:
        super().__init__()
        self._folder, self._local, self._config, self._source = folder, folder, config, source
        self._done, self._steps, self._flushed = done, steps, 0.0
        self._sinks: list[Callable[[int, dict[str, float]], None]] = []
        self._uploaded: dict[Path, int] = {}  # Sizes.
        self._wandb_has_failed = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.push(self)
            on_leader(self._open)
            undo.pop_all()
        return self

    def _open(self) -> None:
        folder, config, done = self._folder, self._config, self._done
        metrics, evaluations = (
            [record for record in read_records(path) if done and record["step"] <= done]
            for path in (folder.metrics, folder.evaluations)
        )
        if files.is_remote(folder.path):
            self._local = RunFolder(self.enter_context(tempfile.TemporaryDirectory(prefix="jaxrl-lm-")))
            files.remove(folder.tensorboard)
        else:
            shutil.rmtree(folder.tensorboard, ignore_errors=True)
        for path, records in ((self._local.metrics, metrics), (self._local.evaluations, evaluations)):
            write_atomically(path, "".join(to_json(record) + "\n" for record in records))
        history = [(x["step"], _tagged(x, "train")) for x in metrics]
        history += [(x["step"], _tagged(x["metrics"], "eval")) for x in evaluations]
        history.sort(key=lambda x: x[0])
        if config.tensorboard:
            self._add_tensorboard(history)
        if config.wandb_project:
            self._add_wandb(config.wandb_project, history)
        self.flush()
        self.callback(self._flush_if_possible)
        interval = 0.1 if sys.stderr.isatty() else 5
        bar = tqdm(total=self._steps, initial=done, unit="step", mininterval=interval, disable=not config.progress)
        self._bar = self.enter_context(bar)

    def _add_tensorboard(self, history: History) -> None:
        """SummaryWriter writes from a thread. On a full disk that dies, and the run then waits for it for ever."""
        self._local.tensorboard.mkdir(exist_ok=True)
        writer = EventsWriter(str(self._local.tensorboard / "events"))
        self.callback(writer.close)

        def write(step: int, values: dict[str, float]) -> None:
            summary = {"value": [{"tag": name, "simple_value": x} for name, x in values.items()]}
            writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
            writer.flush()

        self._sinks.append(write)
        for step, values in history:
            write(step, values)

    def _add_wandb(self, project: str, history: History) -> None:
        """W&B only mirrors the run's own logs, so none of its failures ends the run. A resume sends what it missed."""
        wandb, record = import_extra("wandb"), self._folder.record()
        with self._surviving_wandb():
            run = wandb.init(
                project=project,
                group=self._folder.path.name,
                id=os.environ.get("WANDB_RUN_ID") or record["id"],
                resume="allow",
                allow_val_change=True,
                dir=self._local.path,
                config=record,
            )
            first = getattr(run, "step", 0)  # W&B refuses the steps before this, which it has already.

            def write(step: int, values: dict[str, float]) -> None:
                if step >= first:
                    with self._surviving_wandb():
                        run.log(values, step=step)

            self.callback(self._surviving_wandb()(run.finish))
            self._sinks.append(write)
            for step, values in history:
                write(step, values)

    @contextlib.contextmanager
    def _surviving_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its client raises many kinds.
            if not self._wandb_has_failed:
                say(f"Weights & Biases failed ({summarize(error)}). The run goes on, with its own logs.")
            self._wandb_has_failed = True

    def _send(self, step: int, values: Mapping[str, Any], prefix: str) -> None:
        for sink in self._sinks:
            sink(step, _tagged(values, prefix))

    def step(self, record: dict[str, Any]) -> None:
        append_record(self._local.metrics, record)
        self._send(record["step"], record, "train")
        self._bar.set_postfix_str(self._headlines(record), refresh=False)
        self._bar.update()
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            with contextlib.suppress(TemporaryError):  # The next upload has these lines too.
                self.flush()

    def evaluation(self, record: dict[str, Any]) -> None:
        append_record(self._local.evaluations, record)
        self._send(record["step"], record["metrics"], "eval")
        self.flush()
        if record["metrics"]:
            say(f"Held out, step {record['step']}: {self._headlines(record['metrics'])}")

    def flush(self) -> None:
        """Makes what was logged outlast this machine. A checkpoint must not be ahead of it."""
        self._folder.check_owner()
        local, self._flushed = self._local, time.monotonic()
        for file in (local.metrics, local.evaluations, *local.tensorboard.glob("*")):
            if local is self._folder:
                with file.open("ab") as opened:
                    os.fsync(opened.fileno())
            elif self._uploaded.get(file) != (size := file.stat().st_size):
                files.upload(file, self._folder.path / file.relative_to(local.path))
                self._uploaded[file] = size

    def _flush_if_possible(self) -> None:
        with contextlib.suppress(UserError, OSError):  # The run may be ending of the same cause.
            self.flush()

    def _headlines(self, values: Mapping[str, float]) -> str:
        labels = {} if self._source == POLICY else {"reward": f"reward of the {self._source}"}
        return ", ".join(f"{labels.get(name, name)} {values[name]:.3f}" for name in _HEADLINES if name in values)


def _tagged(values: Mapping[str, Any], prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": x for name, x in values.items() if name != "step" and x is not None}
