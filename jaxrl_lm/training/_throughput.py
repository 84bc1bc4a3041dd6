"""How much a step computed, and how fast."""

from collections.abc import Collection, Mapping

from jax.sharding import Mesh

from jaxrl_lm.accelerators import peak_flops
from jaxrl_lm.runtime import attention_flops, layer_weights, output_weights
from jaxrl_lm.training._binding import by_role
from jaxrl_lm.training._learner import Staged
from jaxrl_lm.training._plan import Plan


def sizes(plan: Plan, batches: Collection[Staged]) -> dict[str, float]:
    """What to log of a step on these batches, one for each stream that took part."""
    tokens = sum(x.tokens for batch in batches for x in batch.packed)
    room = [x.tokens for batch in batches for packed in batch.packed for x in packed.buckets]
    found: dict[str, float] = {"tokens": tokens, "microbatches": len(room)}
    if room:
        found["padding_share"] = 1 - tokens / sum(room)
    return found | {"model_flops": sum(_model_flops(plan, batch) for batch in batches)}


def rates(values: Mapping[str, float], seconds: float, mesh: Mesh) -> dict[str, float]:
    """From the `sizes` of a step that took so long."""
    found = {"step_seconds": seconds, "tokens_per_second": values["tokens"] / seconds}
    if peak := peak_flops(mesh.devices.flat[0].device_kind):
        found["mfu"] = values["model_flops"] / seconds / (peak * mesh.size)
    return found


def _model_flops(plan: Plan, batch: Staged) -> float:
    """The products that the batch needs. Padding, recomputation, discarded samples and rewards do not count."""
    method, packed, config = batch.method, batch.packed, plan.config
    tokens, actions = sum(x.tokens for x in packed), sum(x.actions for x in packed)
    seen = sum(x.visible for x in packed) / max(tokens, 1)

    def one_pass(role: str, is_trained: bool = False) -> float:
        model = plan.roles[method.holder(role)].model
        outputs = 0 if model.decoder.config.classifier else actions * output_weights(model)
        weights, attention = 2 * (tokens * layer_weights(model) + outputs), tokens * attention_flops(model, seen)
        return weights * (2 if config.lora.rank else 3) + 3 * attention if is_trained else weights + attention

    forward = list(by_role(batch.computed, method.roles))
    if config.source != "data":  # Each episode counts as sampled once.
        forward.append(method.role if method.stream else config.source)
    trained = method.trained if batch.weight else ()
    with_gradient = sum(one_pass(role, role in trained) for role in method.live_readouts)
    return sum(map(one_pass, forward)) + config.passes * with_gradient
