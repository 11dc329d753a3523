"""All that the kernels take from tokamax's private modules. `tests/test_tokamax.py` fails if any of it moves."""

from tokamax._src.ops.attention import base, pallas_mosaic_gpu, pallas_mosaic_gpu_vjp
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_common, pallas_mosaic_gpu_kernel_sm100

Mask = base.Mask
AttentionForward = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention
ConfigSM90, ConfigSM100 = pallas_mosaic_gpu.ConfigSM90, pallas_mosaic_gpu.ConfigSM100
AttentionVjp = pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp
VjpConfigSM100 = pallas_mosaic_gpu_vjp.sm100.Config

ragged_dot_on_blackwell = pallas_mosaic_gpu_kernel_sm100.ragged_dot_gpu_non_quant_blackwell_kernel
RaggedConfig, MatmulDimension = pallas_mosaic_gpu_common.Config, pallas_mosaic_gpu_common.MatmulDimension
