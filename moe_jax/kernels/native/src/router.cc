// From logits to each token's experts and their weights, as `Xla.route` in Python does it in a dozen small programs.
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "buffers.h"
#include "threads.h"

namespace moe_jax {
namespace {

// As `GUARD` and `LOWEST_KEY` in Python.
constexpr float kGuard = 1e-20f, kLowestKey = -1e38f;
constexpr float kNoCandidate = -std::numeric_limits<float>::infinity();
constexpr Size kWorkOfALogit = 512;

struct Rule {
  bool softmax, sqrt_softplus, renormalize, ranks_by_logit, sums_two;
  Size groups, kept_groups;
  float scale;
};

void divide_by_sum(float* values, Size count, float guard) {
  float total = std::accumulate(values, values + count, 0.f) + guard;
  for (Size i = 0; i < count; i++) values[i] /= total;
}

void softmax(float* values, Size count) {
  float peak = *std::max_element(values, values + count);
  for (Size i = 0; i < count; i++) values[i] = std::exp(values[i] - peak);
  divide_by_sum(values, count, 0);
}

// The places of the `k` largest keys, the largest first. Ties go to the lower place.
void top_k(const float* keys, Size count, Size k, Index* best) {
  for (Size i = 0; i < count; i++) {
    Size place = std::min(i, k);
    for (; place > 0 && keys[i] > keys[best[place - 1]]; place--) {
      if (place < k) best[place] = best[place - 1];
    }
    if (place < k) best[place] = i;
  }
}

// One token at a time, in memory of its own.
class Router {
 public:
  Router(const Rule& rule, Size experts, Size k)
      : rule_(rule), experts_(experts), k_(k), scores_(experts), keys_(experts) {}

  void route(const float* logits, const float* bias, Index* ids, float* weights) {
    std::copy_n(logits, experts_, scores_.data());
    bool weighs_logits = rule_.softmax && rule_.renormalize;
    if (rule_.sqrt_softplus) {
      for (float& score : scores_) score = std::sqrt(std::max(score, 0.f) + std::log1p(std::exp(-std::abs(score))));
    } else if (!rule_.softmax) {
      for (float& score : scores_) score = 1 / (1 + std::exp(-score));
    } else if (!rule_.ranks_by_logit || !weighs_logits) {
      softmax(scores_.data(), experts_);
    }
    for (Size i = 0; i < experts_; i++) {
      float key = (rule_.ranks_by_logit ? logits[i] : scores_[i]) + (bias ? bias[i] : 0);
      keys_[i] = key > kLowestKey ? key : kLowestKey;  // NaN too.
    }
    if (rule_.kept_groups < rule_.groups) keep_best_groups();
    top_k(keys_.data(), experts_, k_, ids);

    for (Size i = 0; i < k_; i++) weights[i] = weighs_logits ? logits[ids[i]] : scores_[ids[i]];
    if (weighs_logits) softmax(weights, k_);
    else if (rule_.renormalize) divide_by_sum(weights, k_, kGuard);
    for (Size i = 0; i < k_; i++) weights[i] *= rule_.scale;
  }

 private:
  void keep_best_groups() {
    Size members = experts_ / rule_.groups;
    std::vector<float> of_groups(rule_.groups);
    for (Size group = 0; group < rule_.groups; group++) {
      const float* own = &keys_[group * members];
      Index best[2];
      top_k(own, members, 1 + rule_.sums_two, best);
      of_groups[group] = own[best[0]] + (rule_.sums_two ? own[best[1]] : 0);
    }
    std::vector<Index> ranked(rule_.groups);
    top_k(of_groups.data(), rule_.groups, rule_.groups, ranked.data());
    for (Size i = rule_.kept_groups; i < rule_.groups; i++) {
      std::fill_n(&keys_[ranked[i] * members], members, kNoCandidate);
    }
  }

  const Rule& rule_;
  Size experts_, k_;
  std::vector<float> scores_, keys_;
};

// `bias` and `real` may be empty. A token that is not real gets ids of -1 and weights of 0.
ffi::Error route(ffi::ThreadPool pool, Floats logits, Floats bias, ffi::Buffer<ffi::PRED> real,
                 ffi::Result<Indices> ids, ffi::Result<Floats> weights, ffi::Dictionary options) {
  auto flag = [&](const char* name) { return *options.get<bool>(name); };
  Rule rule{flag("softmax"),
            flag("sqrt_softplus"),
            flag("renormalize"),
            flag("ranks_by_logit"),
            flag("sums_two"),
            *options.get<Size>("groups"),
            *options.get<Size>("kept_groups"),
            *options.get<float>("scale")};
  Size tokens = logits.dimensions()[0], experts = logits.dimensions()[1], k = ids->dimensions()[1];
  parallel_for(pool, tokens, kWorkOfALogit * tokens * experts, [&](Size token, Size end) {
    for (Router router(rule, experts, k); token < end; token++) {
      Index* own_ids = ids->typed_data() + token * k;
      float* own_weights = weights->typed_data() + token * k;
      if (real.element_count() && !real.typed_data()[token]) {
        std::fill_n(own_ids, k, -1), std::fill_n(own_weights, k, 0);
      } else {
        const float* given = bias.element_count() ? bias.typed_data() : nullptr;
        router.route(logits.typed_data() + token * experts, given, own_ids, own_weights);
      }
    }
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_jax_route, route,
    threaded().Arg<Floats>().Arg<Floats>().Arg<ffi::Buffer<ffi::PRED>>().Ret<Indices>().Ret<Floats>().Attrs());
#pragma GCC visibility pop

}  // namespace moe_jax
