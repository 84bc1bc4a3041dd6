"""Every part of a message reaches the model, or its row is refused by name. The templates are small ones of our own."""

import json
from datetime import date
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.config import parse_value, resolve
from jaxrl_lm.data import RowEncoder, StreamedExamples, add_targets, encode, prompt_to_sample, read_table
from jaxrl_lm.envs._tools import find_calls
from jaxrl_lm.models import Tokenizer, encode_within, message_text, normalize_messages
from jaxrl_lm.training import set_up
from tests import tiny
from tests.helpers import single_device, vowels
from tests.models.test_chat import SYSTEM, chat

CASES = Path(__file__).with_name("cases")
PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '(brief)' if enable_thinking is false }}{% endif %}"
)
_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
# As Llama 3.1's, it takes any `tool_calls` key for a call, and then ignores the content.
CALLING = "{% for x in tools or [] %}{{ x.function.name }};{% endfor %}" + PLAIN.replace(
    "{{ m.content }}", "{% if 'tool_calls' in m %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}"
)
THREE_ROLES = PLAIN.replace("in messages", "in messages if m.role in ('system', 'user', 'assistant')")
# As DeepSeek-R1's, it opens the reasoning in a prompt, and cuts it out of every reply.
R1 = PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace("[assistant]", "[assistant]<think>\n")
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
CALLER = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TIDE = '<tool_call>{"name": "tide", "arguments": {"port": "Oban"}}</tool_call>'


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    known = {}

    def make(template):
        if template not in known:
            known[template] = Tokenizer(tiny.write_tokenizer(tmp_path_factory.mktemp("chat"), template=template))
        return known[template]

    return make


def marked(tokenizer, group, g=0):
    """The text of a prompt and its response, with what is trained between guillemets."""
    if not group.trajectories:
        return "".join(tokenizer.pieces(group.prompt))
    [(ids, places)] = group.trajectories[g].paths(group.prompt)
    pieces = [f"«{x}»" if i in places else x for i, x in enumerate(tokenizer.pieces(ids))]
    return "".join(pieces).replace("»«", "")


def shown(tokenizer, rows, limit=999, **options):
    table = read_table(CASES / rows if isinstance(rows, str) else rows)
    return [
        marked(tokenizer, x.group) for x in encode(table, tokenizer, limit, len(table.rows[0].responses), **options)
    ]


@pytest.mark.parametrize(
    ("case", "template", "expected"),
    [
        (
            "tool_call_lost",
            PLAIN,
            f"[user]How high is the tide at Oban?<|end|>[assistant]«{TIDE}<|end|>»"
            "[user]<tool_response>3 m</tool_response><|end|>[assistant]«Three metres.<|end|>»",
        ),
        ("tools_not_rendered", CALLING, 'tide;[user]Tide at Oban?<|end|>[assistant]«tide{"port": "Oban"}<|end|>»'),
        (
            "string_arguments",
            CALLING,
            '[user]How high is the tide at Oban?<|end|>[assistant]«tide{"port": "Oban"}<|end|>»',
        ),
        ("empty_tool_calls", CALLING, "[user]Name a bird.<|end|>[assistant]«A wren.<|end|>»"),
        (
            "weight_zero_trained",
            PLAIN,
            "[user]How many legs has a spider?<|end|>[assistant]Six.<|end|>[user]Count again.<|end|>"
            "[assistant]«Eight.<|end|>»",
        ),
        (
            "developer_message_lost",
            THREE_ROLES,
            "[system]Reply in Welsh.<|end|>[user]Greet me.<|end|>[assistant]«Bore da.<|end|>»",
        ),
        (
            "reasoning_content_lost",
            R1,
            "[user]Is 91 prime?<|end|>[assistant]<think>\n«Seven times thirteen is 91.\n</think>\n\nNo.<|end|>»",
        ),
        (
            "r1_distill_refused",
            R1,
            "[user]Is 91 prime?<|end|>[assistant]<think>\n«Seven times thirteen.\n</think>\n\nNo.<|end|>»",
        ),
        ("template_kwargs_ignored", PLAIN, "[user]Name a bird.<|end|>[assistant](brief)"),
        ("prefill_closed", PLAIN, "[user]What colour is a lime?<|end|>[assistant]A lime is"),
        ("text_parts_refused", PLAIN, "[user]Name a bird.<|end|>[assistant]«A wren.<|end|>»"),
    ],
)
def test_the_text_and_what_of_it_is_trained(tokenizer_of, case, template, expected):
    assert shown(tokenizer_of(template), f"{case}.jsonl") == [expected]


