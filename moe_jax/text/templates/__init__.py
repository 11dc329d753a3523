"""Chat templates for the families that publish their prompt only as Python, which is parsed here and never run."""

import ast
import contextlib
from collections.abc import Container
from pathlib import Path

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_text

# Where each of DeepSeek's checkpoints has its encoder, and the constant there that holds the instructions for tools.
_ENCODERS = {
    "deepseek_v32": ("encoding/encoding_dsv32.py", "TOOLS_SYSTEM_TEMPLATE"),
    "deepseek_v4": ("encoding/encoding_dsv4.py", "TOOLS_TEMPLATE"),
}


def own_template(model_type: str | None, added_tokens: Container[str]) -> str | None:
    """Return this package's chat template for a family, if it has one."""
    if model_type == "kimi_linear" and "<|end_of_msg|>" in added_tokens:  # Kimi-K3 without its vision tower.
        model_type = "kimi_k3"
    return read_text(Path(__file__).with_name(f"{model_type}.jinja")) if model_type in (*_ENCODERS, "kimi_k3") else None


def tools_preamble(folder: Path, family: str) -> str:
    """Return DeepSeek's instructions for tools, from the checkpoint's encoder."""
    file, name = _ENCODERS.get(family, _ENCODERS["deepseek_v32"])
    if not isinstance(text := _constants(folder / file).get(name), str):
        message = f"Tools need the instructions in {folder / file}, or a chat template of your own."
        raise MoEJaxError(message, field="tools")
    return text


def effort_prompts(folder: Path) -> dict[str, str]:
    """Return the text that starts DeepSeek-V4's prompt at each level of effort. Its releases have different ones."""
    match _constants(folder / _ENCODERS["deepseek_v4"][0]):
        case {"REASONING_EFFORT_PROMPTS": dict(prompts)}:
            return {level: text for level, text in prompts.items() if isinstance(text, str)}
        case {"REASONING_EFFORT_MAX": str(text)}:
            return {"high": "", "max": text}
    return {}


def _constants(path: Path) -> dict[str, object]:
    """Return the literals that a Python file assigns at its top level. An absent file has none."""
    try:
        statements = ast.parse(read_text(path)).body if path.exists() else []
    except SyntaxError as error:
        raise MoEJaxError(f"{path} is damaged: {error}.") from None
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):  # It is not a literal.
                    constants[name] = ast.literal_eval(value)
    return constants
