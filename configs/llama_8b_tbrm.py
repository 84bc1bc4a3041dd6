"""TBRM on all weights of Llama 3.1 8B, for a v6e-64. Set `data.path` to your questions. See docs/tutorials/pod.md."""

from ml_collections import ConfigDict

import jaxrl_lm


def get_config() -> ConfigDict:
    config = jaxrl_lm.get_config("tbrm")
    config.model.path = "meta-llama/Llama-3.1-8B-Instruct"
    config.data.chat = True
    config.max_length = 2048
    config.max_new_tokens = 1024
    config.steps = 500
    config.batch_size = 64
    config.group_size = 4
    config.optimizer.learning_rate = 1e-6
    config.eval.holdout = 64
    config.checkpoint_every = 10
    config.keep_checkpoints = 2
    return config
