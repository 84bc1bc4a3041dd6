"""From messages in the normal form to the text of a prompt, a reply or a whole conversation.

Every part of every message is in that text, or a UserError names the part that is not.
"""

import re

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._adapting import QUESTION, adapt, split_system
from jaxrl_lm.models._messages import Message, Messages, is_prefill
from jaxrl_lm.models._template import MARK, Template

REWRITES = (
    "the chat template rewrites earlier text when a message is added, so the response cannot be scored in the context "
    "in which it was written. Give prompt and response as formatted text instead"
)
_OPEN, _CLOSE = "<think>", "</think>"
_NO_REASONING_YET = re.compile(r"<think>\s*+(</think>\s*)?")


def render_prompt(template: Template, messages: Messages) -> str:
    """The text from which a reply is sampled. A last message of the assistant is left open, to be continued."""
    if not is_prefill(messages):
        return _generation_prompt(template, messages)
    *earlier, last = messages
    if "tool_calls" in last:
        raise UserError("the prompt ends with a tool call, which cannot be continued. Add the call's result")
    content, has_reasoning = last["content"], "reasoning_content" in last
    if not content and not has_reasoning:
        return _generation_prompt(template, earlier)
    if not has_reasoning and content.lstrip().startswith(_OPEN) and _CLOSE not in content:
        # A template would take unfinished reasoning for the answer, and put an empty block before it.
        return _with_inline_reasoning(_generation_prompt(template, earlier), template.escape(content))
    before, reply = render_turn(template, [*earlier, last | {"content": f"{content}{MARK} "}])
    opening, _, rest = reply.partition(MARK)
    # A template that trims messages trims a prefill too, as in transformers.
    return before + (opening if rest.startswith(" ") else opening.rstrip())


def render_turn(template: Template, messages: Messages) -> tuple[str, str]:
    """The context of the last message, which is the assistant's, and what the model writes to give that message.

    The context is the prompt made of the other messages, less any thinking block that the prompt opens but the reply
    does not continue. DeepSeek-R1's template opens one in every prompt, and writes none in a conversation.
    """
    template, messages = adapt(template, messages)
    last = len(messages) - 1
    prompt = template.apply(messages[:last], True)
    template.check(messages[:last], True, prompt)
    start = _without_open_reasoning(prompt)
    text = start + _reply(template, messages, start)
    content = messages[last]["content"]
    if _CLOSE in content and template.lost(messages, False, text[len(start) :], last):
        # The template has cut the reasoning out of the reply, so the content goes into its place as it is.
        marked = _reply(template, [*messages[:last], messages[last] | {"content": MARK}], start)
        opening, _, closing = marked.partition(MARK)
        head = prompt if not _without_open_reasoning(opening) else start + opening
        text = _with_inline_reasoning(head, template.escape(content)) + closing
    template.check(messages, False, text[len(start) :], last)
    before = prompt if text.startswith(prompt) else start
    return before, text[len(before) :]


def render_conversation(template: Template, messages: Messages) -> str:
    """A finished conversation, as a reward model reads it."""
    adapted, form = adapt(template, messages)
    text = adapted.apply(form, False)
    if messages[-1]["role"] == "assistant" and adapted.lost(form, False, text):
        return "".join(render_turn(template, messages))
    adapted.check(form, False, text)
    return text


def render_after_reply(template: Template, earlier: Messages, later: Messages) -> str:
    """What follows the text of an assistant's message that comes after `earlier`, up to the text of the next one."""
    reply: Message = {"role": "assistant", "content": MARK}
    template, messages = adapt(template, [*earlier, reply, *later])
    _, found, text = template.apply(messages, True).rpartition(MARK)
    if not found:
        raise UserError("the chat template leaves out the assistant's earlier messages. Set env.chat=false")
    template.check(messages, True, text, messages.index(reply) + 1)
    return text


def render_closing(template: Template) -> str:
    """What follows the text of the last reply. Empty if there is no template, or it refuses so simple a chat."""
    try:
        text = template.apply([QUESTION, {"role": "assistant", "content": MARK}], False)
    except UserError:
        return ""
    return text.partition(MARK)[2]


def _generation_prompt(template: Template, messages: Messages) -> str:
    template, messages = adapt(template, messages)
    text = template.apply(messages, True)
    template.check(messages, True, text)
    return text


def _reply(template: Template, messages: Messages, start: str) -> str:
    """What the template writes for the last message, after `start`."""
    text = template.apply(messages, False)
    system, rest = split_system(messages)
    if system and len(rest) > 1 and not text.startswith(start):
        # Mistral's template shows the system message only while the user has the last word.
        start, text = _without_open_reasoning(template.apply(rest[:-1], True)), template.apply(rest, False)
    if not text.startswith(start):
        raise UserError(REWRITES)
    return text[len(start) :]


def _without_open_reasoning(text: str) -> str:
    """The text without a thinking block at its end that is still empty, whether open or closed."""
    at = text.rfind(_OPEN)
    return text[:at] if at >= 0 and _NO_REASONING_YET.fullmatch(text, at) else text


def _with_inline_reasoning(prompt: str, content: str) -> str:
    """The prompt and then content that starts with reasoning, in one thinking block even if both open it."""
    if not prompt.rstrip().endswith(_OPEN):
        return _without_open_reasoning(prompt) + content
    if content.lstrip().startswith(_OPEN):
        content = content.lstrip().removeprefix(_OPEN).removeprefix("\n")
    return prompt + content
