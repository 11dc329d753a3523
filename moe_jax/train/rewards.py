"""A user's reward functions: finding them by name, calling them as TRL does, and checking what they return."""

import asyncio
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, datasets
from moe_jax.sharding import hosts
from moe_jax.train.examples import Question

type RewardFunc = Callable[..., Any]

_OUR_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric")
_LARGEST = float(np.finfo(np.float32).max)


class TrainerState(NamedTuple):
    """What a reward function is told of the run: how many steps it has taken, and will take if that is known."""

    global_step: int
    max_steps: int | None


class Answer(NamedTuple):
    """One sampled completion of a question."""

    question: Question
    ids: list[int]
    text: str


class Rewards:
    """Reward functions, each a callable or a name such as `rewards.py:accuracy`, and the weights of their sum."""

    def __init__(self, funcs: RewardFunc | str | Sequence[RewardFunc | str], weights: Sequence[float] = ()) -> None:
        several: list[Any] = list(funcs) if isinstance(funcs, list | tuple) else [funcs]
        if not several:
            raise MoEJaxError("GRPO needs a reward function. Give --reward-funcs FILE.py:NAME.")
        if weights and len(weights) != len(several):
            raise MoEJaxError(f"There are {len(weights)} reward_weights for {len(several)} reward function(s).")
        import_once = functools.cache(_import)  # Several functions may come from one file.
        self.funcs = [_find(one, import_once) if isinstance(one, str) else one for one in several]
        for given, func in zip(several, self.funcs, strict=True):
            if not callable(func):
                raise MoEJaxError(f"A reward function must be callable, and {given!r} is a {type(func).__name__}.")
        names = [_name_of(func) for func in self.funcs]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self.weights = np.array(weights or [1.0] * len(names))
        # One loop serves all calls, since an async function's client may be bound to the first that it meets.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def check_columns(self, columns: Collection[str]) -> None:
        """Raise unless each function can be called on rows with these columns."""
        if taken := [name for name in ("prompts", "completions", "trainer_state", "log_metric") if name in columns]:
            raise MoEJaxError(f"The column {taken[0]!r} has the name of a reward function's own argument. Rename it.")
        for name, func in zip(self.names, self.funcs, strict=True):
            try:
                inspect.signature(func).bind(**_taken_by(func, dict.fromkeys([*_OUR_ARGUMENTS, *columns])))
            except (TypeError, ValueError) as error:
                raise MoEJaxError(
                    f"The reward function {name} cannot be called: {error}. It may take these by name: "
                    f"{', '.join([*_OUR_ARGUMENTS, *columns])}."
                ) from None

    def __call__(self, answers: Sequence[Answer], state: TrainerState) -> tuple[np.ndarray, dict[str, float]]:
        """Each function's rewards, `[functions, answers]` with NaN for None, and the means of what they logged.

        Only the first host calls the functions, so all get the same rewards, however those are made.
        """
        if jax.process_count() == 1:  # An error then keeps its cause.
            rewards, logged = self._call_all(answers, state)
        else:
            rewards, logged = hosts.on_first(lambda: self._call_all(answers, state))
        return np.array(rewards, np.float64), logged

    def close(self) -> None:
        hosts.in_a_new_thread(self._runner.close)

    def _call_all(self, answers: Sequence[Answer], state: TrainerState) -> tuple[list[list[float]], dict[str, float]]:
        logged: dict[str, list[float]] = {}

        def log_metric(name: str, value: float) -> None:
            if name == "step":
                raise ValueError("the log's own key 'step' cannot name a metric")
            logged.setdefault(str(name), []).append(float(value))

        rewards = []
        for name, func in zip(self.names, self.funcs, strict=True):
            arguments = _arguments(answers) | {"trainer_state": state, "log_metric": log_metric}
            try:
                result = func(**_taken_by(func, arguments))
                if inspect.iscoroutine(result):  # The caller's thread may be running a loop, as a notebook's is.
                    result = hosts.in_a_new_thread(lambda result=result: self._runner.run(result))  # type: ignore[misc]
            except Exception as error:
                raise MoEJaxError(
                    f"The reward function {name} failed after {state.global_step} step(s): {_described(error)}"
                ) from error
            rewards.append(_checked(name, result, answers))
        return rewards, {name: float(np.mean(values)) for name, values in logged.items()}


def _arguments(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """A list for each column, with an item for each answer. A prompt of messages gets its completion as one too."""

    def completion(answer: Answer) -> Any:
        is_chat = isinstance(answer.question.prompt[0], dict)
        return [{"role": "assistant", "content": answer.text}] if is_chat else answer.text

    columns = dict.fromkeys(name for answer in answers for name in answer.question.columns)
    return {name: [answer.question.columns.get(name) for answer in answers] for name in columns} | {
        "prompts": [answer.question.prompt for answer in answers],
        "completions": list(map(completion, answers)),
        "completion_ids": [list(answer.ids) for answer in answers],
    }


def _taken_by(func: RewardFunc, arguments: dict[str, Any]) -> dict[str, Any]:
    """All the arguments if the function has `**kwargs`, or else those that it names."""
    parameters = inspect.signature(func).parameters
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _checked(name: str, result: Any, answers: Sequence[Answer]) -> list[float]:
    rewards = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(rewards, list | tuple) or len(rewards) != len(answers):
        got = f"{len(rewards)} rewards" if isinstance(rewards, list | tuple) else repr(rewards)
        raise MoEJaxError(
            f"The reward function {name} returned {got}. It must return a list, with a reward for each of the "
            f"{len(answers)} completions."
        )
    rewards = [reward.tolist() if hasattr(reward, "tolist") else reward for reward in rewards]
    for reward, answer in zip(rewards, answers, strict=True):
        if reward is not None and not (isinstance(reward, Real) and abs(reward) <= _LARGEST):  # type: ignore[operator]
            raise MoEJaxError(
                f"{answer.question.place}: The reward function {name} gave {reward!r} for the completion "
                f"{answer.text[:200]!r}. A reward is a finite number, or None where the function does not apply."
            )
    return [np.nan if reward is None else float(reward) for reward in rewards]


def _name_of(func: Any) -> str:
    return getattr(getattr(func, "func", func), "__name__", type(func).__name__)  # A partial has a `func`.


def _described(error: Exception) -> str:
    """An exception, and the line that raised it, for a command that shows no traceback."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_importers = isinstance(error, SyntaxError) or last.filename.startswith("<frozen")
    return f"{type(error).__name__}: {error}" + ("." if is_importers else f" ({last.filename}, line {last.lineno}).")


def _find(name: str, import_module: Callable[[str], Any]) -> Any:
    """What `FILE.py:NAME` or `package.module:NAME` names."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute.isidentifier():
        raise MoEJaxError(f"Name a reward function as FILE.py:NAME or package.module:NAME, not {name!r}.")
    if not hasattr(module := import_module(source), attribute):
        raise MoEJaxError(f"{source} has no reward function {attribute!r}.")
    return getattr(module, attribute)


def _import(source: str) -> Any:
    """A module, by its name or its file. A file may import its neighbours, as a script may."""
    if is_file := source.endswith(".py"):
        datasets.check_file(path := as_path(source))
    try:
        if not is_file:
            return importlib.import_module(source)
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        spec: Any = importlib.util.spec_from_file_location(f"moe_jax_rewards_{path.stem}", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise MoEJaxError(f"Cannot import {source} for its reward function: {_described(error)}") from error
    return module
