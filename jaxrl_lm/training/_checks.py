"""Checks a method by tracing its functions on blank arrays.

That is done before any weights are read, except with a rollout program: only its batches show which arrays it sets.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm import values
from jaxrl_lm import vocabulary as built_in
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.runtime import READOUTS, WIDE_OUTPUTS
from jaxrl_lm.signatures import checked_indices
from jaxrl_lm.training._arrays import BOOTSTRAP, OLD, RAW_REWARD, array_names
from jaxrl_lm.training._binding import Arrays
from jaxrl_lm.training._chains import output_of
from jaxrl_lm.training._method import MEMORY, Method, inputs_of
from jaxrl_lm.training._reader import per_action

# Arrays that only some sources and stages make. A function may ask for one optionally, by giving it a default.
_SOMETIMES: tuple[str, ...] = (
    "reward",
    "sampler_logp",
    "preference",
    "advantage",
    "returns",
    "kind",
    "lag",
    "pair_weight",
    "data_label",
)
_SOMETIMES += (RAW_REWARD, "reward_terms", "answer", "data_margin", "tool_calls", *values.__all__)
# What a program's batch has without the program's asking, so that a stage may replace it unread.
_REPLACEABLE = {"mask", "turn", "terminated", "sampler_logp", "reward", "preference", "answer"}

_NOT_BY_ACTION = ("preference", "reward_terms")  # Their last axis may be as long as T by chance.


def check_signatures(method: Method) -> None:
    """Checks what does not depend on the batch: the names of stages, and which functions take logits or memory."""
    wide = array_names(method.roles, WIDE_OUTPUTS)
    outputs, fixed = set(map(output_of, method.stages)), made_by_trainer(method)
    if taken := (outputs & {RAW_REWARD, *fixed, *method.vocabulary}) | (method.vocabulary.keys() & fixed):
        raise UserError(f"A stage or a vocabulary function cannot be named {min(taken)}. Give it another name.")
    _check_vocabulary(method, wide - array_names([OLD], WIDE_OUTPUTS))
    for function in (*method.stages.values(), *method.losses, *method.metrics.values()):
        if logits := wide & function.inputs.keys():
            raise UserError(
                f"{function} takes {min(logits)}, which only a vocabulary function gets: it is too large for a whole "
                "batch. Set vocabulary.NAME.fn to a function that reduces it to one number per action, and take NAME."
            )
    for stage in method.stages.values():
        if MEMORY in stage.required:
            raise UserError(f"{stage} takes {MEMORY}, so it needs a default: the value to start from.")


def check_trains(method: Method) -> None:
    if not method.trained:
        loss = f"The loss of the stream {method.stream}" if method.stream else "The loss"
        raise UserError(
            f"{loss} takes no readout such as logp or critic_value, so it cannot train the policy or a role."
        )


def check_batch(
    method: Method, arrays: Arrays, vocab_size: int, config: ConfigDict, other_names: Iterable[str] = ()
) -> Method:
    """Checks a method against the arrays of a batch, and gives it the `batch_axes` of its stages' results.

    `other_names` are arrays that the batch would have if a function took them.
    """
    blank = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    has_program = config.rollout.fn is not None
    if has_program:
        _check_program_arrays(method, blank.keys())
    blank |= jax.eval_shape(lambda: {"step": jnp.int32(0), "key": jax.random.key(0)})
    _check_names(method, blank, other_names, has_program)
    _check_shapes(method, blank, vocab_size)
    return dataclasses.replace(method, batch_axes=_batch_axes(method, blank)) if config.minibatches > 1 else method


def check_with_zeros(
    method: Method, arrays: Arrays, unset: Collection[str], vocab_size: int, config: ConfigDict
) -> tuple[Method, Arrays]:
    """`check_batch` for a program's batch in which no episode carries the arrays `unset`, and zeros for those.

    Nothing says whether one is by episode, action or group, so it gets the first form that the method traces with.
    """
    shape = arrays["mask"].shape
    forms = [np.zeros(shape[:rank], dtype) for dtype in (np.float32, bool, np.int32) for rank in (2, 3, 1)]
    errors = []
    for chosen in itertools.product(forms, repeat=len(unset)):
        zeros = dict(zip(unset, chosen, strict=True))
        try:
            return check_batch(method, arrays | zeros, vocab_size, config), zeros
        except UserError as error:
            errors.append(error)
    raise errors[0]


def check_ignores_padding(method: Method, arrays: Arrays, usual: int) -> None:
    """Refuses a method that depends on T, in a batch whose T has grown past the `usual` one.

    One long episode would otherwise change the objective of all the others. It is tried on made-up numbers for
    the first `usual` actions, with and without the further padding.
    """
    shape, rng = arrays["mask"].shape, np.random.default_rng(0)
    by_action = {name: x for name, x in arrays.items() if x.shape == shape and name not in _NOT_BY_ACTION}
    made_up = method.readout_shapes(shape) | {name: shape for name in ("reward", "sampler_logp") if name in arrays}
    for name, own in made_up.items():
        by_action[name] = (rng.uniform(-1, -0.9, own).T * arrays["mask"].T).T.astype(np.float32)
    if "reward" in by_action:
        by_action["reward"] *= rng.normal(size=(*shape[:2], 1)).astype(np.float32)

    @jax.jit
    def results(batch: Arrays) -> list[jax.Array]:
        staged = method.run_stages(batch, method.first_memory())[0]
        mask, own = (
            batch["mask"],
            (staged[name] for name in map(output_of, method.stages) if name not in _NOT_BY_ACTION),
        )
        actions = [jnp.where(mask, x, 0)[..., :usual] for x in own if x.shape == mask.shape]
        return [method.loss_terms(staged)["loss"], *actions]

    def padded_to(length: int) -> Arrays:
        padding = [(0, 0), (0, 0), (0, length - usual), (0, 0)]
        cut = {name: np.pad(x[:, :, :usual], padding[: x.ndim]) for name, x in by_action.items()}
        return arrays | cut | {"step": np.int32(0), "key": jax.random.key(0)}

    pairs = zip(results(padded_to(usual)), results(padded_to(shape[2])), strict=False)
    if not all(np.allclose(*pair, rtol=1e-3, atol=1e-4, equal_nan=True) for pair in pairs):
        raise UserError(
            f"rollout.fn returned an episode of more than {usual} actions, so T would grow to {shape[2]} in this step. "
            "But the method depends on T, as a length penalty or a constant denominator does. Set rollout.max_actions "
            "to the most actions that an episode can have."
        )


def made_by_trainer(method: Method) -> set[str]:
    """The names that a method's functions can take whatever the batch."""
    return array_names(method.roles, (*READOUTS, BOOTSTRAP, *WIDE_OUTPUTS)) | {"step", "key", MEMORY}


