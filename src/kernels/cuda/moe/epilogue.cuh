// The epilogue of every product with packed weights: from a thread's scaled and biased values to its stores.
//
// Each kernel keeps its own walk over its accumulators, since that is what is tuned. What happens to the values is
// chosen here, once, outside of that unrolled walk.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/moe/activation.cuh"
#include "kernels/cuda/moe/work.h"
#include "kernels/cuda/weights/odd_rows.h"
#include "kernels/cuda/weights/rounded_layout.h"

namespace blockscale::cuda {

// Stores adjacent values of a slot, from the weights' `row` on, in any type and at any alignment. It has no branch, so
// that later slots' loads can run ahead. `rows` has a bit for each that is to be stored.
template <int kRows>
__device__ __forceinline__ void store_general(const GemmParams& product, uint32_t rows, int slot, int row,
                                              const float (&values)[kRows]) {
  const LinearCombination& linear = product.epilogue.linear;
  const bool wide = linear.dtype == DType::kF32;
  const bool bf16 = linear.dtype == DType::kBf16;
  const int bytes = wide ? 4 : 2;
  const std::byte* from = static_cast<const std::byte*>(linear.c) + (slot * linear.c_stride + row) * bytes;
  std::byte* to = product.output + slot * product.output_stride_bytes + row * bytes;
#pragma unroll
  for (int i = 0; i < kRows; ++i, from += bytes, to += bytes) {
    const bool exists = (rows >> i & 1) != 0;
    const uint32_t bits = load_once_if(exists && linear.beta != 0, wide, from);
    const float c = wide || bf16 ? __uint_as_float(bits << (wide ? 0 : 16)) : unpack_pair<DType::kF16>(bits).x;
    const float value = linear.alpha * values[i] + linear.beta * c;
    store_if<4>(exists && wide, to, __float_as_uint(value));
    store_if<2>(exists && !wide, to, bf16 ? pack_pair<DType::kBf16>(value, 0) : pack_pair<DType::kF16>(value, 0));
  }
}

// Odd rows are left alone, since the output may be C, which their patch has yet to read.
template <int kRows>
__device__ __forceinline__ uint32_t rows_to_store(const GemmParams& product, const std::byte* group, int row) {
  uint32_t rows = 0;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool may_be_odd = group != nullptr && product.odd_rows.trailer != 0;
    if (row + i < product.rows && !(may_be_odd && group[odd::flag_offset(product.odd_rows, row + i)] != std::byte{0}))
      rows |= 1 << i;
  }
  return rows;
}

// What a kernel's epilogue can be asked for. The rest is not compiled.
struct EpilogueTraits {
  int rows;        // A thread holds this many adjacent rows of the weights: 2 or 4.
  DType type;      // The activations' type, or DType{} if it is known only at run time.
  bool activates;  // It runs the first product of a layer.
  bool quantizes;  // It takes OutputKind::kFp8Codes.
};

template <DType kType>
__device__ __forceinline__ uint32_t round_pair(const Epilogue& epilogue, float low, float high) {
  if constexpr (kType != DType{}) {
    return pack_pair<kType>(low, high);
  } else {
    return epilogue.linear.dtype == DType::kBf16 ? pack_pair<DType::kBf16>(low, high)
                                                 : pack_pair<DType::kF16>(low, high);
  }
}

// Calls walk(offset, store) once. `offset` is the byte within an output row at which the thread's values start. For
// each of its slots the kernel then calls store(live, address, values, slot), which writes nothing unless `live`.
//
// `row` is the thread's first row of `group`, which is null if the caller patches odd rows. `takes_vectors` says that
// the output is 16-bit, and that all of the thread's rows exist and are aligned for one store.
template <EpilogueTraits kTraits, class Walk>
__device__ __forceinline__ void run_epilogue(const GemmParams& product, const std::byte* group, int row,
                                             bool takes_vectors, Walk walk) {
  constexpr int kRows = kTraits.rows;
  constexpr DType kType = kTraits.type;
  using Values = float[kRows];
  const Epilogue& epilogue = product.epilogue;
  static_assert(!kTraits.quantizes || kType != DType{}, "quantizing rounds to a type that is known");
  const KernelActivation& activation = epilogue.activation;
  if (kTraits.activates && epilogue.hidden == HiddenPath::kSigmoidGate) {
    const auto activate = [&](const Values& values) {
      const float high = kRows == 4 ? apply_sigmoid_gate(activation, values[kRows - 2], values[kRows - 1]) : 0;
      return round_pair<kType>(epilogue, apply_sigmoid_gate(activation, values[0], values[1]), high);
    };
    if (kTraits.quantizes && epilogue.kind == OutputKind::kFp8Codes) {
      const float inverse_scale = __uint_as_float((254U << 23) - __float_as_uint(epilogue.code_scale));
      const int in_chunk = row / 2 % rounded::kChunkK;
      walk(row / 2 + (epilogue.transposes_codes ? rounded::transposed_k(in_chunk) - in_chunk : 0),
           [&](bool live, std::byte* to, const Values& values, int) {
             const float2 hidden = unpack_pair<kType>(activate(values));
             store_if<kRows / 2>(live, to,
                                 encode_pair<Format::kMxfp8E4m3>(hidden.x * inverse_scale, hidden.y * inverse_scale));
           });
    } else {
      walk(row,
           [&](bool live, std::byte* to, const Values& values, int) { store_if<kRows>(live, to, activate(values)); });
    }
  } else if (kTraits.activates && epilogue.hidden == HiddenPath::kUngated) {
    walk(2 * row, [&](bool live, std::byte* to, const Values& values, int) {
      const auto pair = [&](int first) {
        return round_pair<kType>(epilogue, apply_ungated(activation, values[first]),
                                 apply_ungated(activation, values[first + 1]));
      };
      store_if<2 * kRows>(live, to, pair(0), pair(kRows - 2));
    });
  } else if (kTraits.activates && epilogue.hidden == HiddenPath::kAnyGate) {
    walk(row, [&](bool live, std::byte* to, const Values& values, int slot) {
      const float weight = live && epilogue.slot_weights != nullptr ? __ldcg(epilogue.slot_weights + slot) : 1;
      const auto hidden = [&](int first) {
        return apply_any_gate(activation, weight * values[first], weight * values[first + 1]);
      };
      store_if<kRows>(live, to, round_pair<kType>(epilogue, hidden(0), kRows == 4 ? hidden(kRows - 2) : 0));
    });
  } else if (takes_vectors) {
    walk(2 * row, [&](bool live, std::byte* to, const Values& values, int) {
      store_if<2 * kRows>(live, to, round_pair<kType>(epilogue, values[0], values[1]),
                          round_pair<kType>(epilogue, values[kRows - 2], values[kRows - 1]));
    });
  } else {
    const uint32_t rows = rows_to_store<kRows>(product, group, row);
    walk(0, [&](bool live, std::byte*, const Values& values, int slot) {
      store_general(product, live ? rows : 0, slot, row, values);
    });
  }
}

}  // namespace blockscale::cuda
