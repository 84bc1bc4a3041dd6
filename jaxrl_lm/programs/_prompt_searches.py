"""Searches for one instruction that suits a whole data set: by tree search, by evolution, or by duels."""

import asyncio
import functools
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxrl_lm.errors import UserError
from jaxrl_lm.judges import prompt_text
from jaxrl_lm.programs._shared import after_thinking, mean_score, sample_if_room
from jaxrl_lm.programs._trees import (
    answer_text,
    ask,
    by_reward,
    check_choice,
    check_counts,
    nan_last,
    refuse_pairwise_judge,
    reward_of,
)
from jaxrl_lm.rollouts import LM, Episode, Node, Row, Tree, sampled

__all__ = ["apohf", "prompt_agent", "prompt_search"]

Respond = Callable[[str, Row, LM], Awaitable[Episode]]

_EXPLAIN = (
    "A model was given this instruction:\n{instruction}\n\nThese are its {outcome} answers:\n{examples}\n\n"
    "Explain what in the instruction led to them."
)
_IMPROVE = (
    "These instructions were tried on a model, in this order:\n{history}\n\nThe last led to these {outcome} answers:\n"
    "{examples}\n\nAn analysis:\n{analysis}\n\nWrite a better instruction, and nothing else."
)
_EDIT = (
    "A model was given this text:\n{instruction}\n\nHow it did:\n{examples}\n\nWrite a better text, and nothing else."
)
_REPHRASE = "Say this instruction in other words, and write nothing else:\n{instruction}"


async def _instructed(instruction: str, row: Row, lm: LM) -> Episode:
    """Answers a row after the instruction, if that leaves room. The judges and the trainer see the plain prompt."""
    instructed = await sample_if_room(lm, f"{lm.tokenizer.escape(instruction)}\n" + row.prompt, n=1, row=row)
    [episode] = instructed or await lm.sample(row.prompt, n=1, row=row)
    return episode.attach(row.prompt)


async def _opened(opening: str, row: Row, lm: LM) -> Episode:
    """Answers a row with a response that begins with `opening`, if that leaves room."""
    opened = await sample_if_room(lm, lm.episode(row.prompt, lm.tokenizer.escape(opening), end=False, row=row), n=1)
    [episode] = opened or await lm.sample(row.prompt, n=1, row=row)
    return episode


async def _answers(text: str, rows: Sequence[Row], lm: LM, respond: Respond = _instructed) -> list[Episode]:
    """Answers and scores each row under a text. An episode that comes with a reward keeps it."""
    episodes = await asyncio.gather(*(respond(text, row, lm) for row in rows))
    return episodes if all(x.reward is not None for x in episodes) else await by_reward(episodes, lm)


def _mean_reward(episodes: Sequence[Episode]) -> float:
    return mean_score(list(map(reward_of, episodes)))


def _as_examples(episodes: Sequence[Episode]) -> str:
    """Lists answers for an editor, with any column `answer` and any `feedback` that the reward has logged."""

    def lines(x: Episode) -> Iterator[str]:
        fields = {"Question": prompt_text(x.prompt), "Response": x.text, "Score": f"{reward_of(x):g}"}
        others = {"Right answer": x.row.get("answer") if x.row else None, "Feedback": x.extras.get("feedback")}
        return (f"{label}: {text}" for label, text in (fields | others).items() if text is not None)

    return "\n\n".join("\n".join(lines(x)) for x in episodes)


def _chosen(root: Node, text: str, reward: float, answers: list[Episode]) -> Tree:
    """Returns the tree of a search that chose `text`. Each row's answer under it is a group."""
    return Tree(root, text, reward, answers, [[x] for x in answers])


async def _uninstructed(rows: Sequence[Row], lm: LM) -> Tree:
    """Returns plain samples in place of a search, so that the evaluations of a training run measure the policy."""
    groups = await lm.run(sampled, rows)
    samples = list(itertools.chain(*groups))
    return Tree(Node(), "", _mean_reward(samples), samples, list(map(list, groups)))


