"""The chat template that DeepSeek-V3.2's checkpoint lacks."""

import ast
from pathlib import Path

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_text

TEMPLATE = Path(__file__).with_name("deepseek_v32.jinja")


def tools_preamble(folder: Path) -> str:
    """Return the instructions that precede the tools, from the checkpoint's code, which is parsed and never run."""
    path = folder / "encoding" / "encoding_dsv32.py"
    try:
        statements = ast.parse(read_text(path)).body if path.exists() else []
    except SyntaxError as error:
        raise MoEJaxError(f"{path} is damaged: {error}.") from None
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name("TOOLS_SYSTEM_TEMPLATE")], ast.Constant(str(text))):
                return text
    raise MoEJaxError(f"Tools need the instructions in {path}, or a chat template of your own.", field="tools")
