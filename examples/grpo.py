"""GRPO: sample groups of replies with `LLM`, train on how each compares with its group, and hand the weights back.

    python examples/grpo.py

It teaches a tiny new model to reply with even token ids. For a real task, load a model and write another `reward`.
`moe_jax.train.GRPO` is this loop with more options. Start from this one to write a loop that it cannot run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import moe_jax

FIELDS = {
    "model_type": "qwen3_moe",
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
GROUP, REPLY_TOKENS, CLIP = 8, 8, 0.2


def clipped_loss(log_probs: jax.Array, sampled_log_probs: jax.Array, advantages: jax.Array) -> jax.Array:
    """PPO's, for each token. The ratio allows for the weights having moved since the token was drawn."""
    ratio = jnp.exp(log_probs - sampled_log_probs)
    return -jnp.minimum(ratio * advantages[:, None], ratio.clip(1 - CLIP, 1 + CLIP) * advantages[:, None])


def as_batch(outputs: Sequence[Any], length: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Arguments for `Trainer.step`, with a row for each sample, and the log-probabilities that they were drawn with."""
    samples = [(output.prompt_token_ids, sample) for output in outputs for sample in output.outputs]
    ids, is_reply, sampled = (np.zeros((len(samples), length), dtype) for dtype in (np.int32, bool, np.float32))
    segments, routes = np.full(ids.shape, -1), np.full((*ids.shape, *samples[0][1].routed_experts.shape[1:]), -1)
    for row, (prompt, sample) in enumerate(samples):
        start, end = len(prompt), len(prompt) + len(sample.token_ids)
        ids[row, :end], segments[row, :end], is_reply[row, start:end] = prompt + sample.token_ids, 0, True
        drawn = zip(sample.logprobs, sample.token_ids, strict=True)
        sampled[row, start:end] = [step[token].logprob for step, token in drawn]
        routes[row, : end - 1] = sample.routed_experts  # The last token was never run.
    return {"input_ids": ids, "segment_ids": segments, "loss_mask": is_reply, "routed_experts": routes}, sampled[:, 1:]


def grpo(model: Any, prompts: list[list[int]], reward: Callable[[list[int]], float], rounds: int) -> list[float]:
    """Train the model in place. Returns each round's mean reward."""
    trainer = moe_jax.train.Trainer(model, optax.adam(0.01), clipped_loss, clip_norm=1.0, remat=False)
    length, history = max(map(len, prompts)) + REPLY_TOKENS, []
    # The engine has a copy of its own, so it could go on sampling while the trainer steps.
    with moe_jax.LLM(jax.tree.map(jnp.copy, model)) as llm:
        for number in range(rounds):
            options = {"n": GROUP, "max_tokens": REPLY_TOKENS, "logprobs": 0, "routed_experts": True}
            # The loss is for the model's own distribution, whatever its generation_config.json suggests.
            options |= {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
            seeds = range(number * len(prompts), (number + 1) * len(prompts))
            outputs = llm.generate(prompts, [moe_jax.SamplingParams(seed=seed, **options) for seed in seeds])

            rewards = np.array([[reward(sample.token_ids) for sample in output.outputs] for output in outputs])
            advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
            batch, sampled = as_batch(outputs, length)
            for _ in range(2):
                trainer.step(**batch, extras={"sampled_log_probs": sampled, "advantages": advantages.ravel()})

            llm.update_weights(model)
            history.append(float(rewards.mean()))
            print(f"round {number}: mean reward {history[-1]:.2f}")
    return history


def share_of_even_tokens(tokens: list[int]) -> float:
    return float(np.mean(np.array(tokens) % 2 == 0))


def main() -> list[float]:
    return grpo(moe_jax.create(FIELDS), [[1, 2, 3], [4, 5]], share_of_even_tokens, rounds=20)


if __name__ == "__main__":
    main()