def _check_instruction(instruction: Any) -> None:
    if not (isinstance(instruction, str) and instruction.strip()):
        raise UserError(f"instruction must be the text to start from, not {instruction!r:.40}.")


async def prompt_agent(
    rows: list[Row],
    lm: LM,
    rng: np.random.Generator,
    held_out: bool = False,
    *,
    instruction: str,
    iterations: int = 10,
    width: int = 3,
    depth: int = 5,
    min_depth: int = 2,
    exploration: float = 2.5,
    batch_size: int = 5,
    eval_size: int = 50,
    threshold: float = 0.5,
    temperature: float = 0.0,
    editor: str = "policy",
    editor_tokens: int = 256,
    explain: str = _EXPLAIN,
    improve: str = _IMPROVE,
) -> Tree:
    """PromptAgent: tree search over instructions, which an editor revises (Wang et al., 2023, arXiv:2310.16427).

    A node's reward is the mean reward on rows that the editor never sees. An iteration descends by
    `value + exploration sqrt(log(N_parent + 1) / max(N, 1))`, and then keeps expanding and taking the best child. Each
    node on that path records the sum of the rewards from itself down.

    Args:
      instruction: the one to start from. It goes before each prompt.
      iterations: how many paths are taken.
      width: how many children a node gets, each from another batch.
      depth: the most revisions on a path.
      min_depth: below this a path also ends at a new best reward, or at one that is under the mean of its parent's and
        the root's.
      exploration: the weight of the bonus.
      batch_size: the rows of a batch. The editor sees its errors or, if there are none, all of it.
      eval_size: the rows that give a node its reward, but at most half of all.
      threshold: an answer is an error unless its reward is above this.
      temperature: of the answers. The editor samples at the run's.
      editor, editor_tokens: the role that revises, and the limit on what it writes.
      explain: asks it about a batch, with `{instruction}`, `{examples}` and `{outcome}`, which is "wrong" or "right".
      improve: asks it for an instruction, with `{history}` and `{analysis}` too.

    Returns:
      The tree. It chooses the best node on the path with the highest mean reward.
    """
    check_counts(iterations=iterations, width=width, depth=depth, batch_size=batch_size, eval_size=eval_size)
    _check_instruction(instruction)
    refuse_pairwise_judge(lm)
    if held_out:
        return await _uninstructed(rows, lm)
    if len(rows) < 2:
        raise UserError("It needs at least two rows: some to show the editor, and others to score on.")
    shuffled, split = [rows[i] for i in rng.permutation(len(rows))], min(eval_size, len(rows) // 2)
    scoring, shown, student = shuffled[:split], shuffled[split:], lm.using(temperature=temperature)

    async def revise(node: Node, batch: Sequence[int]) -> tuple[str, float]:
        answers = await _answers(node.text, [shown[i] for i in batch], student)
        errors = [x for x in answers if reward_of(x) <= threshold]
        texts = {"instruction": node.text, "examples": _as_examples(errors or answers)}
        texts |= {"outcome": "wrong" if errors else "right", "history": "\n".join(x.text for x in node.path)}
        analysis = await answer_text(lm, editor, explain.format(**texts), max_new_tokens=editor_tokens)
        text = await answer_text(lm, editor, improve.format(**texts, analysis=analysis), max_new_tokens=editor_tokens)
        return text, _mean_reward(await _answers(text, scoring, student)) if text else math.nan

    async def expand(node: Node) -> None:
        if node.done or node.children:
            return
        batches = [rng.permutation(len(shown))[:batch_size].tolist() for _ in range(width)]
        for text, reward in await asyncio.gather(*(revise(node, batch) for batch in batches)):
            if not math.isnan(reward):
                is_poor = node.depth >= min_depth and reward < (root.reward + node.reward) / 2
                node.add(text, reward=reward, done=is_poor or node.depth + 1 >= depth)
        node.done = not node.children

    def bound(node: Node) -> float:
        return node.value + exploration * math.sqrt(math.log(node.path[-2].visits + 1) / max(node.visits, 1))

    root = Node(instruction, reward=_mean_reward(await _answers(instruction, scoring, student)))
    if math.isnan(root.reward):
        raise UserError("The reward gave no score to any answer under the first instruction.")
    record, paths = root.reward, []
    for _ in range(iterations):
        node = root
        while node.children:
            node = max(node.children, key=bound)
        await expand(node)
        while node.reward <= record or node.depth <= min_depth:
            record = max(record, node.reward)
            await expand(node)
            if node.done:
                break
            node = max(node.children, key=lambda x: x.reward)
        record = max(record, node.reward)
        paths.append(node.path)
        for i, visited in enumerate(node.path):
            visited.returns.append(sum(x.reward for x in node.path[i:]))
    best = max(max(reversed(paths), key=lambda path: np.mean([x.reward for x in path])), key=lambda x: x.reward)
    return _chosen(root, best.text, best.reward, await _answers(best.text, rows, student))


async def prompt_search(
    rows: list[Row],
    lm: LM,
    rng: np.random.Generator,
    held_out: bool = False,
    *,
    instruction: str,
    rounds: int = 80,
    population: int = 30,
    children: int = 50,
    tournament: float = 0.2,
    mutation: str = "delete",
    min_tokens: int = 15,
    place: str = "prompt",
    temperature: float = 0.0,
    editor: str = "policy",
    editor_tokens: int = 256,
    edit: str = _EDIT,
    respond: Respond | None = None,
) -> Tree:
    """Evolves a text by its mean reward on the rows. But for `rounds`, as PromptQuine (arXiv:2506.17930).

    In a round each child's parent is the best of a random few. The next population is the best of the `children`
    youngest texts, so that a good parent does not hold its place for ever.

    Args:
      instruction: the text to start from.
      rounds: the most generations. The authors' 200 need a `max_calls` of about 40,000.
      population: how many texts are kept.
      children: how many mutations a round tries. One that the population has already is dropped.
      tournament: the share of the population from which a parent is chosen.
      mutation: `delete` removes 1 to 4 random tokens. With `edit`, an editor reads the parent's worst 3 answers.
      min_tokens: deletion ends once the population's mean length is no more than this.
      place: the text goes before each `prompt`, or opens each `response`.
      temperature: of the answers. The editor samples at the run's.
      editor, editor_tokens: the role that edits, and the limit on what it writes.
      edit: asks it for a text, with `{instruction}` and `{examples}`. These show what a reward function gives to
        `log_extra("feedback", ...)`.
      respond: in place of `place`, `await respond(text, row, lm)` gives a row's episode, with or without its reward.

    Returns:
      The tree of descent. It chooses the text with the highest reward, and of equal ones the first.
    """
    check_counts(population=population, children=children)
    check_counts(0, rounds=rounds)
    check_choice("mutation", mutation, ["delete", "edit"])
    check_choice("place", place, ["prompt", "response"])
    _check_instruction(instruction)
    refuse_pairwise_judge(lm)
    if held_out:
        return await _uninstructed(rows, lm)
    respond = respond or (_instructed if place == "prompt" else _opened)
    answer = functools.partial(_answers, rows=rows, lm=lm.using(temperature=temperature), respond=respond)

    async def mutate(parent: Node, rng: np.random.Generator) -> list[int]:
        if mutation == "delete":
            ids = tokens[parent]
            count = rng.integers(1, min(4, len(ids) - 1) + 1) if len(ids) > 1 else 0
            return [int(x) for x in np.delete(ids, rng.choice(len(ids), count, replace=False))]
        worst = sorted(answers[parent], key=lambda x: nan_last(reward_of(x)))[:3]
        question = edit.format(instruction=parent.text, examples=_as_examples(worst))
        return lm.encode(await answer_text(lm, editor, question, max_new_tokens=editor_tokens))

    def fitness(node: Node) -> float:
        return nan_last(node.reward)

    best = root = Node(instruction)
    tokens, answers = {root: lm.encode(instruction)}, {root: await answer(instruction)}
    root.reward, alive = _mean_reward(answers[root]), [root] * population
    if mutation == "delete" and len(tokens[root]) <= min_tokens:
        raise UserError(f"The instruction has only {len(tokens[root])} tokens to delete from. Lower min_tokens.")
    for _ in range(rounds):
        if mutation == "delete" and np.mean([len(tokens[x]) for x in alive]) <= min_tokens:
            break
        draws = rng.integers(len(alive), size=(children, max(int(tournament * len(alive)), 1)))
        parents = [max((alive[i] for i in draw), key=fitness) for draw in draws]
        known, born = {"", *(x.text for x in alive)}, []
        for parent, ids in zip(parents, await asyncio.gather(*map(mutate, parents, rng.spawn(children))), strict=True):
            if (text := lm.tokenizer.decode(ids, ())) not in known:
                born.append(parent.add(text))
                tokens[born[-1]] = ids
        for node, own in zip(born, await asyncio.gather(*(answer(x.text) for x in born)), strict=True):
            node.reward, answers[node] = _mean_reward(own), own
        best = max([best, *born], key=fitness)
        alive = sorted([*alive, *born][-children:], key=fitness, reverse=True)[:population]
        answers = {x: answers[x] for x in (best, *alive)}
    return _chosen(root, best.text, best.reward, answers[best])


async def apohf(
    rows: list[Row],
    lm: LM,
    rng: np.random.Generator,
    held_out: bool = False,
    *,
    instruction: str | Sequence[str],
    candidates: int = 200,
    duels: int = 150,
    random_duels: int = 5,
    nu: float = 1.0,
    lam: float = 0.1,
    layers: Sequence[int] = (32, 32),
    fit_steps: int = 1000,
    temperature: float = 0.0,
    encoder: str = "policy",
    editor: str = "policy",
    editor_tokens: int = 256,
    rephrase: str = _REPHRASE,
) -> Tree:
    """APOHF: a duelling bandit over instructions (Lin et al., 2024, arXiv:2405.17346).

    A small network f of the instructions' embeddings is fitted to the duels so far, by Bradley-Terry. With g its
    gradient in its weights, the next duel is between `argmax f` and the other instruction with the highest
    `f + sqrt(nu sum_k (g - g_first)_k^2 / U_k)`. U is `lam` plus the sum of `(g_1 - g_2)^2` over the duels.

    In a duel both answer one random row. A pairwise judge decides it, or else the higher reward.

    Args:
      instruction: the candidates; or one text, which the editor rephrases.
      candidates: how many rephrasings are sampled. Equal ones count once.
      duels, random_duels: how many there are, and how many of the first are between random candidates.
      nu: the weight of exploration.
      lam: regularises U and the fit.
      layers: the widths of f's hidden layers. Without any it is linear.
      fit_steps: the steps of Adam by which f is fitted anew after each duel.
      temperature: of the answers. The editor samples at the run's.
      encoder: the role whose mean hidden state, scaled to length 1, is an instruction's embedding.
      editor, editor_tokens: the role that rephrases, and the limit on what it writes.
      rephrase: asks it to, with `{instruction}`.

    Returns:
      The tree, with a child for each candidate: its reward is f, and its returns are its results. It chooses the one
      with the highest f that has duelled, and the tree's reward is the mean of that one's results.
    """
    check_counts(candidates=candidates, duels=duels, random_duels=random_duels, fit_steps=fit_steps)
    for text in instruction if isinstance(instruction, list | tuple) else [instruction]:
        _check_instruction(text)
    if not (nu >= 0 and lam > 0):
        raise UserError(f"nu must be at least 0 and lam above 0, not {nu} and {lam}.")
    if held_out:
        return await _uninstructed(rows, lm)
    if isinstance(instruction, str):
        question = rephrase.format(instruction=instruction)
        others = await ask(lm, editor, question, n=candidates, max_new_tokens=editor_tokens)
        instruction = [instruction, *(after_thinking(x.text) for x in others)]
    root, student = Node(), lm.using(temperature=temperature)
    arms = [root.add(text) for text in dict.fromkeys(instruction) if text]
    if len(arms) < 2:
        raise UserError("A duel needs two different instructions. Give a list, or an editor that rephrases.")

    # The hidden state of an action is the one before it, so the stop token's has seen the whole text.
    texts = [lm.episode("Instruction:\n", x.text, role=encoder) for x in arms]
    texts = [x[: lm.using(role=encoder).max_length - len(x.prompt_ids)] for x in texts]
    embeddings = np.array([x["hidden"][1:].mean(0) for x in await lm.read(texts, "hidden", role=encoder)], np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    sizes = itertools.pairwise([embeddings.shape[1], *layers, 1])
    start = [(rng.standard_normal(size, np.float32), rng.standard_normal(size[1], np.float32)) for size in sizes]

    pairs, outcomes = np.zeros((duels, 2), int), np.full(duels, np.nan, np.float32)  # Padded, so the fit compiles once.
    pairs[:random_duels] = [rng.choice(len(arms), 2, replace=False) for _ in pairs[:random_duels]]
    for duel in range(duels):
        row = rows[rng.integers(len(rows))]
        answers = await asyncio.gather(*(_instructed(arms[i].text, row, student) for i in pairs[duel]))
        first, second = map(reward_of, await by_reward(answers, lm))
        outcomes[duel] = first if lm.has_pairwise_judge else (1 + np.sign(first - second)) / 2
        for i, result in zip(pairs[duel], (outcomes[duel], 1 - outcomes[duel]), strict=True):
            arms[i].returns.append(float(result))
        if duel + 1 >= min(random_duels, duels):
            values, gradients = map(np.asarray, fit_duels(start, embeddings, pairs, outcomes, lam, fit_steps))
            pairs[duel + 1 : duel + 2] = next_duel(values, gradients, pairs[: duel + 1], nu, lam)
    if np.isnan(outcomes).all():
        raise UserError("The reward decided none of the duels.")
    for arm, fitted in zip(arms, values.tolist(), strict=True):
        arm.reward = fitted
    best = max((x for x in arms if x.returns), key=lambda x: x.reward)
    return _chosen(root, best.text, mean_score(best.returns), await _answers(best.text, rows, student))


def _network(layers: Any, x: jax.Array) -> jax.Array:
    for i, (weights, bias) in enumerate(layers):
        x = jnp.matmul(jax.nn.relu(x) if i else x, weights, precision="highest") + bias
    return x[..., 0]


@jax.jit
def fit_duels(
    start: Any, embeddings: jax.Array, pairs: jax.Array, outcomes: jax.Array, lam: float, steps: int
) -> tuple[jax.Array, jax.Array]:
    """Fits f to the outcomes that are not NaN. Returns each embedding's f, and its gradient in all weights."""
    is_known = ~jnp.isnan(outcomes)
    optimizer = optax.chain(optax.add_decayed_weights(lam / (is_known.sum() + 50)), optax.adam(1e-3))

    def loss(layers: Any) -> jax.Array:
        values = _network(layers, embeddings)[pairs]
        losses = optax.sigmoid_binary_cross_entropy(values[:, 0] - values[:, 1], jnp.nan_to_num(outcomes))
        return jnp.sum(losses * is_known) / jnp.maximum(is_known.sum(), 1)

    def step(_: int, carry: Any) -> Any:
        layers, state = carry
        updates, state = optimizer.update(jax.grad(loss)(layers), state, layers)
        return optax.apply_updates(layers, updates), state

    layers, _ = jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))
    gradients = jax.vmap(lambda x: ravel_pytree(jax.grad(_network)(layers, x))[0])(embeddings)
    return _network(layers, embeddings), gradients


def next_duel(values: np.ndarray, gradients: np.ndarray, pairs: np.ndarray, nu: float, lam: float) -> tuple[int, int]:
    """Returns the arm with the highest value, and the other one with the highest upper bound against it."""
    first = int(np.argmax(values))
    information = lam + np.square(gradients[pairs[:, 0]] - gradients[pairs[:, 1]]).sum(0)
    bounds = values + np.sqrt(nu * (np.square(gradients - gradients[first]) / information).sum(1))
    bounds[first] = -np.inf
    return first, int(np.argmax(bounds))