def _check_program_arrays(method: Method, names: Collection[str]) -> None:
    """Refuses an array of a rollout program that the trainer would replace unread."""
    if taken := {*made_by_trainer(method), *method.vocabulary} & set(names):
        raise UserError(f"rollout.fn sets {min(taken)}, which is the name of a readout. Give its array another name.")
    if replaced := (method.made & set(names)) - _REPLACEABLE:
        name = min(replaced)
        stage = next(x for link, x in method.stages.items() if output_of(link) == name)
        raise UserError(
            f"rollout.fn sets {name}, but {stage} replaces it without reading it. Set {stage.section}.fn to None, or "
            "give the program's array another name."
        )


def _check_names(method: Method, blank: Arrays, other_names: Iterable[str], has_program: bool) -> None:
    """Checks that every array which is taken exists, and that the loss trains something."""
    readouts = array_names(method.roles, (*READOUTS, BOOTSTRAP))
    outputs = {name: output_of(name) for name in method.stages}
    blank = blank | ({RAW_REWARD: blank["reward"]} if "reward" in blank else {})
    if taken := method.vocabulary.keys() & blank.keys():
        raise UserError(f"A stage or a vocabulary function cannot be named {min(taken)}. Give it another name.")
    available = {*blank, *readouts, *other_names, *outputs.values(), *method.vocabulary, *built_in.__all__}
    unmade = set(outputs.values()) - blank.keys()
    for name, stage in method.stages.items():
        stage.check_inputs({*_SOMETIMES, *available}, available - unmade | {MEMORY}, has_program)
        unmade.discard(outputs[name])
    for function in (*method.losses, *method.metrics.values()):
        function.check_inputs({*_SOMETIMES, *available}, available, has_program)
    check_trains(method)
    if not has_program:  # A program's batch has a reward and a preference, whether or not the method needs them.
        _check_all_is_used(method, blank)


