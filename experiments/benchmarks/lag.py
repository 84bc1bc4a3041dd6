"""Counts the decode ticks and the prefill of a step's sampling, for several values of `rollout.max_lag`.

A small untrained model ends each sample with a fixed chance at each token, so lengths are geometric: the longest of a
batch is several times the mean. Every lag gets the same rows and slots, and the weights stay as they are. All steps
count, the first too, and so does the sampling for batches that the run never reaches.
"""

import argparse
import collections
import dataclasses
import datetime
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jaxrl_lm
from jaxrl_lm.config import resolve
from jaxrl_lm.sampling import Engine, Request
from jaxrl_lm.training import Trainer, set_up

sys.path.insert(0, str(Path(__file__).parent.parent))
from scratch_model import write_model


def no_reward(completions: list[str]) -> list[float]:
    return [0.0] * len(completions)


def count(settings: dict[str, Any]) -> dict[str, float]:
    """The means over a run's steps."""
    config = resolve(jaxrl_lm.get_config("reinforce"), settings, jaxrl_lm.get_config)
    trainer, totals = Trainer(set_up(config, datetime.date.today())), collections.Counter[str]()
    tick, submit = Engine.tick, Engine.submit

    def counted_tick(engine: Engine) -> Any:
        totals["ticks"] += 1
        return tick(engine)

    def counted_submit(engine: Engine, ticket: Any, request: Request, *options: Any) -> None:
        totals["context_tokens"] += len(request.context)  # At most this many are prefilled, as some are in the cache.
        submit(engine, ticket, request, *options)

    state = trainer.first_state()
    with mock.patch.multiple(Engine, tick=counted_tick, submit=counted_submit):
        for step in range(config.steps):
            drawn = trainer.create_train_batch(state)
            state = dataclasses.replace(
                state, step=step + 1, position=drawn.position, program_state=drawn.program_state
            )
            arrays = drawn.streams[""].arrays
            totals["episodes"] += int(arrays["mask"].any(-1).sum())
            totals["tokens"] += int(arrays["mask"].sum())
            totals["stale_tokens"] += int((arrays.get("lag", 0) * arrays["mask"] > 0).sum())
    return {name: round(x / config.steps, 1) for name, x in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 1, 2, 4])
    parser.add_argument("--slots", type=int, nargs="+", default=[32], help="a step starts 32 samples")
    parser.add_argument("--mean", type=int, default=100, help="the mean length of a sample, at least 100")
    parser.add_argument("--max-new-tokens", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(
            Path(folder), layers=1, width=32, vocabulary=args.mean + 1, context=args.max_new_tokens + 16
        )
        settings = {"model.path": str(model), "data.path": [{"prompt": f"Row {i}"} for i in range(400)]}
        settings |= {"data.chat": False, "reward.fn": no_reward, "batch_size": 4, "group_size": 8, "steps": args.steps}
        settings |= {"temperature": 100.0, "max_new_tokens": args.max_new_tokens, "compute_dtype": "float32"}
        for slots in args.slots:
            for lag in args.lags:
                counts = count(settings | {"rollout.slots": slots, "rollout.max_lag": lag})
                print(json.dumps({"slots": slots, "max_lag": lag} | counts), flush=True)


if __name__ == "__main__":
    main()
