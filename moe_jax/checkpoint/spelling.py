"""Finding the misspelt keys in the fields that `create` is given. A model would silently get their defaults."""

import contextlib
import dataclasses
import difflib
import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models import families
from moe_jax.models.families.family import Fields, noting_keys

logger = logging.getLogger(__name__)

_READ_LATER = {"initializer_range", "pad_token_id", "bos_token_id", "eos_token_id", "dtype", "torch_dtype"}
_READ_LATER |= {"quantization_config", "expert_dtype"}
_NEARLY_THE_SAME = 0.93  # By difflib's ratio.


def check_spelling(config: Mapping[str, Any], read: Collection[str]) -> None:
    """`read` has the keys that its family's reader sought.

    A key that transformers knows is harmless, and another family's gets a warning. A config that transformers wrote may
    also have its publisher's own keys. So there, and in sections such as RoPE's, only a near miss is refused.
    """
    is_published = "architectures" in config or "transformers_version" in config
    sections = [config, *filter(None, [config.get("text_config")])]
    if unread := [key for section in sections for key in section if key not in {*read, *_READ_LATER}]:
        harmless = _known_to_transformers(config.get("base_model_type") or config["model_type"])
        for key in (key for key in unread if key not in harmless):
            if key not in _read_by_any_family():
                _refuse(key, read, only_near_misses=is_published)
            elif not is_published:
                logger.warning("The field %r has no effect on this model.", key)
    for section in sections:
        for name in section.keys() & {"rope_parameters", "rope_scaling", "linear_attn_config"}:
            for key in set(section[name] or ()) - {*read}:
                if key not in _read_by_any_family():
                    _refuse(key, read, only_near_misses=True)


def _refuse(key: str, read: Collection[str], *, only_near_misses: bool) -> None:
    close = difflib.get_close_matches(key[:100], read, 1, _NEARLY_THE_SAME if only_near_misses else 0.6)
    if close or not only_near_misses:
        raise MoEJaxError(f"Unknown field {key!r}. {f'Did you mean {close[0]!r}?' if close else 'Remove it.'}")


def _known_to_transformers(model_type: str) -> set[str]:
    import transformers

    kind = transformers.CONFIG_MAPPING[model_type] if model_type in transformers.CONFIG_MAPPING else None  # noqa: SIM401
    kinds = [transformers.PreTrainedConfig, *([kind, *kind.sub_configs.values()] if kind else [])]
    return {field.name for one in kinds if dataclasses.is_dataclass(one) for field in dataclasses.fields(one)}


@functools.cache
def _read_by_any_family() -> set[str]:
    with noting_keys() as read:
        for model_type in families.model_types():
            with contextlib.suppress(MoEJaxError):  # Some have fields with no default.
                families.get(model_type).read_config(Fields(model_type=model_type))
    return read