def test_a_null_argument_is_padding_in_parquet_and_a_value_in_json(tokenizer_of):
    texts = shown(tokenizer_of(CALLING), "parquet_null_arguments.parquet")
    assert len(texts) > 1 and not any("null" in text for text in texts)
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": null}'}}
    assert shown(tokenizer_of(CALLING), [{"messages": [*chat("a"), call]}])[0].endswith('«f{"a": null}<|end|>»')


@pytest.mark.parametrize(
    "spelling",
    [
        {"role": "assistant", "content": None, "function_call": {"name": "tide", "arguments": '{"port":"Oban"}'}},
        {"role": "assistant", "tool_calls": json.dumps([CALL]), "function_call": None},
        {"role": "assistant", "tool_calls": [{"name": "tide", "args": {"port": "Oban"}}]},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"role": "tool_call", "content": json.dumps(CALL["function"])},
    ],
)
def test_every_spelling_of_a_call_has_the_same_normal_form(spelling):
    assert normalize_messages([spelling]) == [CALLER] == normalize_messages([CALLER])


@given(st.dictionaries(st.text(), st.text() | st.just("</tool_call>") | st.integers() | st.none(), max_size=3))
def test_the_tool_environment_reads_a_call_as_it_is_written(arguments):
    function = {"name": "tide", "arguments": arguments}
    [call] = find_calls(message_text(CALLER | {"tool_calls": [function]}))
    assert (call.name, call.arguments) == ("tide", arguments)


def test_tools_are_listed_in_the_system_message_if_the_template_ignores_them(tokenizer_of):
    [text] = shown(tokenizer_of(PLAIN), [{"messages": [SYSTEM, *chat("a"), CALLER], "functions": [{"name": "tide"}]}])
    assert text.startswith(
        '[system]Be brief.\n\nYou can call these tools:\n{"name": "tide"}\nTo call one, write <tool_'
    )
    assert text.endswith(f"[user]a<|end|>[assistant]«{TIDE}<|end|>»")


def test_calls_and_results_get_the_ids_that_the_template_insists_on(tokenizer_of):
    ids = "{% for x in ([m.tool_call_id] if m.role == 'tool' else m.tool_calls | map(attribute='id')) %}"
    ids += "{{ raise_exception('Bad id') if x | length != 9 }}#{{ x }}#{% endfor %}<|end|>"
    results = [{"role": "tool", "content": x} for x in ("3 m", {"height": 4})]
    messages = [*chat("a"), CALLER | {"tool_calls": [CALL, CALL | {"id": "c2"}]}, *results, *chat("a", "b")[1:]]
    [text] = shown(tokenizer_of(CALLING.replace("<|end|>", ids)), [{"messages": messages}])
    first, second, *answered = text.split("#")[1::2]
    assert first != second and answered == [first, second] and '[tool]{"height": 4}#' in text


@pytest.mark.parametrize(
    "flag", [{"weight": 0.0}, {"loss": False}, {"loss_weight": 0}, {"train": False}, {"masked": 1}]
)
def test_an_untrained_reply_is_context_wherever_it_is(tokenizer_of, flag):
    messages = chat("a", "x", "b", "y", "c", "z")
    messages[3] |= flag
    table = read_table([{"messages": messages}, {"messages": messages[2:4]}])
    [example] = encode(table, tokenizer := tokenizer_of(PLAIN), 999)
    assert marked(tokenizer, example.group) == (
        "[user]a<|end|>[assistant]«x<|end|>»[user]b<|end|>[assistant]y<|end|>[user]c<|end|>[assistant]«z<|end|>»"
    )
    assert sorted(set(example.group.trajectories[0].turns)) == [-1, 0, 1]
    assert "1 dropped: a response has no reply that is marked for training (row 2)" in table.summary()


