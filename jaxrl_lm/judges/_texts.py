"""The parts of a completion that the policy wrote. Observations are never among them."""

from jaxrl_lm.models import Text, is_prefill, message_text


def assistant_texts(completion: Text) -> list[str]:
    if isinstance(completion, str):
        return [completion]
    return [message.get("content") or "" for message in completion if message["role"] == "assistant"]


def prompt_text(prompt: Text) -> str:
    """A prompt's messages, on separate lines."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(filter(None, map(message_text, prompt)))


def completion_text(completion: Text) -> str:
    """The policy's messages with their reasoning and their calls, on separate lines."""
    if isinstance(completion, str):
        return completion
    return "\n".join(filter(None, (message_text(x) for x in completion if x["role"] == "assistant")))


def until_last_reply(completion: Text) -> Text:
    """Without the observations that nothing answered."""
    if isinstance(completion, str):
        return completion
    return completion[: max((i + 1 for i, x in enumerate(completion) if x["role"] == "assistant"), default=0)]


def plain(prompt: Text, completion: Text) -> tuple[str, str]:
    """Two texts to be joined, for a model that knows no roles and would take an observation for the answer."""
    if isinstance(prompt, str) and isinstance(completion, str):
        return prompt, completion
    before, after = prompt_text(prompt), completion_text(completion)
    if before and after and not is_prefill(prompt):
        before += "\n"
    return before, after
