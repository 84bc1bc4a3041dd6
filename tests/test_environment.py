"""A new environment variable can crash a running XLA program, so none is added beside one."""

import os
import sys

from tests.helpers import run


def test_loading_a_tokenizer_is_quiet_and_leaves_the_environment_alone(gpt2):
    code = (
        "import os, pathlib, sys; from jaxrl_lm.models._tokenizer import Tokenizer; before = set(os.environ); "
        "Tokenizer(pathlib.Path(sys.argv[1])); print(sorted(set(os.environ) - before))"
    )
    result = run([sys.executable, "-c", code, gpt2], env={"JAX_PLATFORMS": "cpu", "HOME": os.environ["HOME"]})
    assert (result.stdout, result.stderr) == ("[]\n", "")
