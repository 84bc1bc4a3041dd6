"""Mismatched episodes, as KTO's baseline needs them."""

import numpy as np
import pytest

from jaxrl_lm import UserError
from tests import tiny
from tests.helpers import roll_out, trainer_for

ROWS = [
    {"prompt": prompt, "completion": text, "label": True}
    for prompt, text in (("a", "yes"), ("a", "no"), ("b", "no"), ("c", "a long answer"), ("a long question", "fine"))
]


def test_no_prompt_meets_a_response_of_its_own(settings_for, one_device):
    setup = trainer_for("kto", settings_for(data__path=ROWS, batch_size=5, max_length=20)).setup
    rollout = roll_out(setup, setup.data.train)
    others = [setup.policy.tokenizer.decode(group.trajectories[1].tokens, (tiny.EOS,)) for group in rollout.groups]
    assert others == ["fine", "fine", "yes", "no", "a lon"] and rollout.arrays["kind"].tolist() == [[0, 1]] * 5
    with pytest.raises(UserError, match="different prompts"):
        trainer_for("kto", settings_for(data__path=ROWS[:2]))


@pytest.mark.verify
@pytest.mark.parametrize("rows", [ROWS, tiny.PAIRS], ids=["desirable only", "pairs"])
def test_a_batch_of_one_row_trains_and_logs_finite_numbers(settings_for, one_device, rows):
    trainer = trainer_for("kto", settings_for(data__path=rows, batch_size=1, data__shuffle=False))
    state, first = trainer.step(trainer.first_state())
    second = trainer.step(state)[1]
    assert first["loss"] == pytest.approx(0.5) and first["length"] == (4 if rows is ROWS else 2)
    assert np.isfinite(list(second.values())).all() and second["auxiliary_reward"] != 0
