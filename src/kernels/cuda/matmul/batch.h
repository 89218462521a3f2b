// A matmul's products as a GPU kernel's parameters.
#pragma once

#include <array>

#include "formats/dtype.h"
#include "kernels/cuda/moe/work.h"
#include "kernels/matmul_call.h"

namespace blockscale::cuda {

// Tasks that run at once lie within this many rows of A, which are meant to stay in L2 while B streams past them.
inline constexpr int kMostRasterRows = 2048;

// A's stored rows, cut by sizes that only the device knows. A strip is the rows of one tile, all of one group.
struct Strips {
  const TokenTile* list = nullptr;
  const int32_t* firsts = nullptr;  // Each group's first strip, and then the number of strips.
  int32_t groups = 0;
  int32_t most = 0;

  constexpr int32_t count() const { return firsts[groups]; }
};

// A tile is what a back end copies as one run of bytes: expanded or folded values, or on Blackwell scales.
struct TiledMatmul {
  const std::byte* a_tiles;
  const std::byte* b_tiles;
  int32_t m;
  int32_t n;
  int32_t k_tiles;  // At least 1.
  float alpha;
  float beta;
  std::array<bool, 2> global_scales_divide;
  std::array<const float*, 2> global_scales;
  const void* c;
  int64_t c_stride;
  const float* bias;
  void* output;
  int64_t output_stride;
  int64_t end_task;  // A task is a rectangle of the output. They are numbered through the batch.
  Split split = Split::kNone;
  Strips strips{};
};

constexpr TiledMatmul tiled_product(const MatmulOperands& product, const std::byte* a_tiles, const std::byte* b_tiles,
                                    int32_t k_tiles, int64_t end_task) {
  return {.a_tiles = a_tiles,
          .b_tiles = b_tiles,
          .m = static_cast<int32_t>(product.m()),
          .n = static_cast<int32_t>(product.n()),
          .k_tiles = k_tiles,
          .alpha = product.alpha,
          .beta = product.beta,
          .global_scales_divide = {product.a.global_scale.divides, product.b.global_scale.divides},
          .global_scales = {product.a.global_scale.address, product.b.global_scale.address},
          .c = product.c,
          .c_stride = product.c_stride,
          .bias = product.bias,
          .output = product.output,
          .output_stride = product.output_stride,
          .end_task = end_task};
}

// As many products as a kernel's parameters hold.
struct MatmulBatch {
  static constexpr int kMostProducts = 16;

  DType dtype;
  int64_t tasks;
  std::array<TiledMatmul, kMostProducts> products;
};

// Calls launch(products) for each batch of a call, until one fails.
template <class Launch>
int for_each_batch(std::span<const MatmulOperands> left, Launch launch) {
  while (!left.empty()) {
    const size_t count = left.size() < MatmulBatch::kMostProducts ? left.size() : MatmulBatch::kMostProducts;
    if (const int code = launch(left.first(count))) return code;
    left = left.subspan(count);
  }
  return 0;
}

}  // namespace blockscale::cuda
