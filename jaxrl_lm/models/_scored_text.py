"""The tokens that a reward model or a judge reads. Training and scoring both get them here."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._adapting import with_reasoning_as_text
from jaxrl_lm.models._chat import render_conversation
from jaxrl_lm.models._messages import Message, Messages, Text, is_prefill, normalize_messages, to_conversation
from jaxrl_lm.models._shortening import without_early_turns, without_middle, without_middles
from jaxrl_lm.models._tokenizer import Tokenizer
from jaxrl_lm.models._tool_text import with_calls_as_text

_PLACE = "\ufdd2"  # A noncharacter, to find where a template puts a message.


class TooLongError(UserError):
    """The text that a chat template writes of its own is longer than a judge's limit."""


def common_prefix_length(*sequences: Sequence[Any]) -> int:
    """The length of their common start."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, column in columns if len(set(column)) > 1), min(map(len, sequences)))


def padding(tokenizer: Tokenizer) -> tuple[int | None, str | None]:
    """The pad token's id and text. As in TRL, EOS stands in for it."""
    hf = tokenizer._hf
    return (hf.eos_token_id, hf.eos_token) if hf.pad_token is None else (hf.pad_token_id, hf.pad_token)


def conversation_ids(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """All that the template writes, with what follows the last stop token."""
    return tokenizer._open(render_conversation(tokenizer._template, normalize_messages(messages)))


def encode_within(messages: Messages, encode: Callable[[Messages], list[int]], limit: int) -> list[int]:
    """The ids of a conversation that a judge has to score, however long it is.

    It loses whole early turns, and then the middles of its longest texts, so that the template's own text is whole.
    """
    if len(ids := encode(messages)) <= limit:
        return ids

    def fits(shorter: Messages) -> bool:
        return len(encode(shorter)) <= limit

    kept = without_early_turns(normalize_messages(messages), fits)
    shortened = kept if fits(kept) else without_middles(kept, fits)
    if shortened is None:
        raise TooLongError(f"a conversation does not fit the judge's {limit} tokens, even with its texts cut short")
    return encode(shortened)


def message_text(message: Message) -> str:
    """All that a message says, with its reasoning and its calls, for a reader that has no chat template."""
    [message] = normalize_messages([message])
    return str(with_reasoning_as_text(with_calls_as_text(message))["content"])


def text_ids(tokenizer: Tokenizer, text: str, *, ended: bool) -> list[int]:
    """A text in one piece. `ended` adds an EOS, as TRL's reward trainer does."""
    ids = tokenizer.encode_prompt(text)
    return [*ids, tokenizer.eos_id] if ended and tokenizer.eos_id not in (None, ids[-1]) else ids


def strip_trailing_padding(ids: Sequence[int], pad_id: int | None) -> list[int]:
    """transformers reads a sequence classifier at the last token that is not padding, even if that skips an EOS."""
    return list(ids[: max((i + 1 for i, token in enumerate(ids) if token != pad_id), default=1)])


def before_follow_up(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """A conversation up to where the text of the user's next message begins."""
    text = render_conversation(
        tokenizer._template, normalize_messages([*messages, {"role": "user", "content": _PLACE}])
    )
    return tokenizer._open(text.rpartition(_PLACE)[0])


def follow_up_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer._continue(tokenizer.escape(text))


def encode_comparison(
    tokenizer: Tokenizer, rubric: str | None, prompt: Text, first: Text, second: Text, limit: int
) -> tuple[list[list[int]], list[int], bool]:
    """The question which response is better, with them in this order and swapped, and the tokens for A and for B.

    Each question leaves room for its answer within `limit`. To that end the longest of the three texts lose their
    middles, in the same way for both orders, and the third result says whether any did.
    """
    chat = tokenizer.has_template
    answers = [tokenizer._continue(x if chat else f" {x}") for x in "AB"]
    lead = answers[0][: common_prefix_length(*answers)]
    if len(lead) == min(map(len, answers)):
        raise UserError("the tokenizer cannot tell the answers A and B apart")
    if is_prefill(prompt):
        first, second = (to_conversation(prompt[-1:], response) for response in (first, second))
        prompt = prompt[:-1]
    texts = [_transcript(prompt, "user"), _transcript(first, "assistant"), _transcript(second, "assistant")]

    def questions(characters: int) -> list[list[int]]:
        request, *responses = (without_middle(x, characters) for x in texts)
        found = []
        for a, b in (responses, responses[::-1]):
            parts = rubric, f"Request:\n{request}", f"Response A:\n{a}", f"Response B:\n{b}"
            text = "\n\n".join([*filter(None, parts), "Which is better? Answer A or B."])
            asked = [{"role": "user", "content": text}] if chat else tokenizer.escape(f"{text}\nAnswer:")
            found.append(tokenizer.encode_prompt(asked) + lead)
        return found

    low, high = 0, max(map(len, texts))
    found = questions(high)
    if is_cut := max(map(len, found)) >= limit:
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if max(map(len, questions(middle))) < limit else (low, middle)
        if not low:
            raise UserError(f"the rubric and the question leave no room for the responses in {limit} tokens")
        found = questions(low)
    return found, [ids[len(lead)] for ids in answers], is_cut


def _transcript(text: Text, role: str) -> str:
    """Messages are labelled, unless there is just the expected one, or an observation would pass for an answer."""
    if isinstance(text, str):
        return text
    if [message["role"] for message in text] == [role]:
        return message_text(text[0])
    return "\n".join(f"{message['role']}: {message_text(message)}" for message in text)
