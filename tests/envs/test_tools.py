import asyncio
import json
import random
import time
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from referencing.exceptions import Unresolvable

from jaxrl_lm import UserError
from jaxrl_lm.envs import Arithmetic, Renderer, Tools, calculator
from jaxrl_lm.envs._environment import as_reset_result
from jaxrl_lm.envs._tools import CALL_TAGS, _fits
from jaxrl_lm.models import TOOL_CALL_FORMAT, Tokenizer
from tests import tiny
from tests.helpers import SMOLLM2


def repeat(text: str, times: int = 2, case: str | None = None) -> str:
    """Repeats <|end|> a text.

    Args:
        text: What to repeat.
        times: How often.
        case: Its case. (choices: ["upper", "lower"])
    """
    return (getattr(text, case)() if case else text) * times


async def invert(numbers: list[float]):
    """Divides 1 by each.

    Args:
        numbers: The divisors.
    """
    await asyncio.sleep(0)
    return {"inverses": [1 / x for x in numbers]}


def place(point: tuple[int, str], sizes: dict[str, int] | None = None, tags: list[str | None] | int | None = None):
    """Takes nested arguments.

    Args:
        point: A number and a name.
        sizes: Numbers by name.
        tags: Names, or a count.
    """
    return "placed"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def started(**settings):
    env = Tools([repeat, invert], **settings)
    return env, env.reset(seed=0, options={"prompt": "Hi"})


@pytest.mark.parametrize(
    ("action", "results", "failures"),
    [
        (f"Let me see. {call('repeat', text='ab')}", ["abab"], 0),
        (call("repeat", text="a", case="upper") + call("invert", numbers=[2]), ["AA", '{"inverses": [0.5]}'], 0),
        ('{"name": "repeat", "parameters": {"text": "a", "case": null}}', ["aa"], 0),
        ('<tool_call>[{"name": "repeat", "arguments": {"text": "a"}}]', ["aa"], 0),
        (call("repeat", text="__import__('os')", times=1), ["__import__('os')"], 0),
        (call("repeat", text="\ud800", times=1), ["?"], 0),
        (call("repeat", text="a", times=5000), ["a" * 2000 + "..."], 0),
        (call("invert", numbers=[0]), ["Error: ZeroDivisionError: division by zero"], 1),
        (call("open", file="x"), ["Error: there is no tool 'open'. The tools are: repeat, invert."], 1),
        (call("repeat"), ["Error: the arguments of repeat are: text, times, case."], 1),
        (call("repeat", text="a", self=1), ["Error: the arguments of repeat are: text, times, case."], 1),
        (call("repeat", text="a", times=True), ['Error: times must fit {"type": "integer"}.'], 1),
        (call("repeat", text="a", case="__class__"), ["Error: case must fit"], 1),
        (call("invert", numbers=["1"]), ["Error: numbers must fit"], 1),
        ("<tool_call>repeat('a')</tool_call>", ["Error: write a call as"], 1),
        ("<tool_call>" + "[" * 100_000, ["Error: write a call as"], 1),
        (call("repeat", text="a") * 9, ["aa"] * 8 + ["Error: only the first 8"], 0),
    ],
    ids=lambda x: repr(x)[:50],
)
def test_calls_are_answered(action, results, failures):
    messages, reward, terminated, truncated, info = started()[0].step(action)
    assert [x["content"][: len(start)] for x, start in zip(messages, results, strict=True)] == results
    assert {x["role"] for x in messages} == {"tool"}
    assert (reward, terminated, truncated, info["failed_calls"], info["called"]) == (0, False, False, failures, True)


@pytest.mark.parametrize("answer", ["It is 4.", "", '{"total": 4}', '{"name": "Ada", "type": "person"}'])
def test_a_message_without_a_call_is_the_answer(answer):
    assert started()[0].step(answer) == ([], 0, True, False, {"called": False, "calls": 0, "failed_calls": 0})


@pytest.mark.parametrize(
    ("action", "results"),
    [
        (f"<think>Perhaps {call('repeat', text='no')}</think>{call('repeat', text='a')}", ["aa"]),
        (f"<think>I will write <tool_call> tags.</think>\n{call('repeat', text='a')}", ["aa"]),
        (f"Perhaps {call('repeat', text='no')}, or <tool_call></think>{call('repeat', text='a')}", ["aa"]),
        ('<think>So.</think>\n{"name": "repeat", "parameters": {"text": "a"}}', ["aa"]),
        ('[THINK][TOOL_CALLS]repeat[ARGS]{"text": "no"}[/THINK][TOOL_CALLS]repeat[ARGS]{"text": "a"}', ["aa"]),
        (f"<think>So.</think>{call('repeat', text='</think><think>', times=1)}", ["</think><think>"]),
        (f"<think>{call('repeat', text='no')}</think>It is 4.", []),
        (f"<think>{call('repeat', text='no')}", []),
    ],
)
def test_only_calls_after_the_reasoning_are_run(action, results):
    messages, _, terminated, _, info = started()[0].step(action)
    assert ([x["content"] for x in messages], terminated, info["failed_calls"]) == (results, not results, 0)


