// The entry points that XLA calls. They describe its buffers to the vector code, and share the work among threads.
//
// Shapes are checked in Python, where these calls are made. Indices come from data, so they are checked here.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "threads.h"

namespace moe_jax {
namespace {

constexpr Size kArraysOfAProjection = 6;

Activation activation_of(const ffi::Dictionary& options) {
  using Kind = Activation::Kind;
  static const std::map<std::string_view, Kind> kKinds = {{"", Kind::none},
                                                          {"silu", Kind::silu},
                                                          {"gelu_tanh", Kind::gelu_tanh},
                                                          {"clamped_swiglu", Kind::clamped_swiglu},
                                                          {"situ", Kind::situ},
                                                          {"relu2", Kind::relu2}};
  auto limits = *options.get<ffi::Span<const float>>("limits");
  return {kKinds.at(*options.get<std::string_view>("activation")), limits[0], limits[1]};
}

// `arrays` are the fields of each `Projection`, and this matmul's are those from number `first` on.
Matmul describe(ffi::AnyBuffer x, ffi::RemainingArgs arrays, Size first, ffi::AnyBuffer out,
                const ffi::Dictionary& options) {
  static const std::map<std::string_view, Packing> kFormats = {{"", {}},
                                                               {"fp8", {Type::fp8}},
                                                               {"iq4", {Type::iq4}},
                                                               {"int4", {Type::int4}},
                                                               {"int5", {Type::int5}},
                                                               {"int6", {Type::int6}},
                                                               {"int8", {Type::int8}},
                                                               {"mxfp4", {Type::fp4, Type::e8m0}},
                                                               {"nvfp4", {Type::fp4, Type::ue4m3}}};
  Matmul matmul{rows_of(x), rows_of(out), {}, *options.get<Size>("block_outputs"), *options.get<Size>("block_inputs"),
                activation_of(options)};
  Packing packing = kFormats.at(*options.get<std::string_view>("format"));
  for (Size p = 0; p < 1 + (matmul.activation.kind != Activation::Kind::none); p++) {
    auto buffer = [&](Size i) { return *arrays.get<ffi::AnyBuffer>((first + p) * kArraysOfAProjection + i); };
    auto array = [&](Size i) { return rows_of(buffer(i), packing); };
    matmul.projections[p] = {array(0), rows_of(buffer(1), {Type::u8}), array(2), array(3), array(4), array(5)};
  }
  return matmul;
}

// The rows of a matmul, added in order of their experts.
class RowsByExpert {
 public:
  void add(Size expert, Index x_row, Index out_row) {
    if (runs_.empty() || runs_.back().expert != expert) runs_.push_back({expert, Size(x_rows_.size()), 0});
    runs_.back().count++;
    x_rows_.push_back(x_row);
    out_rows_.push_back(out_row);
  }

  // The matmuls take the same rows, and their weights are stored alike.
  void multiply(ffi::ThreadPool& pool, const Path& path, const std::vector<Matmul>& matmuls) const {
    std::vector<Group> groups;
    for (auto [expert, first, count] : runs_) {
      for (Size left = ceil_div(count, kMaxGroupRows); left; left--) {  // In equal parts.
        Size taken = ceil_div(count, left);
        groups.push_back({expert, taken, &x_rows_[first], &out_rows_[first]});
        first += taken, count -= taken;
      }
    }
    auto units_of = [](const Matmul& matmul) { return ceil_div(matmul.out.length, kOutputUnit); };
    Size units = 0;
    for (const Matmul& matmul : matmuls) units += units_of(matmul);
    Size work = (x_rows_.size() + kWorkOfReading * groups.size()) * units * kOutputUnit * matmuls[0].x.length;
    static std::atomic<Size> groups_so_far = 0;  // Numbers the groups of all calls.
    Size first_number = groups_so_far.fetch_add(groups.size());
    parallel_for(pool, groups.size() * units, work, [&](Size first, Size end) {
      thread_local Size last_number = -1;
      while (first < end) {
        Size group = first / units, unit = first % units, number = first_number + group;
        const Matmul* matmul = matmuls.data();
        while (unit >= units_of(*matmul)) unit -= units_of(*matmul++);
        Size taken = std::min(end - first, units_of(*matmul) - unit);
        Size end_output = std::min(matmul->out.length, (unit + taken) * kOutputUnit);
        Size outputs = matmul->out.length, next_row = groups[group].expert * outputs + end_output;
        if (end_output == outputs) {
          bool is_followed = matmuls.size() == 1 && group + 1 < Size(groups.size());
          next_row = is_followed ? groups[group + 1].expert * outputs : -1;
        }
        path.multiply(*matmul, {groups[group], unit * kOutputUnit, end_output, next_row, number == last_number});
        first += taken, last_number = number;
      }
    });
  }

