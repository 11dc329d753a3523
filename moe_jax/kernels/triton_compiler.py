"""Compiling a Triton kernel into a GPU program, through jax-triton. All that mends that package is here."""

import importlib.metadata
from typing import Any

import jax
from jax.interpreters import partial_eval
from triton.backends.nvidia import driver

if not hasattr(driver, "TMA_TF32"):  # Triton 3.6 lacks it, and jax-triton then drops its NVIDIA backend.
    driver.TMA_TF32 = 11

import jax_triton

if importlib.metadata.version("jax-triton") == "0.4.1":
    # JAX 0.12 cannot call its rule for dead code. JAX's default rule is right, and removes unused launches too.
    partial_eval.dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)


def run(
    kernel: Any,
    grid: tuple[int, ...],
    constants: dict[str, Any],
    results: dict[str, jax.ShapeDtypeStruct],
    operands: dict[str, Any],
    updated: dict[str, jax.Array],
    *,
    capability: float,
    warps: int,
    stages: int,
    registers: int | None,
) -> dict[str, jax.Array]:
    """The results and the updated arrays. Each dictionary has some of the kernel's parameters, by name."""
    refs = {name: jax.new_ref(array) for name, array in updated.items()}
    made = jax_triton.triton_call(
        kernel=kernel,
        out_type=list(results.values()),
        grid=grid,
        name=kernel.__name__,
        num_warps=warps,
        num_stages=stages,
        compute_capability=round(10 * capability),  # Without it jax-triton asks the driver, which may be absent.
        backend_options={
            "ptx_version": _ptx_version(capability),
            "enable_fp_fusion": True,
            "maxnreg": registers,
            "supported_fp8_dtypes": ("fp8e4nv",),  # Kernels only point at FP8, which any GPU can do.
        },
        **operands,
        **refs,
        **constants,
    )
    return dict(zip(results, made, strict=True)) | {name: jax.freeze(ref) for name, ref in refs.items()}


def _ptx_version(capability: float) -> int:
    """Triton would write PTX for its own assembler, but JAX's assembles it, and that may be as old as CUDA 12.6."""
    return 85 if capability < 10 else {10.0: 87, 12.0: 87, 10.3: 88, 12.1: 88}.get(capability, 90)
