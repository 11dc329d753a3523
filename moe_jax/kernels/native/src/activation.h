// The activations of MLPs, as `Activation` in Python, and their gradients.
#pragma once

#include "formats.h"

namespace moe_jax {
namespace {

// An activation is a function of `gate` times a function of `up`. This is one of the two, with its derivative.
struct Factor {
  Floats value, slope;
};

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// `limit * tanh(x / limit)`.
INLINE Factor squashed(Floats x, float limit) {
  Floats s = sigmoid(x * (2 / limit));
  return {limit * (2 * s - 1), 4 * s * (1 - s)};
}

// The slope of `min(x, limit)`. At the limit it is a half, as JAX's is.
INLINE Floats slope_below(Floats x, float limit) { return x < limit ? splat(1) : x == limit ? splat(0.5f) : Floats{}; }

INLINE Factor times_sigmoid(Factor x, Factor argument) {
  Floats s = sigmoid(argument.value);
  return {x.value * s, s * (x.slope + x.value * (1 - s) * argument.slope)};
}

INLINE Factor of_gate(const Activation& activation, Floats gate) {
  using Kind = Activation::Kind;
  float limit = activation.gate_limit;
  if (activation.kind == Kind::relu2) return {max(gate, splat(0)), gate > 0 ? splat(1) : Floats{}};
  if (activation.kind == Kind::situ) return times_sigmoid(squashed(gate, limit), {gate, splat(1)});
  Floats x = min(gate, splat(limit)), slope = slope_below(gate, limit);
  Factor argument{x, slope};
  if (activation.kind == Kind::clamped_swiglu) argument = {1.702f * x, 1.702f * slope};
  if (activation.kind == Kind::gelu_tanh) {  // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kScale = 1.5957691216f, kCubic = 0.044715f;
    argument = {kScale * (x + kCubic * x * x * x), kScale * (1 + 3 * kCubic * x * x) * slope};
  }
  return times_sigmoid({x, slope}, argument);
}

INLINE Factor of_up(const Activation& activation, Floats up) {
  using Kind = Activation::Kind;
  float limit = activation.up_limit;
  if (activation.kind == Kind::situ && !__builtin_isinf(limit)) return squashed(up, limit);
  Floats clipped = min(max(up, splat(-limit)), splat(limit));
  if (activation.kind == Kind::clamped_swiglu) clipped += 1;
  return {clipped, slope_below(max(up, -up), limit)};
}

INLINE Floats activate(const Activation& activation, Floats gate, Floats up) {
  return of_gate(activation, gate).value * of_up(activation, up).value;
}

void activate_row(const Activating& given, Size row) {
  const Activating own = given;  // A copy stays in registers, whatever is stored.
  for (Size i = 0; i < own.gate.length; i += kLanes) {
    Size left = own.gate.length - i;
    auto read = [&](const Rows& from) INLINED { return widen(from.type, from.at(row, i), left); };
    auto write = [&](const Rows& to, Floats values) INLINED { narrow(to.type, to.at(row, i), values, left); };
    Factor gate = of_gate(own.activation, read(own.gate)), up = of_up(own.activation, read(own.up));
    if (own.grad.data) {
      Floats grad = read(own.grad);
      write(own.outs[0], grad * up.value * gate.slope), write(own.outs[1], grad * gate.value * up.slope);
    } else {
      write(own.outs[0], gate.value * up.value);
    }
  }
}

}  // namespace
}  // namespace moe_jax
