"""Mismatched responses in small batches. The gradient of KTO's baseline is checked with the losses."""

import pytest

from jaxrl_lm import UserError
from tests import tiny
from tests.helpers import roll_out, trainer_for

ROWS = [{"prompt": p, "completion": p.upper(), "label": p != "b"} for p in "abc"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("rows", [ROWS, [row | {"label": True} for row in ROWS]], ids=["mixed", "desirable only"])
def test_every_prompt_meets_the_response_to_another(settings_for, one_device, rows, batch_size, stream):
    setup = trainer_for("kto", settings_for(data__path=rows, batch_size=batch_size, data__stream=stream)).setup
    groups = [x for at in range(0, 3, batch_size) for x in roll_out(setup, setup.data.draw(at)[0]).groups]
    ids = [[*x.prompt, *x.trajectories[0].tokens[:1], *x.trajectories[1].tokens] for x in groups]
    assert sorted(setup.policy.tokenizer.decode(x, [tiny.EOS]) for x in ids) == ["aAC", "bBA", "cCB"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_single_row_is_refused(settings_for, stream):
    with pytest.raises(UserError, match="needs rows with different prompts"):
        trainer_for("kto", settings_for(data__path=ROWS[:1], data__stream=stream))
