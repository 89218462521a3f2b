// A layer's input, in host memory: hidden states, and each token's experts.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "arch/buffer.h"
#include "checkpoint/model/layer.h"
#include "formats/dtype.h"

namespace blockscale {

// A contiguous [tokens, hidden] matrix.
struct HiddenStates {
  DType dtype = DType::kBf16;
  int64_t tokens = 0;
  int64_t hidden = 0;
  Buffer values;

  HiddenStates() = default;
  HiddenStates(DType type, int64_t rows, int64_t cols);

  int64_t row_bytes() const { return hidden * dtype_bytes(dtype); }
  float at(int64_t token, int64_t col) const { return load_float(values.data(), dtype, token * hidden + col); }
};

// Ids and weights are [tokens, top_k]. An id is an expert of the layer, or -1.
struct Routing {
  int64_t top_k = 0;
  std::vector<int32_t> ids;
  std::vector<float> weights;
  std::vector<float> shared_weights;  // One for each token, or none if the shared expert has no gate of its own.
};

enum class Skew : uint8_t {
  kUniform,  // A draw that touches the expected number of experts, since a small batch's time follows that number.
  kZipf,     // The r-th most popular expert is drawn in proportion to 1 / r.
  kHot,      // One expert gets every token, and the other choices are uniform.
};

inline constexpr std::array kSkews{Skew::kUniform, Skew::kZipf, Skew::kHot};

constexpr std::string_view name_of(Skew skew) {
  if (skew == Skew::kUniform) return "uniform";
  return skew == Skew::kZipf ? "zipf" : "hot";
}

// Mean 0, variance 1.
HiddenStates seeded_states(DType dtype, int64_t tokens, int64_t hidden);

Routing seeded_routing(const MoeShape& shape, int64_t tokens, Skew skew, uint64_t seed);

// What the layer's own router chooses. A dense layer sends every token to its one expert. `token_ids` are for a router
// that looks experts up by them.
Routing apply_router(const Layer& layer, const HiddenStates& states, std::span<const int64_t> token_ids = {});

// Empty if the layer's shared expert has no gate of its own.
std::vector<float> shared_weights_of(const Layer& layer, const HiddenStates& states);

// How many different experts the routings name between them.
int64_t experts_in_use(std::span<const Routing> routings, int64_t experts);

}  // namespace blockscale
