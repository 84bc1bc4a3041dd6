"""The programs that draw episodes and score them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl_lm.models import Params
from jaxrl_lm.planning import _work
from jaxrl_lm.planning._program import Program
from jaxrl_lm.runtime import Model, abstract_batch, outermost_readouts, reading_bucket, row_shards
from jaxrl_lm.sampling import Engine, EngineCalls, EngineLayout, for_sampling, pages_for, share_memory, sizes_for
from jaxrl_lm.search import Mixture
from jaxrl_lm.training import POLICY, Plan


@dataclasses.dataclass(frozen=True)
class Sampling:
    """One engine of a run."""

    name: str
    models: Sequence[Model]  # The one that is sampled from, and those that a guide reads, on the engine's mesh.
    sequences: int  # In a step. It is 0 if only evaluations sample.
    layout: EngineLayout
    calls: EngineCalls


def engines(plan: Plan, params: Mapping[str, Params]) -> list[Sampling]:
    """The engines that the config calls for. A user's program is taken to sample the role of each stream."""
    config, settings = plan.config, plan.rollouts.settings

    made: list[tuple[str, list[Model], int, Engine]] = []

    def add(name: str, roles: Sequence[str], sequences: int, guide: Mixture | None = None) -> None:
        model, *critics = models = [plan.roles[role].model.with_params(params[role]) for role in roles]
        engine = Engine(
            model,
            sequences=settings.sequences,
            memory=settings.engine_memory,
            slots=settings.slots,
            max_length=min(settings.max_length, model.decoder.config.context_length),
            stop_ids=plan.rollouts.programs.stop_ids,
            guide=guide,
            critics=critics,
            max_new_tokens=config.max_new_tokens,
        )
        made.append((name, models, sequences, engine))

    counts = {} if config.source == "data" else {config.source: settings.sequences}
    if plan.has_program:
        counts |= {method.role: settings.sequences for method in plan.streams if method.stream}
    from_reference = int(config.auxiliary == "reference")
    if "ref_rewards" in plan.streams.from_source:
        from_reference += config.ref_samples
    if from_reference:
        counts["ref"] = counts.get("ref", 0) + config.batch_size * from_reference
    for role, count in counts.items():
        add(role, [role], count)
    if config.auxiliary == "mixture":
        add("mixture", [config.source, "ref"], config.batch_size, Mixture(config.mixture))
    if settings.engine_memory is not None:
        share_memory([engine for *_, engine in made], settings.engine_memory)
    if config.eval.samples and POLICY not in counts:
        add(f"{POLICY} (evaluation)", [POLICY], 0)
    return [
        Sampling(name, [_as_sampled(x, engine.layout) for x in models], sequences, engine.layout, engine.calls())
        for name, models, sequences, engine in made
    ]


def _as_sampled(model: Model, layout: EngineLayout) -> Model:
    decoder, mesh = for_sampling(model, layout.tensor)
    return dataclasses.replace(model, decoder=decoder, mesh=mesh)


def sampling_programs(plan: Plan, found: Sequence[Sampling]) -> Iterator[Program]:
    """Each engine's programs, as if every context and every sample were as long as it can be."""
    config, length = plan.config, plan.rollouts.settings.max_length
    sizes, turns = sizes_for(plan.policy.mesh), config.env.max_turns if config.env.fn else 1
    context = length - config.max_new_tokens
    for engine in found:
        name, calls, in_step = engine.name, engine.calls, engine.sequences > 0
        mesh, slots = engine.models[0].mesh, engine.layout.slots
        # The engines of a step live side by side.
        others = [x.calls.resident for x in found if x is not engine and x.sequences and in_step]
        beside = others, calls.resident
        # A group shares its prompt, unless it plays in an environment or is spread over shards.
        spread = math.ceil(engine.sequences * row_shards(mesh) / slots)
        contexts = engine.sequences if config.env.fn else min(max(config.batch_size, spread), engine.sequences)
        prefills = math.ceil(contexts * pages_for(mesh, context) / (row_shards(mesh) * sizes.prefill))
        for i, model in enumerate(engine.models):
            own = f"the reference for {name}" if i else name
            work = _work.gathering(model)
            yield Program(
                f"gather {own}", "decoding", *calls.gather[i], (others, calls.resident[0][:i]), int(in_step), work
            )
            yield Program(
                f"prefill {own}", "decoding", *calls.prefill[i], beside, prefills, _work.prefilling(model, context)
            )
        steps = config.max_new_tokens if len(engine.models) > 1 else sizes.page
        ticks = math.ceil(engine.sequences / slots) * turns * config.max_new_tokens / steps
        filled = length - config.max_new_tokens / 2
        work = _work.total(*(_work.decoding(model, slots, filled, steps) for model in engine.models))
        yield Program(f"sample {name}", "decoding", *calls.decode, beside, math.ceil(ticks), work)


def scoring_program(plan: Plan, name: str, model: Model, beside: Any) -> Program:
    """As if its tokenizer made of each episode as many tokens as the policy's does."""
    longest = min(plan.config.max_length, model.decoder.config.context_length)
    groups, group_size = plan.rollouts.programs.shape[:2]
    bucket = reading_bucket(model.mesh, longest, group_size * longest)
    names = ("value_after",) if model.decoder.config.classifier else ("logp",)
    batch = abstract_batch((bucket.rows, 1, bucket.length), bucket, model.mesh)
    arguments = model.decoder, model.mesh, model.params, batch, names, 1.0
    rows = groups * math.ceil(group_size / (bucket.length // longest))  # Groups do not share rows.
    runs = math.ceil(rows / bucket.rows)
    work = _work.over_rows(model, bucket, 0, longest / 2)
    return Program(f"score by {name}", "rows", outermost_readouts(model.mesh), arguments, beside, runs, work)
