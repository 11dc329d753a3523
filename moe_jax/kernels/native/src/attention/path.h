// Attention's vector code, for the instruction set that is being compiled.
#pragma once

#include "attend.h"

namespace moe_jax {
namespace {

constexpr AttentionKernels kAttention = {attend};

}  // namespace
}  // namespace moe_jax