def test_a_pair_of_which_one_reply_reasons_has_each_in_its_own_context(tokenizer_of):
    rows = [{"prompt": chat("a"), "chosen": "<think>\nhm</think>x", "rejected": "y"}]
    rows += [{"prompt": chat("a"), "chosen": "x", "rejected": "y"}]
    tokenizer = tokenizer_of(R1)
    mixed, plain = (x.group for x in encode(read_table(rows), tokenizer, 999))
    assert marked(tokenizer, mixed, 0) == "[user]a<|end|>[assistant]<think>\n«hm</think>x<|end|>»"
    assert marked(tokenizer, mixed, 1) == marked(tokenizer, plain, 1) == "[user]a<|end|>[assistant]«y<|end|>»"
    assert "".join(tokenizer.pieces(plain.prompt)) == "[user]a<|end|>[assistant]"


@pytest.mark.parametrize(
    ("template", "prefill", "rest", "expected"),
    [
        (PLAIN, "It is ", "green", "It is «green<|end|>»"),
        (PLAIN.replace("m.content", "m.content | trim"), "It is ", "green", "It is« green<|end|>»"),
        (PLAIN, "It is", chat("a", " green")[1:], "It is« green<|end|>»"),
        (PLAIN, "", "green", "«green<|end|>»"),
        (R1, "It is", " green", "It is« green<|end|>»"),
        (R1, "<think>\nLet me", " see</think>x", "<think>\nLet me« see</think>x<|end|>»"),
    ],
)
def test_a_response_continues_a_prefill(tokenizer_of, template, prefill, rest, expected):
    row = {"prompt": chat("a", prefill), "completion": rest}
    assert shown(tokenizer_of(template), [row]) == [f"[user]a<|end|>[assistant]{expected}"]


