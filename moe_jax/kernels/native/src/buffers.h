// What all handlers share: describing XLA's buffers and options to the vector code.
#pragma once

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace moe_jax {

namespace ffi = xla::ffi;
using Index = std::int32_t;
using Indices = ffi::Buffer<ffi::S32>;

// What a packed format keeps in words of int32, and in bytes.
struct Packing {
  Type words = Type::f32, bytes = Type::u8;
};

// An absent array is passed as an empty one.
inline Rows rows_of(const ffi::AnyBuffer& buffer, Packing packing = {}) {
  Size size = buffer.element_count();
  if (!size) return {};
  Size length = buffer.dimensions().back();
  Rows rows{static_cast<char*>(buffer.untyped_data()), Type::f32, size / length, length};
  switch (buffer.element_type()) {
    case ffi::BF16: rows.type = Type::bf16; break;
    case ffi::F16: rows.type = Type::f16; break;
    case ffi::F8E4M3FN: rows.type = Type::fp8; break;
    case ffi::U8: rows.type = packing.bytes; break;
    case ffi::S32: rows.type = packing.words, rows.length *= 32 / bits_of(packing.words); break;
    default: break;
  }
  return rows;
}

inline const Path& path_of(const ffi::Dictionary& options) { return find_path(*options.get<Size>("path")); }

using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
inline auto threaded() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace moe_jax
