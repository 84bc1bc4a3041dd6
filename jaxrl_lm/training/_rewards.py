"""Builds what `config.reward` describes, and checks it against the method."""

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm import rewards
from jaxrl_lm.answers import (
    LabelError,
    correct_math,
    correct_number,
    expected_math,
    expected_number,
    read_target,
    toolrl,
)
from jaxrl_lm.config import (
    MODEL_OPTIONS,
    check,
    function_name,
    load_function,
    section_name,
    sections,
    sources,
    stream_prefix,
)
from jaxrl_lm.data import Table
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.judges import (
    LOWEST_PROBABILITY,
    PAIRWISE_KEYWORDS,
    REWARD_KEYWORDS,
    TEMPLATE_COLUMNS,
    Classifier,
    FollowUpReward,
    Grader,
    PairwiseJudge,
    ProcessRewardModel,
    RewardFunction,
    RewardTerm,
    assistant_texts,
    default_output,
)
from jaxrl_lm.models import Scoring, Text, locate_model, read_decoder_config, read_json
from jaxrl_lm.runtime import Model
from jaxrl_lm.signatures import split_signature

HOW_TO_REWARD = "Set --config.reward.fn=FILE.py:NAME or --config.reward.model=..."
_CHECKER, _EXTRACTOR = "jaxrl_lm.answers:correct_number", "jaxrl_lm.answers:final_number"
_CHECKED = 1000  # Rows that decide on the reward. Any row without a number is then refused by name.
# For each use of a model: what it is called, the key of a function that it stands in for, its class and its options.
_USES: dict[str, tuple[str, str, Callable[..., Any], tuple[str, ...]]] = {
    Scoring.REWARD: ("a sequence classifier", "fn", Classifier, ("label", "output", "include_prompt")),
    Scoring.PROCESS: ("a process model", "spans", ProcessRewardModel, ("label", "output", "step_separator")),
    Scoring.PREFERENCE: ("a pairwise judge", "pairwise", PairwiseJudge, ("rubric",)),
    "follow_ups": ("read for follow-ups", "fn", FollowUpReward, ("follow_ups",)),
}
_LABEL_READERS = ((correct_number, expected_number), (correct_math, expected_math), (toolrl, read_target))


def build_graders(
    reward: ConfigDict, policy: Model, stop_ids: tuple[int, ...], tables: Sequence[Table]
) -> list[Grader]:
    """One for each table. They share their models."""
    check(reward)
    found = sections(reward)
    loaded = {term: _load(term, settings, policy) for term, settings in found.items()}

    def build(table: Table) -> Grader:
        terms, pairwise, answer = [], None, None
        for term, (key, fn, name) in loaded.items():
            is_model, given = "model" in found[term], PAIRWISE_KEYWORDS if key == "pairwise" else REWARD_KEYWORDS
            columns = [x for x in table.columns if x in TEMPLATE_COLUMNS or not is_model]
            timeout = None if is_model else reward.timeout
            function = RewardFunction(fn, name, columns, table.name, timeout=timeout, given=given, on_mesh=is_model)
            for checker, read_label in _LABEL_READERS:
                if fn is checker:
                    _check_labels(table, read_label, may_be_missing=len(loaded) > 1)
            if key == "pairwise":
                pairwise = function
            else:
                terms.append(RewardTerm(term, function, key == "spans", found[term].get("weight", 1.0)))
        if reward.answer is not None:
            extract = _on_last_reply(load_function(reward.answer, "reward.answer"))
            answer = RewardFunction(extract, function_name(reward.answer), (), timeout=reward.timeout)
        return Grader(policy.tokenizer, stop_ids, terms, pairwise, answer)

    return [build(table) for table in tables]


def _check_labels(table: Table, read_label: Callable[[Any], object], may_be_missing: bool) -> None:
    """Refuses a row that a checker cannot grade. One without a label may be meant for another term."""
    for row in table.rows:
        label = row.columns.get("answer")
        if label is None and may_be_missing:
            continue
        if label is None:
            raise table.error(row, "the column answer has no value, and nothing else gives a reward")
        try:
            read_label(label)
        except LabelError as error:
            raise table.error(row, error) from error


def _on_last_reply(extract: Callable[..., Any]) -> Callable[..., list[Any]]:
    """`reward.answer` as a function of a batch. It gets `cut_off` and `in_reasoning` if it names them."""
    parameters = inspect.signature(extract).parameters if inspect.isfunction(extract) else {}

    def answers(completions: Sequence[Text], cut_off: Sequence[bool], in_reasoning: Sequence[bool]) -> list[Any]:
        flags = {"cut_off": cut_off, "in_reasoning": in_reasoning}
        return [
            extract(
                "".join(assistant_texts(x)[-1:]),
                **{name: flag[i] for name, flag in flags.items() if name in parameters},
            )
            for i, x in enumerate(completions)
        ]

    return answers


