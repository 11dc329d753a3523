"""An `adapter_config.json`: what it asks for that we cannot do, and each module's rank and scale."""

import math
import re

from moe_jax.checkpoint.peft_names import DOWN, FIRST_VERSION, GATE_UP
from moe_jax.errors import MoEJaxError
from moe_jax.models.families.family import Fields

# Settings that are applied, only affect training, or show in the tensors. Any other must be off.
_ACCEPTED = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "bias", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "eva_config", "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other initialisations change the base's weights.


class PeftSettings:
    """A checked `adapter_config.json`."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        fields.require("peft_type", "LORA")
        fields.require("bias", "none")
        fields.require("init_lora_weights", *_KEEP_THE_BASE)
        fields.refuse(*(name for name in fields if name not in _ACCEPTED))

    def rank_and_scale(self, module: str | None = None) -> tuple[int, float]:
        """The rank and scale of a module or parameter, by its full name. With None, those that no pattern overrides."""
        rank = self._for(module, "r", "rank_pattern").count("r", default=8)
        alpha = self._for(module, "lora_alpha", "alpha_pattern").number("lora_alpha", default=8, above=0)
        return rank, alpha / (math.sqrt(rank) if self._fields.flag("use_rslora") else rank)

    def wrapped_parameter(self, wrapper: str, *, has_inner: bool) -> str:
        """The name of the parameter that a PEFT wrapper of the experts adapts. Of two, the inner has `gate_up_proj`."""
        if tuple(map(int, re.findall(r"\d{1,9}", str(self._fields.get("peft_version"))))) < FIRST_VERSION:
            first = ".".join(map(str, FIRST_VERSION))
            raise MoEJaxError(f"Its peft_version is before {first}, which changed the layout of the experts' factors.")
        if wrapper.endswith(".base_layer"):
            return wrapper.removesuffix("base_layer") + GATE_UP
        targets, gate_up = self._fields.get("target_parameters"), f"{wrapper}.{GATE_UP}"
        # As in PEFT, a target is the end of a parameter's name, so it may name one layer or all.
        named = any(f".{gate_up}".endswith(f".{target}") for target in (targets if isinstance(targets, list) else ()))
        return gate_up if named and not has_inner else f"{wrapper}.{DOWN}"

    def _for(self, module: str | None, name: str, patterns: str) -> Fields:
        for pattern, value in self._fields.section(patterns).items() if module else ():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module or ""):
                    return Fields({name: value})
            except re.error as error:
                raise MoEJaxError(f"{patterns} has {pattern!r}, which is no regular expression: {error}.") from None
        return self._fields
