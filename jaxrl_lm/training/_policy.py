"""The policy of a config, with the defaults that depend on it."""

from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxrl_lm.errors import UserError
from jaxrl_lm.runtime import Model, check_context, describe_model, on_cpu
from jaxrl_lm.training._tasks import with_task

ANSWER_TOKENS = 1024  # The default limit on a sample that is scored. It leaves room for a worked answer.
SHOWN_TOKENS = 64


def describe_policy(config: ConfigDict, mesh: Mesh, *, shapes_only: bool = False) -> Model:
    """Also fills in the keys whose defaults depend on the model or the devices."""
    if config.model.remat is None:  # An accelerator is short of memory, and a CPU of time.
        config.model.remat = not on_cpu(mesh)
    policy = describe_model(config.model.path, mesh, config.compute_dtype, config.model.remat, shapes_only=shapes_only)
    policy = with_task(policy, config)
    # Where the data has the responses, samples are only for the report.
    wanted = SHOWN_TOKENS if config.source == "data" else ANSWER_TOKENS
    config.max_length, config.max_new_tokens = choose_lengths(policy, config.max_length, config.max_new_tokens, wanted)
    return policy


def choose_lengths(
    model: Model, max_length: int | None, max_new_tokens: int | None, wanted: int = ANSWER_TOKENS
) -> tuple[int, int]:
    """`max_length` and `max_new_tokens` with their defaults. A sample gets `wanted` tokens, or half of the room."""
    wanted = max_new_tokens or wanted
    max_length = check_context(model, max_length, default=max(1024, 2 * wanted))
    max_new_tokens = max_new_tokens or min(max_length // 2, wanted)
    if max_new_tokens >= max_length:
        raise UserError(f"max_new_tokens={max_new_tokens} leaves no room for a prompt in max_length={max_length}.")
    return max_length, max_new_tokens