@pytest.mark.parametrize(
    ("template", "message", "columns", "cause"),
    [
        (PLAIN, {"reasoning_content": "hm"}, {}, "no place for reasoning_content"),
        (PLAIN, {"content": [{"type": "thinking", "thinking": "hm"}]}, {}, "no place for reasoning_content"),
        (CALLING, {"content": "a", "tool_calls": [CALL]}, {}, "leaves out the assistant message's text 'a' beside"),
        (
            PLAIN.replace("m.content", "m.content.split('#')[0]"),
            {"content": "x#y"},
            {},
            "leaves out the assistant message",
        ),
        (
            CALLING.replace("m.tool_calls", "m.tool_calls[:1]"),
            CALLER | {"tool_calls": [CALL] * 2},
            {},
            "call of 'tide'",
        ),
        (PLAIN.replace("in messages", "in messages if m.role != 'user'"), {}, {}, "the user message's text 'a'"),
        (PLAIN, {"weight": 0.5}, {}, "'weight' of message 2 .* must be 0, 1"),
        (PLAIN, {"content": [{"text": "x", "train": False}]}, {}, "a part of message 2 .* not trained"),
        (PLAIN, {"images": ["a.png"]}, {}, "has 'images'"),
        (PLAIN, {"function_call": {"name": "f", "arguments": "{a"}}, {}, "arguments of 'f' .* must be JSON"),
        (PLAIN, {"function_call": {"name": "f", "arguments": '{"a": "\\ud800"}'}}, {}, "must be JSON"),
        (PLAIN, {"tool_calls": [{"arguments": {}}]}, {}, "needs the name of its function"),
        (PLAIN, {}, {"tools": ["tide"]}, "each of 'tools' must be JSON"),
        (PLAIN, {}, {"chat_template_kwargs": {"chat_template": "x"}}, "not 'chat_template'"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(tokenizer_of, template, message, columns, cause):
    question, reply = chat("a", "x")
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        shown(tokenizer_of(template), [{"messages": [question, reply | message]} | columns])


def test_a_prompt_that_ends_with_a_call_is_refused(tokenizer_of):
    with pytest.raises(UserError, match="row 1: the prompt ends with a tool call"):
        shown(tokenizer_of(CALLING), [{"prompt": [*chat("a"), CALLER]}])


TURNS = [SYSTEM, *chat("a"), CALLER, {"role": "tool", "content": "3 m"}, *chat("a", "x", "b", "y", "c")[1:]]
LAST_TURNS = [
    '[user]a<|end|>[assistant]tide{"port": "Oban"}<|end|>[tool]3 m<|end|>[assistant]x<|end|>',
    "[user]b<|end|>[assistant]y<|end|>",
    "[user]c<|end|>[assistant]",
]


@pytest.mark.parametrize("response", [{}, {"completion": "z"}])
@given(limit=st.integers(2, 150))
def test_a_long_prompt_loses_whole_early_turns_or_else_its_row(tokenizer_of, response, limit):
    tokenizer, table = tokenizer_of(CALLING), read_table([{"prompt": TURNS} | response])
    options = ["[system]Be brief.<|end|>" + "".join(LAST_TURNS[i:]) + "«z<|end|>»" * len(response) for i in range(3)]
    fitting = [x for x in options if len(x.replace("<|end|>", ".")) - 2 * len(response) <= limit]
    examples = RowEncoder(table, tokenizer, limit, len(response)).all(table.rows)
    assert [marked(tokenizer, x.group) for x in examples] == fitting[:1]
    assert ("1 truncated: the prompt lost early turns" in table.summary()) == (len(fitting) in (1, 2))
    assert ("1 dropped: the last turn of the prompt is too long" in table.summary()) == (not fitting)


@pytest.mark.parametrize(("limit", "kept"), [(24, 0), (25, 2)])
def test_the_two_pairs_that_ask_for_a_rows_scores_are_dropped_together(tokenizer_of, limit, kept):
    table = read_table(
        [{"prompt": chat("a"), "chosen": "x", "rejected": "y", "score_chosen": 8.5, "score_rejected": 3}]
    )
    add_targets(table, "{prompt} {score}")
    assert len(RowEncoder(table, tokenizer_of(PLAIN), limit, 2).all(table.rows)) == kept


def test_the_prompt_of_a_shown_sample_is_shortened_in_the_same_way(tokenizer_of):
    [example] = encode(read_table([{"prompt": chat("a", "x", "b"), "completion": "y"}]), tokenizer_of(R1), 999)
    assert marked(tokenizer_of(R1), prompt_to_sample(example, tokenizer_of(R1), 30).group) == (
        "[user]b<|end|>[assistant]<think>\n"
    )
    assert prompt_to_sample(example, tokenizer_of(R1), 20) is None


def test_a_streamed_prompt_that_is_dropped_is_never_sampled_from(tokenizer_of, capsys):
    table = read_table([{"prompt": chat(x)} for x in ("a", "b" * 99, "c")], stream=True)
    stream = StreamedExamples(RowEncoder(table, tokenizer := tokenizer_of(PLAIN), 30, 0), table.rows)
    examples = stream.take([0, 1, 2])
    assert [marked(tokenizer, x.group) for x in examples] == [
        f"[user]{x.row.prompt[0]['content']}<|end|>[assistant]" for x in examples
    ]
    assert examples[1].row.number in (1, 3) and stream.report_drawn(examples)["dropped_rows"] == 1
    assert "row 2: dropped" in capsys.readouterr().err


def test_a_judge_reads_the_reasoning_and_a_well_formed_conversation_of_any_length(tokenizer_of):
    tokenizer, messages = tokenizer_of(R1), chat("a", "x", "b" + "-" * 40 + "c", "hm</think>y")

    def read(limit):
        ids = encode_within(messages, tokenizer.encode_conversation, limit)
        return "".join(tokenizer.pieces(ids))

    reply = "<|end|>[assistant]<think>\nhm</think>y<|end|>"
    assert read(101) == f"[user]a<|end|>[assistant]x<|end|>[user]b{'-' * 40}c{reply}"
    assert read(100) == f"[user]b{'-' * 40}c{reply}"
    assert read(53) == f"[user]b-----...-----c{reply}"


def test_score_and_generate_give_the_template_its_variables_and_a_rows_own_come_first(tmp_path):
    template = "{{ tone }}" + PLAIN
    model = jaxrl_lm.load_model(
        tiny.write_tokenizer(tiny.write_model(tmp_path, "llama"), template=template), mesh=single_device()
    )
    rows = [{"prompt": chat("a"), "completion": "x", "chat_template_kwargs": {"tone": x}} for x in (None, "own")]
    scored = jaxrl_lm.score(rows, model, chat_template_kwargs={"tone": "all"})
    sampled = jaxrl_lm.generate(rows, model, max_new_tokens=1, chat_template_kwargs={"tone": "all"})
    for results in (scored, sampled):
        assert [model.tokenizer.decode(x["prompt_ids"], [])[:9] for x in results] == ["all[user]", "own[user]"]
    with pytest.raises(UserError, match=r"chat_template_kwargs\.tune is set, but would have no effect"):
        jaxrl_lm.score(rows, model, chat_template_kwargs={"tune": "all"})
    with pytest.raises(UserError, match=r"(?s)A prompt is too long.*row 2"):
        jaxrl_lm.generate([chat("a"), chat("b" * 200)], model, max_new_tokens=1)


def test_a_config_sets_variables_of_the_template(tmp_path, settings_for, one_device):
    folder = tiny.write_tokenizer(tiny.write_model(tmp_path / "model", "llama"), template=PLAIN)
    name = "data.chat_template_kwargs.enable_thinking"
    settings = settings_for(model__path=str(folder), data__path=[{"prompt": chat("a")}]) | {"reward.fn": vowels}
    setup = set_up(resolve(jaxrl_lm.get_config("grpo"), settings | {name: parse_value(name, "false")}), date.today())
    assert marked(setup.policy.tokenizer, setup.data.train[0].group) == "[user]a<|end|>[assistant](brief)"


def test_calls_and_results_may_be_parts_of_the_content(tokenizer_of):
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Oban"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "3 m"}]}
    messages = chat("Tide?", [{"type": "text", "text": "Wait."}, use], [result, {"type": "text", "text": "So?"}], "3.")
    assert shown(tokenizer_of(PLAIN), [{"messages": messages}]) == [
        f"[user]Tide?<|end|>[assistant]«Wait.\n{TIDE}<|end|>»"
        "[user]<tool_response>3 m</tool_response><|end|>[user]So?<|end|>[assistant]«3.<|end|>»"
    ]


def test_a_call_that_follows_a_reply_keeps_its_reasoning():
    call = {"role": "function_call", "content": json.dumps(CALL["function"]), "thinking": "Look it up."}
    assert normalize_messages([*chat("a", "b"), call])[2:] == [CALLER | {"reasoning_content": "Look it up."}]


def test_marks_on_ranges_of_a_reply_are_refused():
    reply = {
        "role": "assistant",
        "content": "ab",
        "train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}],
    }
    with pytest.raises(UserError, match="row 1: parts of message 2"):
        jaxrl_lm.inspect([{"messages": [*chat("a"), reply]}])


def test_names_that_tell_speakers_apart_are_shown_or_refused(tokenizer_of):
    def rows(*names):
        return [{"messages": [x | {"name": name} for x, name in zip(chat("a", "b", "c", "d"), names, strict=True)]}]

    with pytest.raises(UserError, match=r"row 1: .* tell 'Ann' from 'Ben'"):
        shown(tokenizer_of(PLAIN), rows("Ann", "Bot", "Ben", "Bot"))
    assert shown(tokenizer_of(PLAIN.replace("m.role", "m.name")), rows("Ann", "assistant", "Ben", "assistant")) == [
        "[Ann]a<|end|>[assistant]«b<|end|>»[Ben]c<|end|>[assistant]«d<|end|>»"
    ]
    assert shown(tokenizer_of(PLAIN), rows("Ann", "Bot", "Ann", "Bot")) == shown(tokenizer_of(PLAIN), rows(*[None] * 4))


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 1}, {"loss": True}])
def test_a_turn_that_a_pair_shares_is_its_prompt_though_one_side_marks_it(mark):
    chosen, rejected = chat("a", "b", "c", "good"), chat("a", "b", "c", "bad")
    chosen[1] |= mark
    [row] = jaxrl_lm.inspect([{"chosen": chosen, "rejected": rejected}])
    assert row["responses"] == [chosen[3:], rejected[3:]]


