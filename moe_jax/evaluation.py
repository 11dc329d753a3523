"""`perplexity`: how well a model predicts a text, and how far its predictions are from another model's."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moe_jax.checkpoint.load import LoadOptions, load
from moe_jax.checkpoint.reading.source import SourceName, open_source
from moe_jax.corpus.samples import Documents, Samples, check_same_tokenizer, read_samples
from moe_jax.errors import MoEJaxError, check_at_most
from moe_jax.models.decoder import Model
from moe_jax.progress import track

logger = logging.getLogger(__name__)

WINDOW, MOST_TOKENS = 512, 2**20
_SCORED_AT_ONCE = 256  # Positions of each row.
# The options that say where and in what type a model runs. The others say what model it is.
_FOR_BOTH = ("layout", "dtype", "kernels", "exchange", "moe_max_num_tokens", "num_layers", "random_weights", "progress")


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over the tokens that were scored. The last three are None unless a reference was given.

    Attributes:
        perplexity: e to the power of the mean negative log-probability.
        tokens: How many were scored.
        kl_divergence: KL(reference, model) of the whole distributions of the next token, in nats.
        top_1_agreement: The share of positions at which both have the same most likely token.
        reference_perplexity: The reference's own perplexity.
    """

    perplexity: float
    tokens: int
    kl_divergence: float | None = None
    top_1_agreement: float | None = None
    reference_perplexity: float | None = None


class _Outputs(NamedTuple):
    """All that is kept of a model to give its logits later: its norm and head, and its last block's outputs."""

    head: Model
    hidden: list[np.ndarray]


def perplexity(
    model: Model | SourceName,
    data: Documents,
    *,
    against: Model | SourceName | None = None,
    seq_len: int | None = None,
    max_tokens: int | None = None,
    second_half: bool = False,
    **options: Any,
) -> Scores:
    """Score a model on a text. Each document is cut into windows, and each token but a window's first is scored.

    Args:
        model: A model, or a name to `load`. Two that are given by name are never in memory together.
        data: A data file in any of `finetune`'s formats, or a list of texts or of lists of token ids.
        against: The reference, such as the same model in 16 bits. It must have the same tokenizer.
        seq_len: The tokens in a window. By default 512, or the model's context if that is less.
        max_tokens: Read only this many tokens. The most, and the default, is 1,048,576.
        second_half: Score only the second half of each full window, as llama.cpp's `llama-perplexity` does.
        **options: `load`'s. The reference takes only those that say how it runs, such as `layout` and `dtype`.
    """
    loading = LoadOptions(**options)
    if jax.process_count() > 1:
        raise MoEJaxError("perplexity runs in one process. Give it a layout for one host's devices.")
    if isinstance(model, Model) and (unused := options.keys() - set(_FOR_BOTH)):
        raise MoEJaxError(f"{min(unused)} is an option of load, and the model is loaded already.")
    most = MOST_TOKENS if max_tokens is None else max_tokens
    check_at_most("max_tokens", most, MOST_TOKENS, minimum=2)
    samples, length = _read(model, against, data, seq_len, most, loading, is_limited=max_tokens is not None)
    is_full = samples.positions[:, -1:] == length - 1
    scored = is_full & (samples.positions > length // 2) if second_half else samples.positions > 0
    if not scored.any():
        raise MoEJaxError(f"second_half scores only full windows of over 2 tokens, and data has none of {length}.")

    shared = {name: value for name, value in options.items() if name in _FOR_BOTH}
    reference = None if against is None else _outputs(against, samples, shared, loading.progress)
    own = _outputs(model, samples, options, loading.progress)
    sums = np.zeros(4)
    for number in track(range(len(scored)), "Scoring", loading.progress):
        for start in range(0, scored.shape[1] - 1, _SCORED_AT_ONCE):
            here, following = np.s_[start : start + _SCORED_AT_ONCE], np.s_[start + 1 : start + 1 + _SCORED_AT_ONCE]
            if (wanted := scored[number, following]).any():
                logits = [one and one.head.unembed(one.hidden[number][:-1][here]) for one in (own, reference)]
                sums += _sums(*_together(logits), samples.input_ids[number, following], wanted)
    return _scores(sums, int(scored.sum()), has_reference=reference is not None)


def _read(
    model: Model | SourceName,
    against: Model | SourceName | None,
    data: Documents,
    seq_len: int | None,
    most_tokens: int,
    loading: LoadOptions,
    *,
    is_limited: bool,
) -> tuple[Samples, int]:
    """The samples, and the length of a window. Both models' configs are checked, and no weight is read."""
    own = model if isinstance(model, Model) else open_source(model, loading.num_layers, loading.revision)
    other = against if isinstance(against, Model | None) else open_source(against, loading.num_layers)
    context, vocab_size = min(one.config.max_positions for one in (own, other or own)), own.config.vocab_size
    length = min(WINDOW, context) if seq_len is None else seq_len
    check_at_most("seq_len", length, context, minimum=2)
    if other and other.config.vocab_size != vocab_size:
        raise MoEJaxError(
            f"The model has {vocab_size:,} tokens and the reference {other.config.vocab_size:,}, so their predictions "
            "cannot be compared. Use two models with one tokenizer."
        )
    samples, is_cut = read_samples("data", data, own.folder, vocab_size, length, most_tokens)
    if is_cut and not is_limited:
        logger.warning("Only the data's first %s tokens are scored.", f"{most_tokens:,}")
    if other:
        check_same_tokenizer(own.folder, other.folder, samples)
    return samples, length


def _outputs(model: Model | SourceName, samples: Samples, options: dict[str, Any], progress: bool) -> _Outputs:
    loaded = model if isinstance(model, Model) else load(model, **options)
    batches = samples.batches(loaded.runtime.partition.size("tokens"))
    hidden = [np.asarray(loaded.hidden_states(**batch._asdict())[-1]) for batch in track(batches, "Reading", progress)]
    if loaded is not model:
        loaded.layers, loaded.vision = nnx.List(), None
    return _Outputs(loaded, [row for batch in hidden for row in batch])


def _together(logits: list[Any]) -> Iterator[Array | None]:
    """Both models' logits on one device, since their layouts may differ."""
    return (None if one is None else jax.device_put(one, jax.local_devices()[0]) for one in logits)


@jax.jit
def _sums(
    logits: Float[Array, "tokens vocab"],
    reference: Float[Array, "tokens vocab"] | None,
    targets: Int[Array, " tokens"],
    scored: Bool[Array, " tokens"],
) -> Float[Array, "4"]:
    """Over the scored tokens: the model's loss, the reference's, the KL divergence, and the agreements."""
    ours, theirs = (jax.nn.log_softmax(one) for one in (logits, logits if reference is None else reference))
    losses = (-jnp.take_along_axis(one, targets[:, None], 1)[:, 0] for one in (ours, theirs))
    each = *losses, (jnp.exp(theirs) * (theirs - ours)).sum(1), ours.argmax(1) == theirs.argmax(1)
    return jnp.where(scored, jnp.stack(each), 0).sum(1)


def _scores(sums: np.ndarray, tokens: int, *, has_reference: bool) -> Scores:
    loss, reference_loss, divergence, agreement = (sums / tokens).tolist()
    for name, value in (("model", loss), ("reference", reference_loss)):
        if not value < math.log(np.finfo(float).max):
            raise MoEJaxError(f"The {name}'s mean loss is {value:g}. Its weights are damaged, or its dtype overflows.")
    if not has_reference:
        return Scores(math.exp(loss), tokens)
    return Scores(math.exp(loss), tokens, max(0.0, divergence), agreement, math.exp(reference_loss))
