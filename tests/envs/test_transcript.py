"""A long game renders only a few of its earlier turns, and gets the ids that a rendering of all would give."""

import numpy as np
import pytest

from jaxrl_lm.envs import History, Renderer, ResetResult, as_messages
from jaxrl_lm.models._chat import ChatTemplate
from tests import tiny
from tests.models.test_chat import FORGETFUL, MOVING_SYSTEM, SYSTEM, tokenizer_with

SWITCH = (
    "{% set ns = namespace(on=true) %}{% for m in messages %}{% if '/off' in m.content|lower %}{% set ns.on = false %}"
    "{% elif '/on' in m.content %}{% set ns.on = true %}{% endif %}{% endfor %}" + tiny.TEMPLATE + "{{ '!' if ns.on }}"
)
SHORTENED = {"plain": tiny.TEMPLATE, "forgetful": FORGETFUL, "moving": MOVING_SYSTEM, "switch": SWITCH}
WHOLE = {
    "numbered": tiny.TEMPLATE.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}"),
    "late": tiny.TEMPLATE + "{{ 'Hurry' if messages | length > 25 }}",
    "very late": tiny.TEMPLATE + "{{ 'Hurry' if messages | length > 70 }}",
    "echo": tiny.TEMPLATE + "{{ messages[3].content if messages[4] is defined }}",
}
RARE = ["/off", "/on", "", "<think>hm</think>so", "<tool_response>1</tool_response>", "user"]


def check_game(tokenizer, monkeypatch, turns=40):
    """Gives the most messages that were rendered at once in the second half of the game."""
    rng, sizes, apply = np.random.default_rng(0), [], ChatTemplate.apply
    monkeypatch.setattr(ChatTemplate, "apply", lambda *x: sizes.append(len(x[1])) or apply(*x))
    writer = Renderer(tokenizer, ResetResult([SYSTEM, *as_messages("Play.")], None), chat=True)
    history, earlier, most = History(writer, None), list(writer.prompt), 0
    for turn in range(turns):
        text, observation = (rng.choice(RARE).item() if rng.random() < 0.15 else f"{turn}" for _ in range(2))
        observation, last_id = {2: "/OFF", 20: "/on"}.get(turn, observation or "."), tokenizer.stop_ids[0]
        expected = tokenizer.encode_observation(as_messages(observation), earlier, last_id)
        sizes.clear()
        assert history.add([last_id], text, observation) == expected, turn
        most = max([most, *sizes]) if turn > turns // 2 else 0
        earlier += [{"role": "assistant", "content": text}, *as_messages(observation)]
    return most


@pytest.mark.parametrize("name", SHORTENED | WHOLE)
def test_each_observation_has_the_ids_that_the_whole_conversation_gives_it(tmp_path, monkeypatch, name):
    most = check_game(tokenizer_with(tmp_path, (SHORTENED | WHOLE)[name]), monkeypatch)
    assert most <= 24 if name in SHORTENED else most > 80