def _check_all_is_used(method: Method, blank: Arrays) -> None:
    """Refuses auxiliary episodes that no loss tells from the others, and a stage that replaces an array in vain."""
    outputs = {name: output_of(name) for name in method.stages}
    reached = inputs_of(method.losses)
    if "kind" in blank and "kind" not in reached | inputs_of(
        x for k, x in method.stages.items() if outputs[k] == "mask"
    ):
        raise UserError(
            "The auxiliary or replayed episodes would be trained on like the others, as no loss takes kind. "
            "Use one that does, or set auxiliary and selection.replay.fn to None."
        )
    for link, stage in reversed(list(method.stages.items())):
        if (name := outputs[link]) in reached:
            reached |= set(stage.inputs)
        elif name in blank:
            raise UserError(
                f"{stage} replaces {name}, but the loss does not depend on {name}, and the order of the episodes "
                "is the source's. Use a loss that takes it or preference, or remove the stage."
            )


def _check_vocabulary(method: Method, wide: set[str]) -> None:
    for function in method.vocabulary.values():
        for name in function.inputs.keys() - {*wide, "action", "step"}:
            raise UserError(
                f"{function} takes {name}.{did_you_mean(name, wide)} A vocabulary function can take action, logits, "
                "q_logits and q2_logits, and ROLE_logits and the like for any role but old. "
                "Another model becomes a role through roles.NAME.path."
            )
        if not function.inputs.keys() & wide:
            raise UserError(f"{function} takes no logits. Make it a stage.")


def _with_readouts(method: Method, arrays: Arrays) -> Arrays:
    shapes = method.readout_shapes(arrays["mask"].shape)
    return arrays | {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def _batch_axes(method: Method, blank: Arrays) -> dict[str, tuple[int, ...]]:
    """The axes of each stage's result that run over the prompts. Tracing at two batch sizes rules out coincidence."""

    def results(size: int) -> Arrays:
        arrays = {
            name: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) if x.shape else x for name, x in blank.items()
        }
        return jax.eval_shape(lambda x: method.run_stages(x, method.first_memory())[0], _with_readouts(method, arrays))

    size = len(blank["mask"])
    single, double = results(size), results(2 * size)
    axes = {}
    for name in map(output_of, method.stages):
        lengths = zip(single[name].shape, double[name].shape, strict=False)
        axes[name] = tuple(axis for axis, pair in enumerate(lengths) if pair == (size, 2 * size))
    return axes


def _check_shapes(method: Method, blank: Arrays, vocab_size: int) -> None:
    """Traces every function."""
    chunk = dict.fromkeys(
        array_names(method.roles, WIDE_OUTPUTS), jax.ShapeDtypeStruct((2, 3, vocab_size), jnp.float32)
    )
    chunk |= {"action": jax.ShapeDtypeStruct((2, 3), jnp.int32), "step": blank["step"]}
    with checked_indices():
        jax.eval_shape(lambda x: [per_action(function, x) for function in method.vocabulary.values()], chunk)
        arrays = _with_readouts(method, blank)
        jax.eval_shape(lambda x: method.measure(method.run_stages(x, method.first_memory())[0]), arrays)