def parameters(name, **arguments):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{listed}</function>\n</tool_call>"


DEEPSEEK = "<|tool_call_begin|>function<|tool_sep|>repeat\n```json\n{}\n```<|tool_call_end|>"
DEEPSEEK = DEEPSEEK.replace("|", "\uff5c").replace("_", "\u2581")


@pytest.mark.parametrize(
    ("action", "results"),
    [
        (parameters("repeat", text="12", times=3, case=None), ["121212"]),
        (parameters("repeat", text=" a\n") + parameters("invert", numbers=[2]), [" a\n a\n", '{"inverses": [0.5]}']),
        (parameters("repeat", text="a", times="x"), ['Error: times must fit {"type": "integer"}.']),
        ("<tool_call>repeat\n<arg_key>text</arg_key>\n<arg_value>1</arg_value></tool_call>", ["11"]),
        ('<|python_tag|>{"name": "repeat", "parameters": {"text": "a"}}', ["aa"]),
        (
            '{"name": "repeat", "parameters": {"text": "a"}}; {"name": "repeat", "parameters": {"text": "b"}}',
            ["aa", "bb"],
        ),
        ('{"type": "function", "function": {"name": "repeat", "arguments": "{\\"text\\": \\"a\\"}"}}', ["aa"]),
        ('Well. <function=repeat>{"text": "a"}</function>', ["aa"]),
        ("[repeat(text='a', case=null), repeat(text='b')]", ["aa", "bb"]),
        ('<function_calls>repeat(text="a")\nrepeat(text="b")</function_calls>', ["aa", "bb"]),
        ("[repeat(text=open('x').read())]", [f"Error: write a call as {TOOL_CALL_FORMAT}"]),
        ('Well.[TOOL_CALLS] [{"name": "repeat", "arguments": {"text": "a"}}]', ["aa"]),
        ('[TOOL_CALLS]repeat[ARGS]{"text": "a"}[TOOL_CALLS]repeat[CALL_ID]x[ARGS]{"text": "b"}', ["aa", "bb"]),
        (DEEPSEEK.format('{"text": "```"}'), ["``````"]),
        ("[sum(x)] is 4.", []),
    ],
)
def test_the_formats_of_other_templates_are_read(action, results):
    assert [x["content"] for x in started()[0].step(action)[0]] == results


@given(
    st.lists(st.sampled_from([*sorted(CALL_TAGS), "repeat", "<parameter=", "text", *'>{}[]():,"=\n\0 '])).map("".join)
)
def test_any_text_is_an_answer_or_gets_results(action):
    messages, _, terminated, _, _ = started()[0].step(action)
    assert terminated != bool(messages)


@pytest.mark.parametrize("piece", ["<tool_call>", "<function=", "[TOOL_CALLS]", "<think>", " ", "<tool_call>a(", "{}"])
def test_long_messages_take_little_time(piece):
    env, start = started()[0], time.process_time()
    env.step("<tool_call>" + piece * 20_000)
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    ("arguments", "misfit"),
    [
        ({"sizes": {"a": 1}, "tags": ["a", None]}, None),
        ({"sizes": None, "tags": None}, None),
        ({"point": None}, "point"),
        ({"point": ["a", 1]}, "point"),
        ({"sizes": {"a": "1"}}, "sizes"),
        ({"tags": 2.0}, "tags"),
        ({"tags": [1]}, "tags"),
    ],
)
def test_nested_arguments_are_validated(arguments, misfit):
    env = Tools([place])
    env.reset(seed=0, options={"prompt": "Hi"})
    [result] = env.step(call("place", **{"point": [1, "a"]} | arguments))[0]
    assert result["content"].startswith(f"Error: {misfit} must fit" if misfit else "placed")


def test_a_reference_in_a_schema_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with pytest.raises(Unresolvable):
        _fits(1, {"$ref": (tmp_path / "schema.json").as_uri()})


def test_results_name_their_calls():
    env, _ = started()
    first = env.step('[TOOL_CALLS][{"name": "repeat", "arguments": {"text": "a"}, "id": "aB3dE6gH9"}]')[0]
    assert first == [{"role": "tool", "content": "aa", "tool_call_id": "aB3dE6gH9", "name": "repeat"}]
    assert [x["tool_call_id"] for x in env.step(call("open") * 2)[0]] == ["call00002", "call00003"]


def test_bad_tools_are_refused():
    with pytest.raises(UserError, match="<lambda> needs type hints and a docstring"):
        Tools([lambda x: x])
    with pytest.raises(UserError, match="same name"):
        Tools([repeat, repeat])
    with pytest.raises(UserError, match=r"max_calls must be .* not -1"):
        Tools([repeat], max_calls=-1)
    with pytest.raises(UserError, match="max_characters must be"):
        Tools([repeat], max_characters=None)
    with pytest.raises(UserError, match="no prompt"):
        Tools([repeat]).reset(seed=0, options={})


