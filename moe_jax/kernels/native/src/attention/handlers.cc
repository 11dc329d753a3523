// The entry points of attention and of the cache write.
#include <cstring>
#include <vector>

#include "../buffers.h"
#include "../threads.h"
#include "kernels.h"

namespace moe_jax {
namespace {

// The arrays are those of `PagedBatch` and `Pages` in Python. Padding tokens get zeros.
ffi::Error paged_attention(ffi::ThreadPool pool, ffi::AnyBuffer queries, ffi::AnyBuffer keys, ffi::AnyBuffer values,
                           Indices page_table, Indices query_lens, Indices kv_lens, Indices chosen,
                           ffi::Buffer<ffi::F32> sinks, ffi::Result<ffi::AnyBuffer> out, ffi::Dictionary options) {
  Attention attention{rows_of(queries), rows_of(*out), rows_of(keys), rows_of(values),
                      sinks.element_count() ? sinks.typed_data() : nullptr, queries.dimensions()[1],
                      keys.dimensions()[1], *options.get<Size>("page_size"), *options.get<Size>("window"),
                      *options.get<float>("scale")};
  Size tokens = queries.dimensions()[0], pages = page_table.dimensions()[1];
  Size top_k = chosen.element_count() / tokens;  // With chosen keys, no two queries share theirs.
  Size block_size = top_k ? 1 : ceil_div(kAttentionRows, attention.heads / attention.kv_heads);
  bool token_per_sequence = *options.get<bool>("decode_only");
  std::memset(out->untyped_data(), 0, out->size_bytes());

  std::vector<QueryBlock> blocks;
  Size work = 0;
  for (Size sequence = 0, token = 0; sequence < Size(query_lens.element_count()); sequence++) {
    Size count = query_lens.typed_data()[sequence], end = kv_lens.typed_data()[sequence];
    if (token_per_sequence) token = sequence;
    if (count <= 0) continue;
    if (token + count > tokens || end < count || end > pages * attention.page_size) {
      return ffi::Error::InvalidArgument("A sequence is longer than its queries or its page table.");
    }
    for (Size head = 0; head < attention.kv_heads; head++) {
      for (Size i = 0; i < count; i += block_size) {
        blocks.push_back({token + i, end - count + i, std::min(block_size, count - i), head,
                          page_table.typed_data() + sequence * pages,
                          top_k ? chosen.typed_data() + (token + i) * top_k : nullptr, top_k});
      }
    }
    work += 2 * (count * attention.heads + kWorkOfReading * attention.kv_heads) * end * attention.keys.length;
    token += count;
  }
  const Path& path = path_of(options);
  parallel_for(pool, blocks.size(), work, [&](Size first, Size end) {
    for (; first < end; first++) path.attention.attend(attention, blocks[first]);
  });
  return ffi::Error::Success();
}

// The result is the first argument's own memory.
ffi::Error put_rows(ffi::AnyBuffer, Indices rows, ffi::AnyBuffer values, ffi::Result<ffi::AnyBuffer> out) {
  Size count = out->dimensions()[0], bytes = out->size_bytes() / count;
  auto *to = static_cast<char*>(out->untyped_data()), *from = static_cast<char*>(values.untyped_data());
  for (Size i = 0; i < Size(rows.element_count()); i++) {
    Size row = rows.typed_data()[i];
    if (row >= 0 && row < count) std::memcpy(to + row * bytes, from + i * bytes, bytes);
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_paged_attention, paged_attention,
                              threaded().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
                                  .Arg<Indices>().Arg<Floats>().Ret<Any>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_put_rows, put_rows,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Indices>().Arg<Any>().Ret<Any>());
#pragma GCC visibility pop

}  // namespace moe_jax
