"""`quantize`: from an unquantised checkpoint to a packed one, a layer at a time."""

from typing import Any

from moe_jax.checkpoint.load import Loader, LoadOptions, make_runtime
from moe_jax.checkpoint.reading.source import SourceName, open_source
from moe_jax.checkpoint.skeleton import storages_of
from moe_jax.checkpoint.writing.export import check_target, write_model
from moe_jax.corpus.samples import Documents
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import PathName, as_path
from moe_jax.quant.quantize import QUANTIZERS

OPTIONS = ("revision", "dtype", "kernels", "num_layers")


def quantize(
    source: SourceName,
    folder: PathName,
    quantize: str = "int4-all",
    *,
    calibration: Documents | None = None,
    progress: bool = True,
    **options: Any,
) -> None:
    """Write the model that `load(source, quantize=...)` gives, with its weights packed, to a new folder.

    Only one layer is in memory at a time. The folder appears whole or not at all.

    Args:
        quantize: `int4-all`, `int4`, `int8` or `fp8`, as for `load`.
        calibration: Sample text, as for `load`.
        progress: Show a bar on stderr, if that is a terminal.
        **options: `load`'s `revision`, `dtype`, `kernels` and `num_layers`.
    """
    for name in options:
        check_choice("option", name, OPTIONS)
    check_choice("quantize", quantize, QUANTIZERS)
    loading = LoadOptions(quantize=quantize, calibration=calibration, progress=progress, **options)
    check_target(as_path(folder))
    opened = open_source(source, loading.num_layers, loading.revision)
    loader = Loader(opened, make_runtime(opened, loading), loading)
    if not storages_of(loader.model):
        raise MoEJaxError(f"quantize={quantize!r} packs only experts, and this model has none. Use 'int4-all'.")
    loader.calibrate()
    write_model(loader.model, folder, packed=True, progress=progress, loaded=loader.loaded)
