// What the handlers (handlers.cc) ask of the vector code (path.cc), which is compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace moe_jax {

using Size = std::int64_t;

// fp4 is the codes of MXFP4 and of NVFP4. The first's scales are e8m0, a bare exponent. The second's are ue4m3, which
// is FP8 that is never negative or NaN. u8 is the integer formats' zero points. `Packed` in Python defines them all.
enum class Type { f32, bf16, f16, e8m0, ue4m3, u8, fp8, int8, fp4, iq4, int4, int5, int6 };

struct Activation {
  enum class Kind { none, silu, gelu_tanh, clamped_swiglu, situ, relu2 } kind;
  float gate_limit, up_limit;  // Infinite if there is none.
};

// As an array holds them: the high bits of int5 and int6 are in another one.
constexpr Size bits_of(Type type) {
  return type == Type::f32 ? 32 : type <= Type::f16 ? 16 : type <= Type::int8 ? 8 : 4;
}

constexpr Size high_bits_of(Type type) { return type == Type::int6 ? 2 : type == Type::int5; }

constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }

// An array read as rows of equal length. `data` is null if the array is absent.
struct Rows {
  char* data = nullptr;
  Type type = Type::f32;
  Size count = 0, length = 0;

  Size row_bytes() const { return length * bits_of(type) / 8; }
  char* at(Size row, Size column = 0) const { return data + (row * length + column) * bits_of(type) / 8; }
};

// One linear map for each expert.
struct Projection {
  Rows weights;        // [experts * outputs, inputs]
  Rows high_bits;      // [experts * outputs, bytes]
  Rows scales;         // [experts * outputs / block_outputs, inputs / block_inputs], both rounded up
  Rows offsets;        // The same
  Rows overall_scale;  // [experts, 1], in float32
  Rows bias;           // [experts, outputs]
};

// `out = activation(x @ projections[0].T, x @ projections[1].T)`. With no activation there is one projection.
struct Matmul {
  Rows x, out;
  Projection projections[2];
  Size block_outputs, block_inputs;  // The weights that share a scale.
  Activation activation;
  // Whether the weights are [experts * inputs, outputs], as the gradient of a projection's input reads them. They are
  // then plain, and have no bias or activation.
  bool by_input = false;
};

// Rows that are multiplied by the same expert.
constexpr Size kMaxGroupRows = 192;
struct Group {
  Size expert, count;
  const std::int32_t* x_rows;
  const std::int32_t* out_rows;
};

// Threads share out a group's outputs in multiples of this.
constexpr Size kOutputUnit = 32;

// What one thread takes of a group at a time.
struct Share {
  const Group& group;
  Size first_output, end_output;
  Size next_row;           // Of the weights, at which this thread is likely to go on, or -1.
  bool has_the_same_rows;  // As this thread's last share, which left them in its scratch memory.
};

// With no `grad`, `outs[0] = activation(gate, up)`. With that result's `grad`, `outs` are those of `gate` and `up`.
struct Activating {
  Activation activation;
  Rows gate, up, grad, outs[2];
};

// `total = stream + scale * update`, and `normed` is its RMSNorm.
struct AddNorm {
  Rows stream, update, weight, total, normed;
  float scale, eps;
};

// The rule of linear attention, as `DeltaInputs` in Python. Each array has a row for each head of each token.
struct DeltaRule {
  Rows queries, keys, values, out;
  Rows log_decays;  // In float32. A row has one, or one for each lane of a key.
  Rows betas;       // In float32, or absent.
  Size heads;
};

struct AttentionKernels;  // In attention/kernels.h.

// Each function runs on one thread, and no output's value depends on how the work was shared out.
struct Path {
  void (*multiply)(const Matmul&, const Share&);
  const AttentionKernels& attention;
  // out[token] = the sum over its `k` choices of weight * rows[row]. A row of -1 adds nothing.
  void (*combine)(const Rows& rows, const std::int32_t* row, const float* weights, Size k, const Rows& out, Size token);
  void (*activate_row)(const Activating&, Size row);
  void (*add_and_norm)(const AddNorm&, Size token);
  // Takes one head's `[key_dim, value_dim]` memory through `count` tokens, of which the first has row `row`.
  void (*update_memory)(const DeltaRule&, float* memory, Size row, Size count);
};

// The paths that this CPU can run are ranked from 0, the fastest. A rank past the last gives the last.
const Path& find_path(Size rank);

// Whether weights that are read once should bypass the caches, and so leave the rest of a step's data in them. It makes
// a step faster on AMD's CPUs. Intel's cannot have as many such reads under way as of others.
extern const bool kStreamsPastCaches;

// Memory that belongs to the calling thread, aligned for any vector. It lasts until the next call with that buffer.
enum class Buffer {
  activations, group_sums, scales, scale_lanes, last_words, last_high_bits, last_offsets, // For the matmuls.
  attention, partial, count
};
void* scratch(Buffer buffer, Size bytes);

}  // namespace moe_jax