 private:
  struct Run {
    Size expert, first, count;
  };
  std::vector<Run> runs_;
  std::vector<Index> x_rows_, out_rows_;
};

// A result for each matrix. Rows of zeros, which is what the engine's padding is, cost no arithmetic. If all rows are,
// no weight is read.
ffi::Error linear(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::RemainingArgs arrays, ffi::RemainingRets outs,
                  ffi::Dictionary options) {
  std::vector<Matmul> matmuls;
  for (Size i = 0; i < Size(outs.size()); i++) {
    matmuls.push_back(describe(x, arrays, i, **outs.get<ffi::AnyBuffer>(i), options));
  }
  const Rows& inputs = matmuls[0].x;
  RowsByExpert rows;
  for (Size row = 0; row < inputs.count; row++) {
    if (std::any_of(inputs.at(row), inputs.at(row + 1), [](char byte) { return byte; })) rows.add(0, row, row);
    else for (const Matmul& matmul : matmuls) std::memset(matmul.out.at(row), 0, matmul.out.row_bytes());
  }
  rows.multiply(pool, path_of(options), matmuls);
  return ffi::Error::Success();
}

// Row `r` of the result is for row `pair[r] / k` of `x`, or if `k` is 0 for row `r`. Rows with no pair are not written.
ffi::Error grouped_matmul(ffi::ThreadPool pool, ffi::AnyBuffer x, Indices pair, Indices tile_expert, Indices occupied,
                          ffi::RemainingArgs arrays, ffi::Result<ffi::AnyBuffer> out, ffi::Dictionary options) {
  Matmul matmul = describe(x, arrays, 0, *out, options);
  Size k = *options.get<Size>("k"), tiles = tile_expert.element_count(), height = pair.element_count() / tiles;
  matmul.by_input = *options.get<bool>("by_input");
  Size experts = matmul.projections[0].weights.count / (matmul.by_input ? matmul.x.length : matmul.out.length);
  RowsByExpert rows;
  for (Size row = 0; row < std::min<Size>(*occupied.typed_data(), tiles) * height; row++) {
    if (pair.typed_data()[row] < 0) continue;
    Size expert = tile_expert.typed_data()[row / height], x_row = k ? pair.typed_data()[row] / k : row;
    if (expert < 0 || expert >= experts || x_row >= matmul.x.count) {
      return ffi::Error::InvalidArgument("A tile names an expert or a token that does not exist.");
    }
    rows.add(expert, x_row, row);
  }
  rows.multiply(pool, path_of(options), {matmul});
  return ffi::Error::Success();
}

// A stable counting sort of (token, choice) pairs into tiles, as `plan_tiles` in Python.
ffi::Error sort_into_tiles(Indices ids, ffi::Result<Indices> row, ffi::Result<Indices> pair,
                           ffi::Result<Indices> tile_expert, ffi::Result<Indices> occupied, Size experts) {
  Size pairs = ids.element_count(), capacity = tile_expert->element_count(), height = pair->element_count() / capacity;
  auto routed = [&](Size i) { return ids.typed_data()[i] >= 0 && ids.typed_data()[i] < experts; };
  std::vector<Size> sizes(experts), next_row(experts);
  for (Size i = 0; i < pairs; i++) {
    if (routed(i)) sizes[ids.typed_data()[i]]++;
  }
  std::fill_n(tile_expert->typed_data(), capacity, experts - 1);
  Size tiles = 0;
  for (Size expert = 0; expert < experts; expert++) {
    Size needed = ceil_div(sizes[expert], height);
    if (tiles + needed > capacity) return ffi::Error::InvalidArgument("A token names one expert more than once.");
    next_row[expert] = tiles * height;
    std::fill_n(tile_expert->typed_data() + tiles, needed, expert);
    tiles += needed;
  }
  *occupied->typed_data() = tiles;
  std::fill_n(pair->typed_data(), pair->element_count(), -1);
  for (Size i = 0; i < pairs; i++) {
    row->typed_data()[i] = routed(i) ? next_row[ids.typed_data()[i]]++ : -1;
    if (routed(i)) pair->typed_data()[row->typed_data()[i]] = i;
  }
  return ffi::Error::Success();
}

ffi::Error combine(ffi::ThreadPool pool, ffi::AnyBuffer results, Indices row, ffi::Buffer<ffi::F32> weights,
                   ffi::Result<ffi::AnyBuffer> out, ffi::Dictionary options) {
  const Path& path = path_of(options);
  Rows from = rows_of(results), to = rows_of(*out);
  Size k = row.dimensions().back();
  parallel_for(pool, to.count, kWorkOfReading * to.count * k * to.length, [&](Size token, Size end) {
    for (; token < end; token++) path.combine(from, row.typed_data(), weights.typed_data(), k, to, token);
  });
  return ffi::Error::Success();
}

// `grad` may be absent, as `Activating` says. Rows with no pair are not written.
ffi::Error activate(ffi::ThreadPool pool, Any gate, Any up, Any grad, Indices pair, ffi::RemainingRets outs,
                    ffi::Dictionary options) {
  const Path& path = path_of(options);
  Activating given{activation_of(options), rows_of(gate), rows_of(up), rows_of(grad), {}};
  for (Size i = 0; i < Size(outs.size()); i++) given.outs[i] = rows_of(**outs.get<Any>(i));
  std::vector<Index> rows;
  for (Size row = 0; row < std::min<Size>(given.gate.count, pair.element_count()); row++) {
    if (pair.typed_data()[row] >= 0) rows.push_back(row);
  }
  parallel_for(pool, rows.size(), 8 * kWorkOfReading * rows.size() * given.gate.length, [&](Size i, Size end) {
    for (; i < end; i++) path.activate_row(given, rows[i]);
  });
  return ffi::Error::Success();
}

ffi::Error add_and_norm(ffi::ThreadPool pool, Any stream, Any update, Any weight, ffi::Result<Any> total,
                        ffi::Result<Any> normed, float scale, float eps, Size path) {
  AddNorm given{rows_of(stream), rows_of(update), rows_of(weight), rows_of(*total), rows_of(*normed), scale, eps};
  parallel_for(pool, given.stream.count, 8 * kWorkOfReading * stream.element_count(), [&](Size token, Size end) {
    for (; token < end; token++) find_path(path).add_and_norm(given, token);
  });
  return ffi::Error::Success();
}

// The result is left unwritten, so the operating system gives it memory only where it is later used. Huge pages
// are faster to read through.
ffi::Error allocate([[maybe_unused]] ffi::Result<ffi::AnyBuffer> out) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kPage = 1 << 21;
  auto start = reinterpret_cast<std::uintptr_t>(out->untyped_data());
  std::uintptr_t first = (start + kPage - 1) / kPage * kPage, end = (start + out->size_bytes()) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_linear, linear, threaded().Arg<Any>().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_jax_grouped_matmul, grouped_matmul,
    threaded().Arg<Any>().Arg<Indices>().Arg<Indices>().Arg<Indices>().RemainingArgs().Ret<Any>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_jax_sort_into_tiles, sort_into_tiles,
    ffi::Ffi::Bind().Arg<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>().Attr<Size>("experts"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_combine, combine,
                              threaded().Arg<Any>().Arg<Indices>().Arg<Floats>().Ret<Any>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_activate, activate,
                              threaded().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Indices>().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_add_and_norm, add_and_norm,
                              threaded().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>().Ret<Any>()
                                  .Attr<float>("scale").Attr<float>("eps").Attr<Size>("path"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_jax_allocate, allocate, ffi::Ffi::Bind().Ret<Any>());
#pragma GCC visibility pop

}  // namespace moe_jax
