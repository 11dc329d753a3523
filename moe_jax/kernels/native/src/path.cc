// The vector code for one instruction set. The build compiles this file once for each, with MOE_JAX_PATH as its name.
#include "attention/path.h"
#include "delta_rule.h"
#include "matmul/matmul.h"
#include "tokens.h"

namespace moe_jax::paths {
extern const Path MOE_JAX_PATH = {multiply, kAttention, combine, activate_row, add_and_norm, update_memory};
}