def test_two_replies_in_a_row_under_one_label_stay_two(tokenizer_of):
    messages = [*chat("a", "One."), {"role": "assistant", "content": "Two."}]
    assert shown(tokenizer_of(PLAIN), [{"messages": messages, "label": True}]) == [
        "[user]a<|end|>[assistant]«One.<|end|>»[assistant]«Two.<|end|>»"
    ]


@pytest.mark.parametrize(
    ("history", "last_context"), [(1, "[user]e<|end|>"), (2, "[user]c<|end|>[assistant]d<|end|>[user]e<|end|>")]
)
def test_history_under_a_template_that_changes_earlier_text(tokenizer_of, history, last_context):
    tokenizer, messages = tokenizer_of(R1), chat("a", "b", "c", "<think>\nx</think>d", "e", "<think>\ny</think>f")
    [example] = encode(read_table([{"messages": messages}]), tokenizer, 999, history=history)
    paths = example.group.trajectories[0].paths(example.group.prompt)
    texts = [["".join(tokenizer.pieces(x)) for x in (ids[: at[0]], ids[at[0] :])] for ids, at in paths]
    first_turn = "[user]a<|end|>[assistant]b<|end|>" * (history - 1)
    assert texts == [
        ["[user]a<|end|>[assistant]", "b<|end|>"],
        [f"{first_turn}[user]c<|end|>[assistant]<think>\n", "x</think>d<|end|>"],
        [f"{last_context}[assistant]<think>\n", "y</think>f<|end|>"],
    ]