def conversation(tokenizer):
    env, opening = started()
    writer = Renderer(tokenizer, as_reset_result(opening), chat=True)
    ids = writer.opening(), writer.reply(env.step(call("repeat", text="<|end|>"))[0], [], tokenizer.eos_id)
    return ["".join(tokenizer.pieces(x)) for x in ids], [x.count(tokenizer.eos_id) for x in ids]


def test_the_template_gets_the_schemas(tmp_path):
    template = "{% for x in tools or [] %}{{ x.function.description }};{% endfor %}" + tiny.TEMPLATE
    (prompt, reply), stops = conversation(Tokenizer(tiny.write_tokenizer(tmp_path, template=template)))
    assert prompt == "Repeats <|end|> a text.;Divides 1 by each.;<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    assert reply == "\n<|start|>tool\n<|end|><|end|><|end|>\n<|start|>assistant\n"
    assert stops == [1, 1]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_tools_are_spelled_out_if_the_template_would_not_show_them(tmp_path, template):
    (prompt, reply), stops = conversation(Tokenizer(tiny.write_tokenizer(tmp_path, template=template)))
    assert prompt.startswith("<|start|>system\n" * bool(template) + 'You can call these tools:\n{"name": "repeat"')
    assert '"required": ["numbers"]' in prompt
    result = "<tool_response><|end|><|end|></tool_response>"
    assert reply == (f"\n<|start|>user\n{result}<|end|>\n<|start|>assistant\n" if template else f"{result}\n")
    assert stops == ([2, 1] if template else [0, 0])


@pytest.mark.slow
def test_smollm2_is_told_of_its_tools():
    from jaxrl_lm.models import locate_model

    (prompt, reply), _ = conversation(Tokenizer(locate_model(SMOLLM2, weights=False)))
    assert prompt.startswith("<|im_start|>system\nYou can call these tools:")
    assert reply.startswith("\n<|im_start|>user\n<tool_response>")


def test_the_calculator_agrees_with_fractions():
    rng = random.Random(0)
    for _ in range(200):
        a, b, c, d = (rng.randrange(1, 10**6) for _ in range(4))
        assert calculator(f"-({a} - {b}) * {c} + {d} % 7 - {a} // {b}") == str(-(a - b) * c + d % 7 - a // b)
        assert float(calculator(f"{a}/{b}**2")) == pytest.approx(float(Fraction(a, b * b)), rel=1e-14)
    assert [calculator(x) for x in ("0.1+0.2", "007*1.05", "2**-2", "10.0\n*100")] == ["0.3", "7.35", "0.25", "1000"]


@pytest.mark.parametrize(
    "expression",
    [
        *("9**9**9", "(2**1000)**3", "0.1**99999", "1**" + "9" * 150, "1e999999999", "1+" * 150 + "1", "(" * 199),
        *("__import__('os')", "().__class__", "()", "...", "(1)(2)", "*1", "1/0", "0**-1", "2**.5", "1 2", "", "٣"),
    ],
    ids=lambda x: x[:20],
)
def test_the_calculator_refuses_at_once(expression):
    start = time.process_time()
    with pytest.raises(ValueError):
        calculator(expression)
    assert time.process_time() - start < 0.5


@pytest.mark.parametrize("operators", ["+", "-", "*"])
def test_held_out_problems_are_never_trained_on(operators):
    env = Arithmetic(digits=1, operators=operators)
    train, held_out = ({env.question(seed, {"held_out": x}) for seed in range(1000)} for x in (False, True))
    assert len(train) + len(held_out) == len(train | held_out) == 81
    assert 0 < len(held_out) < len(train)


def test_the_limits_on_calls_and_results_can_be_set():
    env, _ = started(max_calls=1, max_characters=3)
    results = [x["content"] for x in env.step(call("repeat", text="ab") * 2)[0]]
    assert results == ["aba...", "Error: only the first 1 calls of a message are run."]


def test_several_operands_follow_the_usual_precedence():
    env = Arithmetic(digits=1, operands=4)
    for seed in range(50):
        expression = env.question(seed, {}).removeprefix("What is ").removesuffix("?")
        assert len(expression) == 7 and env.grade(str(eval(expression))) == 1


def test_only_the_final_answer_is_graded():
    env = Arithmetic(operators="*")
    question, _ = env.reset(seed=3, options={})
    a, b = map(int, question.removeprefix("What is ").removesuffix("?").split("*"))
    (result,), reward, terminated, *_ = env.step(call("calculator", expression=f"{a}*{b}"))
    assert (result["content"], reward, terminated) == (str(a * b), 0, False)
    assert [env.step(x)[1:3] for x in ("", f"{a * b + 1}", f"It is {a * b:,}.")] == [(0, True), (0, True), (1, True)]
