// Binds an instruction set's primitives into the Routines that the operations call, and into a registry entry.
#pragma once

#include "kernels/cpu/activation.h"
#include "kernels/cpu/pipeline.h"
#include "kernels/cpu/slab_product.h"

namespace blockscale::cpu {

template <class Isa, Format kFormat>
class RoutinesFor {
 public:
  static constexpr Routines routines() {
    return {sizeof(Chunk), stage, SlabMultiplier<Isa, kFormat>::multiply, activate, store};
  }

 private:
  using Chunk = typename Isa::Chunk;
  static constexpr int kBlock = block_size(kFormat);

  BLOCKSCALE_CPU_INLINE static void set_blocks(Chunk& chunk, int64_t first_col, int64_t cols, const float* values) {
    for (int64_t col = 0; col < cols; col += kBlock) {
      const int64_t block = (first_col + col) / kBlock;
      chunk.template set_block<kBlock>(block, values + col);
      if constexpr (std::is_same_v<Chunk, Int8Chunk>) {
        chunk.starts[block] = Isa::template start<kBlock>(&chunk.words[block * kBlock / Chunk::kWordCols]);
      }
    }
  }

  template <DType kDType>
  BLOCKSCALE_CPU_INLINE static void widen(const void* from, int64_t first, int64_t count, float* to) {
    for (int64_t index = 0; index < count; ++index) to[index] = load_float(from, kDType, first + index);
  }

  template <DType kDType>
  BLOCKSCALE_CPU_INLINE static void narrow(const float* from, int64_t count, void* to, int64_t first) {
    for (int64_t index = 0; index < count; ++index) store_float(to, kDType, first + index, from[index]);
  }

  BLOCKSCALE_CPU_TARGET static void stage(const void* input, DType dtype, int64_t first, int64_t cols,
                                          std::byte* chunk) {
    alignas(64) std::array<float, kChunk> values;
    switch (dtype) {
      case DType::kBf16: widen<DType::kBf16>(input, first, cols, values.data()); break;
      case DType::kF16: widen<DType::kF16>(input, first, cols, values.data()); break;
      default: widen<DType::kF32>(input, first, cols, values.data());
    }
    set_blocks(*reinterpret_cast<Chunk*>(chunk), 0, cols, values.data());
  }

  static void activate(const KernelActivation& activation, const float* results, int64_t rows, int64_t first_col,
                       int64_t cols, std::byte* chunks) {
    if (!activation.gated) return activate_ungated(activation, results, rows, cols, chunks);
    with_activation(activation.function, [&](auto function) {
      activate_with<function()>(activation, results, rows, first_col, cols, chunks);
    });
  }

  template <ActivationFunction kFunction>
  BLOCKSCALE_CPU_TARGET static void activate_with(const KernelActivation& activation, const float* results,
                                                  int64_t rows, int64_t first_col, int64_t cols, std::byte* chunks) {
    constexpr int64_t kCols = kSlabRows / 2;
    alignas(64) std::array<float, kMaxRunRows * kCols> values;
    apply_gate<kFunction>(activation, results, rows * kCols, values.data());
    for (int64_t row = 0; row < rows; ++row) {
      set_blocks(reinterpret_cast<Chunk*>(chunks)[row], first_col, cols, &values[row * kCols]);
    }
  }

  // A slab's rows are a whole chunk's columns.
  BLOCKSCALE_CPU_TARGET static void activate_ungated(const KernelActivation& activation, const float* results,
                                                     int64_t rows, int64_t cols, std::byte* chunks) {
    alignas(64) std::array<float, kSlabRows> values;
    for (int64_t row = 0; row < rows; ++row) {
      apply_ungated(activation, results + row * kSlabRows, kSlabRows, values.data());
      set_blocks(reinterpret_cast<Chunk*>(chunks)[row], 0, cols, values.data());
    }
  }

  BLOCKSCALE_CPU_TARGET static void store(const float* values, int64_t count, void* output, DType dtype,
                                          int64_t first) {
    switch (dtype) {
      case DType::kBf16: return narrow<DType::kBf16>(values, count, output, first);
      case DType::kF16: return narrow<DType::kF16>(values, count, output, first);
      default: return narrow<DType::kF32>(values, count, output, first);
    }
  }
};

template <class Isa>
Routines routines_for(Format format) {
  return with_weight_format(format, [](auto constant) {
    if constexpr (Isa::Chunk::kNeeds.formats.contains(constant))
      return RoutinesFor<Isa, constant>::routines();
    else
      return Routines{};  // The registry has refused it.
  });
}

template <class Isa>
constexpr Kernel describe(std::string_view name, EnumSet<Feature> features) {
  Needs needs = Isa::Chunk::kNeeds;
  needs.features = features;
  needs.functions = kEveryFunction;
  Kernel kernel{
      .name = name,
      .needs = needs,
      .packing = &kSlabPacking,
      .workspace_bytes =
          [](const Problem& problem, const Device&) {
            if (problem.op == Op::kMatmul) return matmul_workspace_bytes(problem);
            const auto bytes = problem.op == Op::kMoe ? moe_workspace_bytes : gemm_workspace_bytes;
            return bytes(sizeof(typename Isa::Chunk), problem);
          },
      .estimate_us = [](const Problem& problem,
                        const Device& device) { return estimate_us(Isa::kRates, problem, device); },
      .gemm =
          [](const Problem& problem, const Device&, const GemmCall& call) {
            run_gemm(routines_for<Isa>(problem.format), problem, call);
            return 0;
          },
      .moe =
          [](const Problem& problem, const Device&, const MoeCall& call) {
            run_moe(routines_for<Isa>(problem.format), problem, call);
            return 0;
          },
  };
  if constexpr (std::is_same_v<typename Isa::Chunk, FloatChunk>) {
    kernel.matmul = [](const Problem& problem, const Device&, const MatmulCall& call) {
      run_matmul(routines_for<Isa>(problem.format), problem, call);
      return 0;
    };
  }
  return kernel;
}

}  // namespace blockscale::cpu
