// The entry points of attention, of linear attention and of the cache write.
//
// Shapes are checked in Python, where these calls are made. Indices come from data, so they are checked here.
#include <cstring>
#include <vector>

#include "../buffers.h"
#include "../threads.h"
#include "schedule.h"

namespace moe_jax {
namespace {

void run(ffi::ThreadPool& pool, Schedule& schedule, const ffi::Dictionary& options) {
  const AttentionKernels& kernels = path_of(options).attention;
  schedule.cut();
  parallel_for(pool, schedule.tasks(), schedule.work(kWorkOfReading), [&](Size, Size) { schedule.run(kernels); });
}

// The arrays are those of `PagedBatch` and `Pages` in Python. Padding tokens get zeros. `lse` may be empty.
ffi::Error paged_attention(ffi::ThreadPool pool, Any queries, Any keys, Any values, Indices page_table,
                           Indices query_lens, Indices kv_lens, Indices chosen, Any sinks, ffi::Result<Any> out,
                           ffi::ResultBuffer<ffi::F32> lse, ffi::Dictionary options) {
  Attention attention{rows_of(queries), rows_of(*out), rows_of(keys), rows_of(values), rows_of(sinks),
                      queries.dimensions()[1], keys.dimensions()[1], *options.get<Size>("page_size"),
                      *options.get<Size>("window"), *options.get<float>("scale")};
  if (lse->element_count()) attention.lse = lse->typed_data();
  Size tokens = queries.dimensions()[0], pages = page_table.dimensions()[1], token = 0;
  bool token_per_sequence = *options.get<bool>("decode_only");
  auto pad_until = [&](Size end) {
    Size bytes = attention.heads * attention.out.row_bytes();
    if (end > token) std::memset(attention.out.data + token * bytes, 0, (end - token) * bytes);
    token = end;
  };

  Schedule schedule(attention, chosen.typed_data(), chosen.element_count() / tokens);
  for (Size sequence = 0; sequence < Size(query_lens.element_count()); sequence++) {
    Size count = query_lens.typed_data()[sequence], end = kv_lens.typed_data()[sequence];
    if (count <= 0) continue;
    if (token_per_sequence) pad_until(std::min(sequence, tokens));
    if (token + count > tokens || end < count || end > pages * attention.page_size) {
      return ffi::Error::InvalidArgument("A sequence is longer than its queries or its page table.");
    }
    schedule.add_sequence(token, count, end, page_table.typed_data() + sequence * pages);
    token += count;
  }
  pad_until(tokens);
  run(pool, schedule, options);
  return ffi::Error::Success();
}

// As `Blockwise.forward_runs` in Python. Each row of the batch is a sequence, and its keys are one page.
ffi::Error flash_attention(ffi::ThreadPool pool, Any queries, Any keys, Any values, Indices first_keys,
                           ffi::Result<Any> out, ffi::ResultBuffer<ffi::F32> lse, ffi::Dictionary options) {
  Size length = queries.dimensions()[1];
  Attention attention{rows_of(queries), rows_of(*out), rows_of(keys), rows_of(values), {}, queries.dimensions()[2],
                      keys.dimensions()[2], length, 0, *options.get<float>("scale"), first_keys.typed_data(),
                      lse->typed_data()};
  Schedule schedule(attention, nullptr, 0);
  std::vector<Index> pages(queries.dimensions()[0]);
  for (Size row = 0; row < Size(pages.size()); row++) {
    pages[row] = row;
    schedule.add_sequence(row * length, length, length, &pages[row]);
  }
  run(pool, schedule, options);
  return ffi::Error::Success();
}

// `arrays` has five for each projection: `x`, its cache, its norm's weight and bias, and its turns. A cache's result is
// its own memory, and a row outside it is not written.
ffi::Error cache_write(ffi::ThreadPool pool, Indices rows, ffi::RemainingArgs arrays, ffi::RemainingRets results,
                       ffi::Dictionary options) {
  auto eps = *options.get<ffi::Span<const float>>("eps");
  auto first_turned = *options.get<ffi::Span<const Index>>("first_turned");
  auto interleaved = *options.get<ffi::Span<const Index>>("interleaved");
  std::vector<Heads> projections(results.size());
  Size numbers = 0;
  for (Size i = 0; i < Size(projections.size()); i++) {
    auto array = [&](Size field) { return *arrays.get<Any>(5 * i + field); };
    Any x = array(0);
    projections[i] = {rows_of(x), rows_of(**results.get<Any>(i)), rows_of(array(2)), rows_of(array(3)),
                      rows_of(array(4)), x.dimensions()[1], first_turned[i], bool(interleaved[i]),
                      array(1).element_count() > 0, eps[i]};
    numbers += x.element_count();
  }
  const AttentionKernels& kernels = path_of(options).attention;
  parallel_for(pool, rows.element_count(), 2 * kWorkOfReading * numbers, [&](Size token, Size end) {
    for (; token < end; token++) {
      for (const Heads& heads : projections) {
        Size place = heads.cached ? rows.typed_data()[token] : token;
        if (place >= 0 && place * heads.count < heads.out.count) kernels.finish_heads(heads, token, place);
      }
    }
  });
  return ffi::Error::Success();
}

// As `GatedDeltaRule.update` in Python. The second result is the pool's own memory. A sequence whose target is -1
// is not stored.
ffi::Error delta_rule(ffi::ThreadPool pool, Any queries, Any keys, Any values, Floats log_decays, Any betas, Any,
                      Indices slots, Indices targets, Indices query_lens, Indices kv_lens, ffi::Result<Any> out,
                      ffi::Result<Floats> memories, ffi::Dictionary options) {
  Size tokens = queries.dimensions()[0], heads = queries.dimensions()[1], sequences = slots.element_count();
  Size size = keys.dimensions()[2] * values.dimensions()[2], decays = log_decays.dimensions()[2];
  Rows of_decays{static_cast<char*>(log_decays.untyped_data()), Type::f32, tokens * heads, decays};
  DeltaRule rule{rows_of(queries), rows_of(keys), rows_of(values), rows_of(*out), of_decays, rows_of(betas), heads};
  std::vector<Size> firsts(sequences + 1);
  for (Size i = 0; i < sequences; i++) {
    Size count = query_lens.typed_data()[i], slot = slots.typed_data()[i];
    firsts[i + 1] = firsts[i] + count;
    if (count < 0 || firsts[i + 1] > tokens || (count && (slot < 0 || slot >= memories->dimensions()[0]))) {
      return ffi::Error::InvalidArgument("A sequence is longer than its queries, or has no slot.");
    }
  }
  const Path& path = path_of(options);
  parallel_for(pool, sequences * heads, kWorkOfReading * firsts.back() * heads * size, [&](Size task, Size end) {
    std::vector<float> copy;
    for (; task < end; task++) {
      Size sequence = task % sequences, head = task / sequences, count = firsts[sequence + 1] - firsts[sequence];
      if (!count) continue;
      float* memory = memories->typed_data() + (slots.typed_data()[sequence] * heads + head) * size;
      if (targets.typed_data()[sequence] < 0) {
        copy.assign(memory, memory + size);
        memory = copy.data();
      }
      if (kv_lens.typed_data()[sequence] <= count) std::fill_n(memory, size, 0.f);
      path.update_memory(rule, memory, firsts[sequence] * heads + head, count);
    }
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_paged_attention, paged_attention,
                              threaded().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
                                  .Arg<Indices>().Arg<Any>().Ret<Any>().Ret<Floats>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_jax_flash_attention, flash_attention,
    threaded().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Indices>().Ret<Any>().Ret<ffi::Buffer<ffi::F32>>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_cache_write, cache_write,
                              threaded().Arg<Indices>().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_delta_rule, delta_rule,
                              threaded().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Floats>().Arg<Any>().Arg<Any>()
                                  .Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Ret<Any>()
                                  .Ret<Floats>().Attrs());
#pragma GCC visibility pop

}  // namespace moe_jax
