"""The `jaxrl-lm` command."""

import contextlib
import os
import sys
from collections.abc import Sequence

from jaxrl_lm.accelerators import claim_gpu_memory
from jaxrl_lm.cli._parser import parse
from jaxrl_lm.errors import ADVICE, TemporaryError, UserError, is_out_of_memory, silence, summarize


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. JAXRL_LM_TRACEBACK=1 shows the traceback behind a message."""
    command, arguments = parse(sys.argv[1:] if argv is None else argv)
    claim_gpu_memory()
    try:
        with _joined(arguments.pop("distributed", None)):
            command(**arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (message := _explain(error)) is None or os.environ.get("JAXRL_LM_TRACEBACK"):
            raise
        print(f"error: {message}", file=sys.stderr)
        return 75 if isinstance(error, TemporaryError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _joined(detect: bool | None) -> contextlib.AbstractContextManager[None]:
    """Joins the other hosts, of which only the first prints. None stands for a command that runs on one."""
    if detect is None:
        return contextlib.nullcontext()
    from jaxrl_lm.hosts import join  # Imports JAX, which --help should not wait for.

    return silence(join(detect) > 0)


def _explain(error: Exception) -> str | None:
    """The message for a failure that the user can fix. Any other is a fault of ours, and keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if is_out_of_memory(error):
        advice = [x.removeprefix(ADVICE) for x in getattr(error, "__notes__", ()) if x.startswith(ADVICE)]
        return " ".join([f"Out of memory ({summarize(error)}).", *advice])
    return summarize(error) if isinstance(error, OSError) else None
