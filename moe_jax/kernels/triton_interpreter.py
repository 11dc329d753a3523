"""Running a Triton kernel on the host, in Triton's interpreter. All use of that private module is here.

As it comes, the interpreter needs torch and a process of its own, computes on the raw bits of bfloat16, and follows any
pointer. Here it takes NumPy arrays, rounds as a GPU does, and refuses a pointer that is outside them. Results start as
NaN, or as a huge negative integer, so that whatever a kernel leaves unwritten shows.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.language import semantic
from triton.runtime import interpreter

_ONE_AT_A_TIME = threading.Lock()  # The interpreter patches `triton.language` while it runs.


def run(
    kernel: Any,
    grid: tuple[int, ...],
    constants: dict[str, Any],
    results: dict[str, jax.ShapeDtypeStruct],
    operands: dict[str, Any],
    updated: dict[str, jax.Array],
) -> dict[str, jax.Array]:
    """As `triton_compiler.run`."""

    def on_the_host(operands: dict[str, Any], updated: dict[str, Any]) -> dict[str, np.ndarray]:
        written = {name: _garbage(like) for name, like in results.items()} | jax.tree.map(np.array, updated)
        arrays = jax.tree.map(np.ascontiguousarray, operands) | written
        with _ONE_AT_A_TIME, _interpreting(jax.tree.leaves(arrays)), np.errstate(all="ignore"):
            pointers, sides = jax.tree.map(_pointer, arrays), (*grid, 1, 1)[:3]
            interpreter.interpreter_builder.set_grid_dim(*sides)
            for program in np.ndindex(sides):
                interpreter.interpreter_builder.set_grid_idx(*program)
                kernel(**pointers, **constants)
        return written

    shapes = results | {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in updated.items()}
    return jax.pure_callback(on_the_host, shapes, operands, updated, vmap_method="sequential")


def _garbage(like: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.full(like.shape, -(2**30) if jnp.issubdtype(like.dtype, jnp.integer) else np.nan, like.dtype)


def _pointer(array: np.ndarray) -> tl.tensor:
    name = {"bool": "int1", "float8_e4m3fn": "float8e4nv"}.get(array.dtype.name, array.dtype.name)
    kind = tl.pointer_type(getattr(tl, name))
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


@functools.cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _interpreting(arrays: list[np.ndarray]) -> Iterator[None]:
    builder = interpreter.InterpreterBuilder
    mended: dict[str, Any] = {"binary_op": _in_float32(builder.binary_op), "create_dot": _dot}
    mended |= {name: _within(arrays, getattr(builder, name)) for name in ("create_masked_load", "create_masked_store")}
    mended |= {"cast_impl": _cast, "create_fp_to_fp": _cast, "get_bf16": lambda _, x: _rounded([x], tl.bfloat16)}
    with contextlib.ExitStack() as patches:
        patches.callback(interpreter._patch_lang(_pointer).restore)
        patches.callback(interpreter._patch_lang(tl.standard.cdiv.fn).restore)
        patches.enter_context(mock.patch.multiple(builder, create=True, **mended))
        # These checks of integer arithmetic take half of the time, and are then thrown away.
        patches.enter_context(mock.patch.object(semantic.TritonSemantic, "binary_op_sanitize_overflow_impl", _nothing))
        patches.enter_context(mock.patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item())))
        patches.enter_context(
            mock.patch.object(triton.JITFunction, "__call__", lambda jit, *a, **named: _as_python(jit.fn)(*a, **named))
        )
        yield


def _nothing(*_: Any) -> None:
    pass


def _widened(value: Any) -> Any:
    if not isinstance(value, interpreter.TensorHandle) or value.dtype.scalar != tl.bfloat16:
        return value
    return interpreter.TensorHandle(value.data.view(jnp.bfloat16).astype(np.float32), tl.float32)


def _rounded(values: Any, kind: tl.dtype) -> Any:
    if kind == tl.bfloat16:
        return interpreter.TensorHandle(np.asarray(values).astype(jnp.bfloat16).view(np.uint16), kind)
    return interpreter.TensorHandle(np.asarray(values).astype(interpreter._get_np_dtype(kind)), kind)


def _cast(builder: Any, value: Any, kind: tl.dtype, rounding: Any = None) -> Any:
    return _rounded(_widened(value).data, kind.scalar)


def _dot(builder: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    """`einsum` starts none of BLAS's threads, which would wait for XLA's."""
    product = np.einsum("ik,kj->ij", *(np.ascontiguousarray(_widened(x).data, np.float32) for x in (a, b)))
    return interpreter.TensorHandle(total.data + product, tl.float32)


def _in_float32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def widely(builder: Any, first: Any, *rest: Any) -> Any:
        result = operation(builder, _widened(first), *map(_widened, rest))
        if result.data.dtype == bool:  # The interpreter would label a comparison with its operands' type.
            return interpreter.TensorHandle(result.data, tl.int1)
        return _rounded(result.data, tl.bfloat16) if first.dtype.scalar == tl.bfloat16 else result

    return widely


def _within(arrays: list[np.ndarray], access: Callable[..., Any]) -> Callable[..., Any]:
    spans = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]
    mask_index = access.__name__.endswith("store")

    def checked(builder: Any, pointers: Any, *rest: Any) -> Any:
        used = pointers.data[np.broadcast_to(rest[mask_index].data, pointers.data.shape).astype(bool)]
        if used.size:
            lowest, highest = int(used.min()), int(used.max())
            if not any(start <= lowest and highest < end for start, end in spans):
                raise IndexError("A Triton kernel reached outside its arrays.")
        return access(builder, pointers, *rest)

    return checked
