"""Keeps the learning rate's warm-up and decay where they were when a resumed run is given another length."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl_lm.errors import UserError
from jaxrl_lm.training._optimizer import learning_rate, role_settings
from jaxrl_lm.training._plan import Plan


def with_schedule(plan: Plan, stored: Mapping[str, Any] | None) -> Plan:
    """`plan`, with its schedules laid out over `schedule_steps`. That key is filled in from the `stored` run."""
    config = plan.config
    settings = {role: role_settings(config, role) for role in plan.optimizers}
    settings = {role: x for role, x in settings.items() if not callable(x.learning_rate)}
    decays = any(x.schedule != "constant" for x in settings.values())
    if not decays and not any(x.warmup_fraction for x in settings.values()):
        if config.schedule_steps:
            raise UserError("schedule_steps is set, but would have no effect: there is no warm-up or decay. Remove it.")
        return plan

    if stored:
        old = stored["config"]
        before = old.get("schedule_steps") or old["steps"] or (old["epochs"] or 1) * plan.data.order.batches_per_epoch
        if config.schedule_steps not in (None, before):
            raise UserError(
                f"This run's learning rate was laid out over {before} steps, so schedule_steps cannot be "
                f"{config.schedule_steps}. Remove it to resume, or use another work directory."
            )
        if before != plan.steps:
            config.schedule_steps = before
    if not config.schedule_steps:
        return plan
    if decays and plan.steps > config.schedule_steps:
        raise UserError(
            f"With optimizer.schedule, the learning rate decays to 0 at step {config.schedule_steps}, so the run "
            f"cannot have {plan.steps} steps. Train for longer in another work directory, with model.path at this "
            "run's model/ to go on from there. A run that begins with a larger schedule_steps can be extended to that."
        )
    updates = config.schedule_steps * config.passes * config.minibatches
    stretched = {
        role: dataclasses.replace(plan.optimizers[role], learning_rate=learning_rate(x, updates))
        for role, x in settings.items()
    }
    return dataclasses.replace(plan, optimizers={**plan.optimizers, **stretched})
