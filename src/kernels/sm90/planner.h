// The host's part of a launch: how work is cut for a tiling, and how long that should take. It needs no GPU.
#pragma once

#include "arch/device.h"
#include "kernels/calls.h"
#include "kernels/sm90/params.h"

namespace blockscale::sm90 {

// A weight is decoded once for the most slots. It needs the registers of the token warps, so it serves only GEMMs.
inline constexpr Tiling kWidest{.warpgroups = 2, .pairs = 1, .k_ways = 1, .max_slots = 256, .token_warps = 0};
// 160 slots are what the registers hold.
inline constexpr Tiling kWide{.warpgroups = 2, .pairs = 2, .k_ways = 1, .max_slots = 160, .token_warps = 4};
// Narrow MMAs are short, and four warpgroups hide their latency better than two.
inline constexpr Tiling kMiddle{.warpgroups = 4, .pairs = 1, .k_ways = 1, .max_slots = 80, .token_warps = 2};
// A task is one band, so that few rows still give every SM work.
inline constexpr Tiling kNarrow{.warpgroups = 4, .pairs = 1, .k_ways = 4, .max_slots = 16, .token_warps = 2};

Phase plan_phase(const Tiling& tiling, const cuda::GemmParams& product, Format format);
Params plan_launch(const Tiling& tiling, const cuda::GemmChain& work, const Problem& problem, const Device& device);

double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device);

inline constexpr int kFewCtasPerSm = 3;

// The time of one launch of the few-token kernel, for all of the problem's tokens.
double few_tokens_estimate_us(const Problem& problem, const Device& device);

inline constexpr Tiling kSkinny{.warpgroups = 2, .pairs = 1, .k_ways = 2, .max_slots = 32, .token_warps = 2};

struct SkinnySplit {
  int ctas = 1;  // This many CTAs form a cluster, and split a band's K.
  double us = 0;
};

// Returns the split that is estimated fastest.
SkinnySplit skinny_split(const Problem& problem, const Device& device);

}  // namespace blockscale::sm90
