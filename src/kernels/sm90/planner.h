// The host's part of a launch: how work is cut for a tiling, and how long that should take. It needs no GPU.
#pragma once

#include "arch/device.h"
#include "kernels/calls.h"
#include "kernels/sm90/fp8_layout.h"
#include "kernels/sm90/params.h"

namespace blockscale::sm90 {

// 160 slots are what the registers hold.
inline constexpr Tiling kWide{.warpgroups = 2, .pairs = 2, .k_ways = 1, .max_slots = 160, .gathers = true};
// Narrow MMAs are short, and four warpgroups hide their latency better than two.
inline constexpr Tiling kMiddle{.warpgroups = 4, .pairs = 1, .k_ways = 1, .max_slots = 80, .gathers = true};
// A task is one band, so that few rows still give every SM work.
inline constexpr Tiling kNarrow{.warpgroups = 4, .pairs = 1, .k_ways = 4, .max_slots = 16, .gathers = true};

constexpr const Packing* packing_of(const Tiling& tiling, Format format) {
  if (!tiling.fp8) return packing_for(format);
  return format == Format::kNvfp4 ? &cuda::rounded::kE4m3Packing : &fp8::kPacking;
}

constexpr int32_t tasks_per_tile(const Tiling& tiling, int64_t rows) {
  return static_cast<int32_t>(ceil_div(rows, kBandRows * tiling.bands()));
}

// NVFP4's E4M3 tokens are stored in whole chunks, since K has another order within each.
constexpr int32_t input_halves(const Tiling& tiling, Format format, int64_t k) {
  if (!tiling.fp8) return static_cast<int32_t>(k);
  return static_cast<int32_t>((format == Format::kNvfp4 ? round_up(k, kChunkK) : k) / 2);
}

constexpr double packed_bytes(const Problem& problem, double weights) {
  return weights * chunk_bytes(problem.format) / (kBandRows * kChunkK);
}

// The time of a band's chunk, at that width, on an SM where that many warpgroups multiply.
double chunk_cycles(const Tiling& tiling, Format format, double width, int warpgroups, const Costs& costs);

const char* refuse_long_fp8_sums(const Problem& problem, const Device& device);

Phase plan_phase(const Tiling& tiling, const cuda::GemmParams& product, Format format);
Params plan_launch(const Tiling& tiling, const cuda::GemmChain& work, Format format);

// Of a layer or a grouped GEMM.
double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device);

// The time of one launch of the few-token kernel, for all of the problem's tokens.
double few_tokens_estimate_us(const Problem& problem, int cluster_ctas, const Device& device);

}  // namespace blockscale::sm90