@pytest.mark.parametrize("is_logged", [False, True])
def test_turns_beyond_the_limit_are_never_rendered(tokenizer_of, is_logged):
    tokenizer = tokenizer_of("{{ raise_exception('too many') if messages | length > 8 }}" + PLAIN)

    def group(turns):
        row = {"messages": chat(*"ab" * turns), "turn_rewards": [1] * turns if is_logged else None}
        return encode(read_table([row]), tokenizer, 60)[0].group

    assert group(500) == group(4)
    assert not group(500).trajectories[0].terminated


def test_score_cuts_no_row_that_fits_the_context(tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path, "llama", max_position_embeddings=8192)
    # Only the tokens are in question, so the model is not run.
    monkeypatch.setattr("jaxrl_lm.api._run._score_batch", lambda examples, *_: examples)
    fits, too_long = jaxrl_lm.score([{"prompt": "a", "completion": "b" * n} for n in (5000, 9000)], model)
    assert len(fits.group.trajectories[0].actions) == 5001 and not fits.truncated
    assert len(too_long.group.prompt) + len(too_long.group.trajectories[0].actions) == 8192


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_decoded_text_keeps_reasoning_tags_that_are_control_tokens(tmp_path, tags):
    path = tiny.write_tokenizer(tmp_path) / "tokenizer.json"
    spec = tokenizers.Tokenizer.from_file(str(path))
    spec.add_special_tokens(list(tags))
    spec.save(str(path))
    tokenizer = Tokenizer(tmp_path)
    ids, _ = tokenizer.encode_response("?", f"{tags[0]}4{tags[1]}<s>5")
    assert len(ids) == 6
    assert tokenizer.decode(ids, tokenizer.stop_ids) == f"{tags[0]}4{tags[1]}5"
