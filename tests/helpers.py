import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.config import resolve
from jaxrl_lm.rollouts import best_first, run_programs
from jaxrl_lm.training import Trainer, set_up
from jaxrl_lm.training._step import TrainState

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "jaxrl_lm.cli"]
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_triton = pytest.mark.skipif(jax.__version_info__ >= (0, 12, 2), reason="this JAX has no Pallas on Triton")
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HASTY_XLA_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it does not know, and later versions drop this one.
    HASTY_XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"


def flat(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def distance(actual, expected):
    """The error relative to the global norm."""
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


def rounded_products(lowered):
    """The products of float32 arrays whose operands a GPU would round to TensorFloat-32, and a TPU to bfloat16."""
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    return [x for x in products if "f32>) ->" in x and "HIGHEST" not in x]


def single_device():
    return jaxrl_lm.make_mesh(devices=jax.devices()[:1])


def trainer_for(recipe, settings):
    return Trainer(set_up(resolve(jaxrl_lm.get_config(recipe), settings, jaxrl_lm.get_config), datetime.date.today()))


def roll_out(setup, examples, params=None, seed=0, program=None, memory=None):
    """The batch that a run's program, or another, makes of these examples. Data alone needs no `params`."""
    rollouts, params = setup.rollouts, {name: x.model.params for name, x in setup.roles.items()} | (params or {})
    inputs = rollouts._inputs(TrainState(0, 0, params, {}, memory or {"": {}}), jax.random.key(seed))
    rows = list(map(rollouts.rows.of, examples))
    outputs = run_programs(program or rollouts.spec.training, rows, rollouts.settings, inputs)
    groups = [best_first(group) for groups in outputs.results for group in groups]
    return rollouts.pad(groups, "", rollouts.spec.shape)


def pack_groups(trainer, groups):
    """The minibatches of these groups, in the shape that the run expects."""
    return trainer.setup.pack(groups, trainer.setup.rollouts.spec.shape)


def without_timing(metrics):
    """`model_flops` goes too, as it depends on what the reference cache holds."""
    timing = ("step_seconds", "tokens_per_second", "model_flops")
    return [{key: x for key, x in record.items() if key not in timing} for record in metrics]


def assert_resumed_with_the_same_metrics(resumed, unbroken):
    """A resumed run draws the samples behind `ref_rewards` again, so only then may it count more tokens."""
    again, first = without_timing(resumed), without_timing(unbroken)
    if "missing_ref_rewards" in first[0]:
        assert all(x.pop("sampled_tokens") >= y.pop("sampled_tokens") for x, y in zip(again, first, strict=True))
    assert again == first


def stage(name, fn, output, order=None, **hyperparameters):
    """The keys of a stage that rewrites `output`."""
    return {
        f"stages.{name}.{key}": x for key, x in {"fn": fn, "output": output, "order": order, **hyperparameters}.items()
    }


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def records(output):
    """The JSON objects that a command printed."""
    return [json.loads(line) for line in output.out.splitlines()]


def tiered(values, *, quick=(), slow=()):
    """Parameters of which only those named run in CI. The others run under `make verify`."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(x, marks=marks.get(x, pytest.mark.verify)) for x in values]


def run(command, **options):
    """Runs a command to its end, and fails with its output if it does."""
    result = subprocess.run([*map(str, command)], text=True, capture_output=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def without_compilation_cache():
    return {key: x for key, x in os.environ.items() if not key.startswith(("JAX_COMPILATION", "JAX_PERSISTENT"))}


def vowels(completions, **_):
    """A reward function."""
    return [float(sum(letter in "aeiouAEIOU" for letter in text)) + 0.01 * len(text) for text in completions]
