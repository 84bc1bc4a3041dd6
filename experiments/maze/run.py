"""Offline and online RL on LMRL-Gym's fully observed maze. README.md has the design."""

import re
import sys
from pathlib import Path

import logs
import numpy as np
import optax
import safetensors.numpy
from figures import draw

import jaxrl_lm
from jaxrl_lm.envs import Maze
from jaxrl_lm.search import ILQL

sys.path.append(str(Path(__file__).parents[1]))
import studies
from scratch_model import write_model

# Each move is one token, and an observation is three: its fixed start, the position and the walls.
PARTS = [re.fullmatch(r"(.*: )(\S+)( Walls.*)", Maze().reset(options={"start": x})[0]).groups() for x in logs.STARTS]
WORDS = [*logs.MOVES, *sorted({word for parts in PARTS for word in parts})]
LIMITS = {"history": 1, "max_new_tokens": 2, "max_length": 16}
TURNS, SAMPLES, ETAS = 101, 8, {"monte_carlo_returns": 4.0, "ilql": 16.0}
SHARED = LIMITS | {"compute_dtype": "float32", "optimizer.schedule": "cosine", "optimizer.warmup_fraction": 0.05}
SHARED |= {"eval.samples": 0, "checkpoint_every": 10_000, "logging.progress": False, "logging.tensorboard": False}


def critic_optimizer(learning_rate):
    """Adam without momentum, which makes values and their targets chase each other, and with faster heads."""
    heads = optax.masked(optax.scale(10.0), lambda params: {name: name == "heads" for name in params})
    return optax.chain(optax.adam(learning_rate, b1=0.0, b2=0.95), heads)


# A batch is one row from each sub-maze.
OFFLINE = {"batch_size": 3, "data.shuffle": False, "microbatch.rows": 3, "microbatch.length": 128}
OFFLINE |= {"optimizer.learning_rate": 3e-3}
CRITIC = OFFLINE | {"optimizer.fn": critic_optimizer}
SETTINGS = {
    "bc": OFFLINE | {"steps": 200},
    "filtered_bc": OFFLINE | {"steps": 200},
    "monte_carlo_returns": CRITIC | {"steps": 750, "loss.cql_weight": 1.0},
    "ilql": CRITIC
    | {
        "steps": 1500,
        "loss.cql_weight": 0.03,
        "loss.tau": 0.85,
        "loss.bootstrap": True,
        "roles.target.follow_rate": 1.0,
    },
    "ppo": {
        "env.fn": "jaxrl_lm.envs:Maze",
        "env.max_turns": TURNS,
        "steps": 40,
        "batch_size": 16,
        "optimizer.learning_rate": 5e-4,
        "roles.critic.optimizer.learning_rate": 3e-3,
        "stages.returns.gamma": 0.99,
        "stages.kl.beta": 0.01,
        "loss.plus.value.clip": None,
    },
}


def untrained_model(folder: Path, seed: int) -> Path:
    """Its embeddings are of size 1. Smaller ones drown in the large constant that all values share."""
    path = write_model(folder, words=WORDS, layers=1, context=32, seed=seed) / "model.safetensors"
    weights = safetensors.numpy.load_file(path)
    weights["model.embed_tokens.weight"] /= weights["model.embed_tokens.weight"].std()
    safetensors.numpy.save_file(weights, path, metadata={"format": "pt"})
    return folder


def evaluate(model, seed: int, **options) -> dict:
    """Plays the real maze from every start."""
    problems = [{"start": list(start)} for start in logs.STARTS]
    options |= {"samples": SAMPLES, "max_turns": TURNS, "batch_size": len(problems), "seed": seed}
    played = jaxrl_lm.play(Maze, model, problems, **LIMITS, **options)
    solved = [info["solved"] for x in played for info in x["info"]]
    return {"by_start": [float(np.mean(x["returns"])) for x in played], "solved": float(np.mean(solved))}


def one_seed(seed: int, folder: Path) -> dict:
    def train(recipe, start, **changes):
        data = {} if recipe == "ppo" else {"data.path": rows}
        settings = SHARED | SETTINGS[recipe] | data | {"model.path": start, "seed": seed} | changes
        return jaxrl_lm.train(recipe, folder / recipe, settings)

    rows, untrained = logs.rows(seed), untrained_model(folder / "untrained", seed)
    totals = np.array([[sum(rewards) for rewards in row["turn_rewards"]] for row in rows])
    cloned = train("bc", untrained)
    # Returns are whole numbers, so this keeps the best tenth and those that tie with them.
    best = train("filtered_bc", untrained, **{"loss.threshold": float(np.quantile(totals, 0.9, method="lower")) - 0.5})
    results = {"bc": evaluate(cloned.model, seed), "filtered_bc": evaluate(best.model, seed)}
    for recipe, eta in ETAS.items():
        critic = train(recipe, untrained).roles["critic"]
        results[recipe] = evaluate(cloned.model, seed, guide=ILQL(eta=eta), critic=critic)
    online = train("ppo", cloned.workdir / "model")
    results["ppo"] = evaluate(online.model, seed)
    logged = totals - ~np.array([row["terminated"] for row in rows])  # The time limit would have cost one more.
    return {"logged": float(logged.mean()), "methods": results, "ppo_curve": [x["reward"] for x in online.metrics]}


def main() -> None:
    flags = studies.parse_flags(__file__, __doc__)
    folders = [flags.workdir / f"seed_{seed}" for seed in range(flags.seeds)]
    seeds = [studies.kept(x.with_suffix(".json"), one_seed, seed, x) for seed, x in enumerate(folders)]
    steps = logs.distances(logs.GOAL)
    results = {"starts": logs.STARTS, "optimum": [1 - steps[start] for start in logs.STARTS], "seeds": seeds}
    print(draw(results, studies.save(flags.out, results)))


if __name__ == "__main__":
    main()
