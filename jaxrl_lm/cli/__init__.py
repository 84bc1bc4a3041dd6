"""The `jaxrl-lm` command. This file parses the command line and reports errors; `_commands` has what each command does.

An option that is not given is not passed on, so each default is stated once, in Python. Nothing here imports JAX at the
top, so that --help answers at once.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_lm.accelerators import claim_gpu_memory
from jaxrl_lm.cli import _commands
from jaxrl_lm.errors import ADVICE, TemporaryError, UserError, is_out_of_memory, silence, summarize

# By command, the prefixes of flags that take any key, as in --config.KEY=VALUE. argparse never sees these.
_KEYED_FLAGS = {
    "train": ("--config.",),
    "sweep": ("--config.",),
    "launch": ("--config.",),
    "plan": ("--config.",),
    "score": ("--columns.",),
    "generate": ("--columns.", "--search.", "--guide."),
    "eval": ("--columns.", "--search.", "--guide.", "--reward.", "--env."),
    "run": ("--columns.", "--rollout.", "--roles.", "--reward.", "--env."),
    "inspect": ("--columns.",),
}
_DISTRIBUTED_COMMANDS = ("train", "check", "score", "generate", "run", "eval", "export")
_COLUMNS_HELP = "Map a column with --columns.NAME=YOURS; docs/data.md lists the names."
_SEARCH_HELP = "Set options with --search.KEY=VALUE and --guide.KEY=VALUE; docs/search.md lists them."
_RECIPE_HELP = "a name from `jaxrl-lm methods`, a .yaml file, a .py file with get_config(), or a run's config.json"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. JAXRL_LM_TRACEBACK=1 shows the traceback behind a message."""
    command, arguments = _parse(sys.argv[1:] if argv is None else argv)
    claim_gpu_memory()
    try:
        with _join_hosts(arguments.pop("distributed", None)):
            _add_families(arguments.pop("family", None))
            command(**arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (message := _error_message(error)) is None or os.environ.get("JAXRL_LM_TRACEBACK"):
            raise
        print(f"error: {message}", file=sys.stderr)
        return 75 if isinstance(error, TemporaryError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _join_hosts(detect: bool | None) -> contextlib.AbstractContextManager[None]:
    """Joins the other hosts, of which only the first prints. `detect` is None for a command of one host."""
    if detect is None:
        return contextlib.nullcontext()
    from jaxrl_lm.hosts import join

    return silence(join(detect) > 0)


def _add_families(spec: str | None) -> None:
    if spec is not None:
        from jaxrl_lm import models, training

        for family in training.load_families(spec, "--family"):
            models.add_family(family)


def _error_message(error: Exception) -> str | None:
    """The message for a failure that the user can fix. Any other is a fault of ours, and keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if is_out_of_memory(error):
        advice = [x.removeprefix(ADVICE) for x in getattr(error, "__notes__", ()) if x.startswith(ADVICE)]
        return " ".join([f"Out of memory ({summarize(error)}).", *advice])
    return summarize(error) if isinstance(error, OSError) else None


def _parse(argv: Sequence[str]) -> tuple[Callable[..., None], dict[str, Any]]:
    """Returns the command's function and its keyword arguments. The keyed flags are among them as `settings`."""
    parser, rest, settings = _build_parser(), [], {}
    words = iter(argv)
    for word in words:
        if word.startswith(_KEYED_FLAGS.get(argv[0], ())):
            key, equals, text = word.removeprefix("--").partition("=")
            if not equals:
                text = next(words, "--")
                if text.startswith("--"):
                    parser.error(f"{word} needs a value, as in {word}=VALUE")
            settings[key] = text
        else:
            rest.append(word)
    arguments = vars(parser.parse_args(rest))
    if settings:
        arguments["settings"] = settings
    if usage := arguments.pop("usage", None):
        print(usage(), end="", flush=True)
        if "recipe" not in arguments:
            parser.exit()
        return _commands.show_keys, {"recipe": arguments["recipe"], "settings": settings}
    return arguments.pop("command"), arguments


def _add_command(commands: Any, name: str, fn: Callable[..., None], epilog: str | None = None) -> Callable[..., Any]:
    """Adds a command whose help is the docstring of `fn`, and returns the function that adds an argument to it."""
    texts = {"help": fn.__doc__, "description": fn.__doc__, "epilog": epilog}
    parser = commands.add_parser(
        name, allow_abbrev=False, add_help=name != "train", argument_default=argparse.SUPPRESS, **texts
    )
    if name == "train":  # argparse's own help would exit before the recipe is known.
        hint = "show this help and, with a RECIPE, that recipe's keys"
        parser.add_argument("-h", "--help", dest="usage", action="store_const", const=parser.format_help, help=hint)
    parser.set_defaults(command=fn)
    if name in _DISTRIBUTED_COMMANDS:
        hint = "run on every host of a TPU pod or a Slurm job, and join them"
        parser.add_argument("--distributed", action="store_true", default=False, help=hint)
    return parser.add_argument


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxrl-lm", description="Post-train language models with RL and preferences.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("jaxrl-lm"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = functools.partial(_add_command, commands)

    add = command(
        "train", _commands.train, "Set any config key with --config.KEY=VALUE; `train RECIPE --help` lists them."
    )
    add("recipe", metavar="RECIPE", nargs="?", help=f"{_RECIPE_HELP} (default: the settings of --workdir or --from)")
    add("--workdir", metavar="DIR", help="where the run is kept (default: runs/RECIPE)")
    add("--from", dest="from_run", metavar="DIR", help="fork this run: go on from its checkpoint with other settings")
    add("--step", type=_step, metavar="N", help="which of its checkpoints: a number, or best (default: the last)")
    add("--dry-run", action="store_true", help="check everything and show one example, but train and write nothing")
    add("--check-first", action="store_true", help="run `jaxrl-lm check`, and train only if it passes")

    add = command("sweep", _commands.sweep, "Set config keys for all runs as for train. See docs/evaluation.md.")
    add("recipes", metavar="RECIPE", nargs="+", help="as for train")
    add("--workdir", required=True, metavar="DIR", help="gets a folder for each run, and their comparison")
    hint = "a config key and its values, as in --over seed 0 1 2; may be repeated"
    add("--over", nargs="+", action="append", metavar=("KEY", "VALUE"), help=hint)

    add = command("plan", _commands.plan, "Set config keys as for train. docs/planning.md explains the output.")
    add("recipe", metavar="RECIPE", help="as for train; model.path need hold only a config.json")
    add("--tpu", metavar="NAME", help="one slice, such as v5e-256, v6e-64 or v5p-256")
    add("--slices", type=int, metavar="N", help="of the TPU (default: 1)")
    add("--gpu", metavar="NAME", help="in place of --tpu, such as h100-8, a100-40gb-4, h200-1 or b200-64")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")

    add = command("check", _commands.check, "It needs no model and no data. docs/devices.md explains the output.")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")

    add = command("score", _commands.score, _COLUMNS_HELP)
    add("data", metavar="FILE", help="data with prompts and responses")
    _add_model_options(add)
    add("--reference", metavar="MODEL", help="also give each token's credit against this model")
    add("--beta", type=float, help="scales the credit (default: 0.1)")
    add("--max-length", type=int, help="truncate longer rows (default: the model's context)")
    add("--html", metavar="OUT", help="also write a page with the coloured responses")
    _add_chat_options(add)

    add = command("generate", _commands.generate, f"{_SEARCH_HELP} {_COLUMNS_HELP}")
    add("file", metavar="FILE", nargs="?", help="data with prompts")
    add("--prompt", action="append", metavar="TEXT", help="a prompt in place of FILE; may be repeated")
    _add_model_options(add)
    _add_decoding_options(add)
    add("--stop", action="append", metavar="TEXT", help="end a response with this string; may be repeated")
    add("--reward", action="append", metavar="FILE.py:NAME", help="a reward function; may be repeated")
    add("--reward-model", metavar="MODEL", help="a classifier as a reward")
    add("--reward-label", metavar="LABEL", help="the classifier's label to score")

    keys = (
        "Set the program's keys with --rollout.KEY=VALUE, add a model with --roles.NAME.path=MODEL, and set the "
        "config's keys under reward and env with --reward.KEY=VALUE and --env.KEY=VALUE. docs/search.md has examples."
    )
    add = command("run", _commands.run, f"{keys} {_COLUMNS_HELP}")
    add("program", metavar="PROGRAM", help="a search from `jaxrl-lm methods search`, or FILE.py:NAME")
    add("file", metavar="FILE", nargs="?", help="data with prompts, or with an environment's problems")
    add("--prompt", action="append", metavar="TEXT", help="a prompt in place of FILE; may be repeated")
    _add_model_options(add)
    add(
        "--reward",
        metavar="FILE.py:NAME",
        help="a reward function; for a reward or process model, --reward.model=MODEL",
    )
    add("--env", metavar="FILE.py:NAME", help="an environment, for a program that plays one")
    add("--history", type=int, help="how many of the latest turns the model sees there (default: all)")
    hint = "put text prompts through the chat template (default: questions, if the model has one)"
    add("--chat", action=argparse.BooleanOptionalAction, help=hint)
    add("--group-size", type=int, help="how many episodes lm.sample gives by default (default: 1)")
    add(
        "--max-new-tokens",
        type=int,
        help="the limit on a sample, and on all steps of a search's response (default: 64)",
    )
    add("--max-length", type=int, help="the limit on a context with its sample (default: 1,024 within the model's)")
    add("--temperature", type=float, help="0 is greedy (default: 1, or the program's own)")
    add("--stop-id", type=int, action="append", dest="stop_ids", metavar="ID", help="in place of EOS; may be repeated")
    add("--seed", type=int, help="default: 0")

    keys = "Set the config's keys under reward and env with --reward.KEY=VALUE and --env.KEY=VALUE."
    add = command("eval", _commands.evaluate, f"{keys} {_SEARCH_HELP} {_COLUMNS_HELP}")
    add("data", metavar="FILE", nargs="?", help="data with prompts (default: the run's held-out rows)")
    _add_model_options(add, required=False)
    add("--run", metavar="DIR", help="a work directory, whose model, data, reward and settings are the defaults")
    add("--step", type=_step, help="which checkpoint of the run: a number or best (default: the last)")
    add("--reference", metavar="MODEL", help="measure the KL from this model")
    add("--reward", metavar="FILE.py:NAME", help="a reward function (default: check a numeric column `answer`)")
    add("--env", metavar="FILE.py:NAME", help="an environment to play in")
    add("--history", type=int, help="how many of the latest turns the model sees there (default: all)")
    add("--limit", type=int, help="use the first so many rows, or problems of an environment (default: all, or 64)")
    add("--k", type=int, action="append", help="for pass@k, pass^k and maj@k; may be repeated (default: powers of 2)")
    add("--threshold", type=float, help="a reward above this is correct; rewards of 0 and 1 need none")
    add("--confidence", type=float, help="of the intervals (default: 0.95)")
    add("--out", help="where the samples go (default: eval_samples.jsonl, in the run's folder if there is one)")
    add("--max-length", type=int, help="the limit on a prompt with its response")
    _add_decoding_options(add)
    add("--search-reward", action="append", metavar="FILE.py:NAME", help="what a search ranks by (default: the reward)")

    add = command("inspect", _commands.inspect, _COLUMNS_HELP)
    add("data", metavar="FILE", help="JSON Lines, JSON, CSV, TSV or Parquet; a quoted glob; hf:NAME; or tfds:NAME")
    add("--map", metavar="FILE.py:NAME", help="a function of a row, as data.map")
    _add_prompt_options(add)

    add = command("export", _commands.export)
    add("source", metavar="DIR", help="the work directory of a run")
    add("--out", required=True, help="a new or empty folder")
    add("--step", type=_step, help="which checkpoint: a number or best (default: the last)")
    add("--role", help="which trained role, such as critic (default: policy)")
    add("--family", metavar="FILE.py:NAME", help="in place of the run's model.family")
    add("--adapter", action="store_true", help="write a LoRA run's PEFT adapter in place of the merged model")
    add("--dtype", help="float32, bfloat16, float16, or auto for the model's own; by default as the run exports")

    add = command("report", _commands.report)
    add("workdirs", metavar="DIR", nargs="+", help="the work directory of a run, or a folder of them")
    add("--out", help="default: DIR/report.html or, for several runs, comparison.html")
    add("--metric", dest="metrics", action="append", help="to compare, such as eval/reward; may be repeated")

    add = command("methods", _commands.methods)
    add("name", metavar="NAME", nargs="?", help="a method, a family, or a paper's title or a part of it")
    hint = "default: text; papers is the index of all papers, as Markdown"
    add("--format", dest="form", choices=("text", "json", "markdown", "papers"), help=hint)
    add("--bibtex", dest="form", action="store_const", const="bibtex", help="print the paper as BibTeX")

    about = "Run on Cloud TPUs. None of this has run on a real pod yet."
    launch = commands.add_parser("launch", help=about, description=about)
    actions = launch.add_subparsers(required=True, metavar="ACTION")
    keys = "Set any config key with --config.KEY=VALUE. docs/launch.md says which files the workers get."
    for name in ("run", "create", "logs", "stop", "delete", "gke"):
        fn = getattr(_commands, f"launch_{name}")
        _add_launch_options(_add_command(actions, name, fn, keys if name in ("run", "gke") else None), name)
    return parser


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a step's number or best, not {text!r}")
    return text if text == "best" else int(text)


def _add_model_options(add: Callable[..., Any], required: bool = True) -> None:
    add("--model", required=required, help="a Hugging Face folder or hub name")
    add("--family", metavar="FILE.py:NAME", help="a function that returns a family of models of your own")
    default = "float32 on a CPU, else bfloat16" if required else "the run's, or float32 on a CPU, else bfloat16"
    add("--compute-dtype", choices=("float32", "bfloat16"), help=f"default: {default}")


def _add_chat_options(add: Callable[..., Any]) -> None:
    hint = "put text prompts through the chat template (default: questions, if the model has one)"
    add("--chat", action=argparse.BooleanOptionalAction, help=hint)
    hint = "variables of the chat template, as in '{\"enable_thinking\": false}'"
    add("--chat-template-kwargs", type=json.loads, metavar="JSON", help=hint)


def _add_prompt_options(add: Callable[..., Any]) -> None:
    add("--template", metavar="TEXT", help="writes each prompt, from {prompt} or {COLUMN}, as data.template")
    add("--system", metavar="TEXT", help="the system prompt of each row that has none, as data.system")


def _add_decoding_options(add: Callable[..., Any]) -> None:
    _add_chat_options(add)
    _add_prompt_options(add)
    add("--samples", type=int, help="responses per prompt (default: 1)")
    add("--max-new-tokens", type=int, help="default: 64, and in eval 1,024 within the model's context")
    add("--temperature", type=float, help="0 is greedy (default: 1)")
    add("--top-k", type=int, help="keep this many of the likeliest tokens")
    add("--top-p", type=float, help="keep the likeliest tokens that make up this share of the probability")
    add("--stop-id", type=int, action="append", dest="stop_ids", metavar="ID", help="in place of EOS; may be repeated")
    add("--seed", type=int, help="default: 0")
    add("--batch-size", type=int, help="prompts decoded at once (default: 16, or what an accelerator holds)")
    add("--search", metavar="NAME", help="best_of_n, beam, value_beam or mcts")
    add("--guide", metavar="NAME", help="vas, ilql, grounded, mixture, deal, rmod, or FILE.py:NAME")
    add("--critic", action="append", metavar="MODEL", help="a model with heads, or FILE.py:NAME; may be repeated")


def _add_launch_options(add: Callable[..., Any], action: str) -> None:
    def switch(flag: str, about: str) -> None:
        add(flag, action="store_true", default=False, help=about)

    def repeated(flag: str, metavar: str, about: str, **options: Any) -> None:
        add(flag, action="append", metavar=metavar, help=f"{about}; may be repeated", **options)

    add("--name", required=True, help="of the TPU or the workload")
    add("--zone", required=True)
    add("--project", required=action == "gke", help=None if action == "gke" else "default: gcloud's current project")
    switch("--dry-run", "print the commands, and run none of them")
    if action not in ("logs", "stop"):
        switch("--yes", "do not ask before renting or deleting")
    if action in ("run", "create", "gke"):
        add("--tpu", required=True, help="such as v5e-256")
        add("--slices", type=_bounded(1, int), help="how many of them, as one job (default: 1)")
    if action in ("run", "create"):
        switch("--spot", "rent at the spot price")
        switch("--reserved", "rent from your reservation")
        switch("--queued", "wait for capacity as a queued resource")
        add("--runtime", help="the TPU software version (default: by generation)")
        repeated("--create-flag", "=FLAG", "for gcloud, as in --create-flag=--network=NAME", dest="flags")
    if action in ("run", "gke"):
        add("recipe", metavar="RECIPE", help=_RECIPE_HELP)
        add("--workdir", required=True, metavar="gs://BUCKET/DIR", help="where the run is kept")
        repeated("--include", "PATH", "a further file, folder or glob for the workers")
        repeated("--pip", "REQUIREMENT", "a further package for the workers")
        repeated("--env", "NAME=VALUE", "a variable for the workers")
        repeated("--secret", "NAME", "a variable that is exported here, and never shown")
        add("--no-token", dest="token", action="store_false", help="keep the Hugging Face token here")
        add("--no-read", dest="read", action="store_false", help="check the config without the model and the data")
        switch("--check-first", "run `jaxrl-lm check` on the TPU at every start, and train only if it passes")
        add("--setup", metavar="SCRIPT", help="runs on each worker, or in the image, before training")
        add("--max-restarts", type=_bounded(0, int), default=10, help="default: 10")
    if action == "run":
        add("--mounted", metavar="DIR", help="a folder that all workers share; paths under it are left as they are")
        switch("--keep", "do not delete the TPU at the end")
        add("--no-watchdog", dest="watchdog", action="store_false", help="leave deleting the TPU to the launcher alone")
        add("--no-iam-check", dest="iam_check", action="store_false", help="trust the TPU's account to have its roles")
    if action == "logs":
        switch("--follow", "go on until the job ends")
    if action in ("run", "logs", "stop"):
        switch("--internal-ip", "reach the workers from inside their network")
    if action in ("run", "create", "logs"):
        seconds = _bounded(0.01, float, most=120)  # The watchdog takes a longer silence for the launcher's end.
        add("--poll", type=seconds, default=20, metavar="SECONDS", help="between polls (default: 20)")
    if action in ("gke", "delete"):
        add("--cluster", required=action == "gke", help="a GKE cluster that xpk has set up")
    if action == "gke":
        add("--image", required=True, metavar="REGISTRY/PATH", help="where the image is pushed")


def _bounded(least: float, kind: Callable[[str], Any], most: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a number within limits."""

    def number(text: str) -> Any:
        value = kind(text)
        if not least <= value:  # NaN fails this too.
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        if value > most:
            raise argparse.ArgumentTypeError(f"must be at most {most}")
        return value

    return number