def _load(term: str, settings: Mapping[str, Any], policy: Model) -> tuple[str, Callable[..., Any], str]:
    """Which of `fn`, `spans` and `pairwise` a section amounts to, the function, and its name."""
    section = section_name(term)
    for key in settings.keys() & {"fn", "spans", "pairwise"}:
        return key, load_function(settings[key], f"{section}.{key}"), function_name(settings[key])
    path, (called, key, build, known) = settings["model"], _USES[use_of_model(term, settings)]
    options = {name: x for name, x in settings.items() if name in MODEL_OPTIONS}
    for name in sorted(options.keys() - set(known)):
        if (name, options[name]) != ("output", "probability"):
            raise UserError(f"{section}.{name} is set, but would have no effect: {path} is {called}. Remove it.")
        del options[name]
    if term and key == "pairwise":
        raise UserError(f"{section}.model is {called}, which gives no score to add up. Set it as reward.model alone.")
    if build is ProcessRewardModel:
        options.setdefault("output", LOWEST_PROBABILITY)
    scorer = build(path, **options, mesh=policy.mesh)
    scorer._tokenizer.date = policy.tokenizer.date  # A chat template may print it, and a resumed run must not notice.
    return key, scorer, path


def use_of_model(term: str, settings: Mapping[str, Any]) -> str:
    folder, section = locate_model(settings["model"], weights=False), section_name(term)
    if read_json(folder / "config.json").get("model_type") == "distilbert":
        return Scoring.REWARD
    if scoring := read_decoder_config(folder).scoring:
        return scoring.task
    if not settings.keys() & {"rubric", "follow_ups"}:
        raise UserError(
            f"{section}.model={settings['model']} is a language model, not a classifier. To ask it which of two "
            f"responses is better, set reward.rubric=... To score by follow-ups, set {section}.follow_ups=true."
        )
    return "follow_ups" if "follow_ups" in settings else Scoring.PREFERENCE


def settle_reward(config: ConfigDict) -> None:
    """Fills in what depends on the kind of judge. A pairwise one takes the place of a stage that compares rewards."""
    own = sections(config.reward).get("", {})
    use = use_of_model("", own) if "model" in own else None
    if config.reward.output is None and use == Scoring.PROCESS:
        config.reward.output = LOWEST_PROBABILITY
    elif config.reward.output is None:
        config.reward.output = default_output(own["model"]) if use == Scoring.REWARD else "probability"
    if "pairwise" in own or use == Scoring.PREFERENCE:
        for stream in ("", *config.streams):
            _let_judge_give_preference((config.streams[stream] if stream else config).stages, stream_prefix(stream))


def _let_judge_give_preference(stages: ConfigDict, prefix: str) -> None:
    """Removes a stream's built-in stage that compares rewards, and refuses another that ignores the judge."""
    stage, key = stages.get("preference", {}).get("fn"), f"{prefix}stages.preference.fn"
    if stage is None:
        return
    fn = load_function(stage, key)
    if fn in (rewards.hard_preference, rewards.bradley_terry):
        del stages["preference"]
        say(f"The pairwise judge gives preference, in place of {function_name(stage)}.")
    elif "preference" not in split_signature(fn, key)[0]:
        raise UserError(
            f"{key} would overwrite the pairwise judge's preference without reading it. "
            "Let it take preference, or set it to None."
        )


def check_use(config: ConfigDict, grader: Grader, wanted: Collection[str]) -> None:
    """Refuses a judge that the method, which takes the arrays `wanted`, cannot use."""
    name = next(iter(sources(config.reward)), "reward.answer")
    used = {"reward", "reward_terms", *["preference"] * bool(grader.pairwise)} if grader.gives_rewards else {"answer"}
    if config.source == "data" and not used & set(wanted):
        raise UserError(f"{name} is set, but would have no effect: this method takes no reward. Remove it.")
    for array in {"ref_rewards", "segment_value"} & set(wanted) if grader.pairwise else ():
        raise UserError(f"{name} only compares episodes within a group, but {array} needs a score for each alone.")
    size = (config.selection.pick.samples or config.group_size) + bool(config.auxiliary)
    if grader.pairwise and size < 2 and config.rollout.fn is None:
        raise UserError(f"{name} compares the episodes of a group, so group_size must be at least 2.")


def use_default_reward(config: ConfigDict, table: Table) -> None:
    """Sets the reward, and says so, if nothing else gives one and the column `answer` mostly holds numbers."""
    if sources(config.reward) or config.get("env", {}).get("fn") is not None or "answer" not in table.columns:
        return
    rows = list(itertools.islice(table.rows, _CHECKED))
    faults = [(row, fault) for row in rows if (fault := _fault(row.columns.get("answer")))]
    if 2 * len(faults) < len(rows):
        config.reward.fn, config.reward.answer = _CHECKER, config.reward.answer or _EXTRACTOR
        say(f"No reward is set, so a response gets 1 if its final answer is that of the column answer ({_CHECKER}).")
    elif faults:
        say(f"No reward is set, and the column answer gives none: {table.error(*faults[0])}")


def _fault(label: Any) -> LabelError | None:
    try:
        expected_number(label)
    except LabelError as error:
        return error
    return None
