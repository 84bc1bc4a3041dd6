"""A stage that reads a frozen critic takes only a head that was trained for it."""

import pytest

from jaxrl_lm import UserError
from jaxrl_lm.models import HeadInfo
from jaxrl_lm.models._export import _write_heads
from tests import tiny
from tests.helpers import trainer_for
from tests.judges.bench import write_classifier

VAS = HeadInfo(("jaxrl_lm.losses:vas",), ("prompts", "prefixes", "steps", "finished"))
DRO = HeadInfo(("jaxrl_lm.losses:dro",), ("prompts",))
SUCCESS = HeadInfo(("jaxrl_lm.losses:success_critic",), ("prefixes", "steps", "finished"), "log-odds")
OWN = HeadInfo(("mine.py:loss",), ("finished",))


@pytest.mark.parametrize(
    ("recipe", "meaning", "refusal"),
    [
        ("a_lol", DRO, None),
        ("a_lol", None, "needs expected rewards at bare prompts.*gives rewards at finished responses"),
        ("a_lol", SUCCESS, "gives log-odds.*the recipe vas"),
        ("direct_advantage", SUCCESS, None),
        ("direct_advantage", OWN, None),
        ("direct_advantage", VAS, "needs log-odds of success.*the recipe success_critic"),
    ],
)
def test_a_frozen_head_must_suit_its_stage(tmp_path, settings_for, one_device, recipe, meaning, refusal):
    critic = write_classifier(tmp_path, "Sequence", 1, pad_token_id=tiny.EOS)
    _write_heads(critic, None, {"value": meaning} if meaning else {})
    settings = settings_for(data__path=tiny.SCORED, roles__critic__path=str(critic))
    if refusal:
        with pytest.raises(UserError, match=refusal):
            trainer_for(recipe, settings)
    else:
        assert "critic" in trainer_for(recipe, settings).setup.roles
