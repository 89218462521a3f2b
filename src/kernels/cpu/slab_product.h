// A slab of weights times a run of activations, written once for every instruction set.
//
// Each block's products are summed in registers, and then added to the result times the block's scale. No weight is
// ever multiplied by its scale, so every code and every scale byte is exact, 6 * 2^127 included.
// A few rows are multiplied as the codes stream in from memory. For more, a chunk of the slab is first decoded into
// the L1 cache. Both do the same arithmetic in the same order.
//
// The including file defines BLOCKSCALE_CPU_TARGET as its target attribute, and an `Isa` in an anonymous namespace:
//   Floats, Words               vectors of floats and of uint32_t; a lane is a row of the slab
//   kStreamTile, kCachedTile    the most that its registers hold, for each of the two ways
//   kFp4StreamPasses            how often decoding FP4 again is cheaper than storing it
//   broadcast, multiply_add, widen_bytes, decode_e2m1, decode_e4m3, decode_e5m2
#pragma once

#include <atomic>
#include <cstring>

#include "kernels/cpu/runs.h"

#define BLOCKSCALE_CPU_INLINE [[gnu::always_inline]] BLOCKSCALE_CPU_TARGET inline

namespace blockscale::cpu {

struct Tile {
  int vectors;  // Of weights.
  int rows;     // Of activations.
};

template <class Isa, Format kFormat>
class SlabMultiplier {
 public:
  BLOCKSCALE_CPU_TARGET static void multiply(const SlabProduct& product) {
    const GroupLayout& layout = product.layout;
    const int64_t width = layout.slab_width(product.slab);
    const auto* blocks = reinterpret_cast<const uint8_t*>(product.group + layout.block_offset(product.slab, 0));
    std::fill_n(product.results, product.rows * kSlabRows, 0.0F);
    for (int64_t k = 0; k < layout.shape.k; k += kChunk) {
      const Work work{std::min(kChunk, layout.shape.k - k) / kBlock, product.input + k * product.rows, product.results};
      if (width == kSlabRows) {
        add_chunk({blocks}, work, product.rows);
      } else {
        add_narrow_chunk(blocks, width, work, product.rows);
      }
      blocks += kChunkBlocks * block_bytes(kFormat, width);
    }
    scale_and_add_bias(product, width);
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int kSlabVectors = kSlabRows / kLanes;
  static constexpr int kBlock = block_size(kFormat);
  static constexpr int kChunkBlocks = kChunk / kBlock;
  static constexpr int64_t kBlockBytes = block_bytes(kFormat, kSlabRows);
  static constexpr int kStep = 8;  // Columns in one turn of the inner loop: an FP4 unit.
  static constexpr int64_t kStepBytes = code_bytes(kFormat, kStep* kSlabRows);
  static constexpr int64_t kLineBytes = 64;
  static constexpr int64_t kPrefetchBytes = 4096;  // The hardware's own prefetch stops at each page's end.

  // One chunk of columns: its blocks, and input[row][kChunk] and sums[row][kSlabRows] from some row on.
  struct Work {
    int64_t blocks;
    const float* input;
    float* sums;
  };

  template <class Vector>
  BLOCKSCALE_CPU_INLINE static Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof(vector));
    return vector;
  }

  // A chunk as it is packed.
  struct Packed {
    static constexpr Tile kTile = Isa::kStreamTile;
    static constexpr int kStep = is_fp4(kFormat) ? 8 : 2;  // Columns in one turn of the inner loop.
    static constexpr int64_t kStepBytes = code_bytes(kFormat, kStep* kSlabRows);

    const uint8_t* data;

    BLOCKSCALE_CPU_INLINE const uint8_t* step_codes(int64_t block, int64_t step) const {
      return data + block * kBlockBytes + kSlabRows + step * kStepBytes;
    }
    BLOCKSCALE_CPU_INLINE void prefetch(int64_t block, int64_t step) const {
      if (step == 0) __builtin_prefetch(data + block * kBlockBytes + kPrefetchBytes);
      for (int64_t line = 0; line < kStepBytes; line += kLineBytes) {
        __builtin_prefetch(step_codes(block, step) + line + kPrefetchBytes);
      }
    }
    BLOCKSCALE_CPU_INLINE Floats elements(int64_t block, int64_t step, int64_t col, int64_t vector) const {
      const uint8_t* const codes = step_codes(block, step) + vector * kLanes * unit_bytes(kFormat);
      if constexpr (is_fp4(kFormat)) return Isa::decode_e2m1(load<Words>(codes) >> (4 * col));
      if constexpr (kFormat == Format::kMxfp8E4m3) return Isa::decode_e4m3(codes + col * kSlabRows);
      return Isa::decode_e5m2(codes + col * kSlabRows);
    }
    BLOCKSCALE_CPU_INLINE Floats scales(int64_t block, int64_t vector) const {
      const uint8_t* const bytes = data + block * kBlockBytes + vector * kLanes;
      if constexpr (kFormat == Format::kNvfp4) return Isa::decode_e4m3(bytes);
      // The top mantissa bit turns byte 0 into 2^-127, and byte 255 into NaN.
      const Words exponents = Isa::widen_bytes(bytes);
      const Words bits = exponents << 23;
      return reinterpret_cast<Floats>(((exponents + 1) & 0xFE) == 0 ? bits | 0x400000 : bits);
    }
  };

  // A chunk as floats.
  struct Decoded {
    static constexpr Tile kTile = Isa::kCachedTile;
    static constexpr int kStep = 1;  // With more, GCC moves the sums between registers and spills some.

    Floats element_vectors[kChunk][kSlabVectors];
    Floats scale_vectors[kChunkBlocks][kSlabVectors];

    BLOCKSCALE_CPU_INLINE Decoded(const Packed& packed, int64_t blocks) {
      for (int64_t block = 0; block < blocks; ++block) {
        for (int vector = 0; vector < kSlabVectors; ++vector)
          scale_vectors[block][vector] = packed.scales(block, vector);
        for (int64_t step = 0; step < kBlock / Packed::kStep; ++step) {
          packed.prefetch(block, step);
          for (int vector = 0; vector < kSlabVectors; ++vector) {
#pragma GCC unroll 8
            for (int col = 0; col < Packed::kStep; ++col) {
              element_vectors[block * kBlock + step * Packed::kStep + col][vector] =
                  packed.elements(block, step, col, vector);
            }
          }
        }
      }
    }
    BLOCKSCALE_CPU_INLINE void prefetch(int64_t /*block*/, int64_t /*step*/) const {}
    BLOCKSCALE_CPU_INLINE Floats elements(int64_t block, int64_t step, int64_t col, int64_t vector) const {
      return element_vectors[block * kBlock + step * kStep + col][vector];
    }
    BLOCKSCALE_CPU_INLINE Floats scales(int64_t block, int64_t vector) const { return scale_vectors[block][vector]; }
  };

  // The inner loop: one block, for kRows rows of activations and kVectors vectors of weights from `first` on.
  template <int kVectors, int kRows, class Weights>
  BLOCKSCALE_CPU_INLINE static void add_block(const Weights& weights, int64_t block, int64_t first, const Work& work) {
    constexpr int kStep = Weights::kStep;
    Floats partial[kRows][kVectors] = {};
#pragma GCC unroll 1
    for (int64_t step = 0; step < kBlock / kStep; ++step) {
      if (first == 0) weights.prefetch(block, step);
      const float* const input = work.input + block * kBlock + step * kStep;
#pragma GCC unroll 8
      for (int col = 0; col < kStep; ++col) {
        Floats elements[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) elements[v] = weights.elements(block, step, col, first + v);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const Floats x = Isa::broadcast(input[row * kChunk + col]);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) partial[row][v] = Isa::multiply_add(elements[v], x, partial[row][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Floats scales = weights.scales(block, first + v);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        float* const sums = work.sums + row * kSlabRows + (first + v) * kLanes;
        const Floats total = Isa::multiply_add(partial[row][v], scales, load<Floats>(sums));
        std::memcpy(sums, &total, sizeof(total));
      }
    }
  }

  // Any number of rows up to kRows.
  template <int kRows, class Weights>
  BLOCKSCALE_CPU_INLINE static void add_tile(const Weights& weights, const Work& work, int64_t rows) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return add_tile<kRows - 1>(weights, work, rows);
    }
    add_full_tile<kRows>(weights, work);
  }

  template <int kRows, class Weights>
  [[gnu::noinline]] BLOCKSCALE_CPU_TARGET static void add_full_tile(const Weights& weights, const Work work) {
    // One row needs four sums in flight to hide their latency.
    constexpr int kVectors = kRows == 1 ? std::max(4, Weights::kTile.vectors) : Weights::kTile.vectors;
    for (int64_t block = 0; block < work.blocks; ++block) {
#pragma GCC unroll 1
      for (int64_t first = 0; first < kSlabVectors; first += kVectors) {
        add_block<kVectors, kRows>(weights, block, first, work);
        std::atomic_signal_fence(std::memory_order_seq_cst);  // Or the compiler copies the sums to the stack.
      }
    }
  }

  // In nearly equal tiles: one with a row or two makes poor use of the weights that it loads.
  template <class Weights>
  BLOCKSCALE_CPU_INLINE static void add_rows(const Weights& weights, Work work, int rows) {
    const int tiles = ceil_div(rows, Weights::kTile.rows);
    for (int tile = 0; tile < tiles; ++tile) {
      const int taken = tiles == 1 ? rows : rows / tiles + (tile < rows % tiles ? 1 : 0);
      add_tile<Weights::kTile.rows>(weights, work, taken);
      work.input += taken * kChunk;
      work.sums += taken * kSlabRows;
    }
  }

  BLOCKSCALE_CPU_TARGET static void add_chunk(const Packed& packed, const Work& work, int rows) {
    if (rows <= Packed::kTile.rows * (is_fp4(kFormat) ? Isa::kFp4StreamPasses : 1)) return add_rows(packed, work, rows);
    add_rows(Decoded(packed, work.blocks), work, rows);
  }

  // A group's last slab is stored without padding, and gets it here.
  BLOCKSCALE_CPU_TARGET static void add_narrow_chunk(const uint8_t* blocks, int64_t width, const Work& work, int rows) {
    alignas(kLineBytes) std::array<uint8_t, kChunkBlocks * kBlockBytes> padded{};
    for (int64_t block = 0; block < work.blocks; ++block) {
      const uint8_t* const from = blocks + block * block_bytes(kFormat, width);
      uint8_t* const to = padded.data() + block * kBlockBytes;
      std::memcpy(to, from, width);
      for (int64_t unit = 0; unit < block_units(kFormat); ++unit) {
        std::memcpy(to + unit_offset(kFormat, kSlabRows, unit, 0), from + unit_offset(kFormat, width, unit, 0),
                    width * unit_bytes(kFormat));
      }
    }
    add_chunk({padded.data()}, work, rows);
  }

  BLOCKSCALE_CPU_TARGET static void scale_and_add_bias(const SlabProduct& product, int64_t width) {
    const GroupLayout& layout = product.layout;
    const auto multipliers = load<Multipliers>(product.group + layout.multipliers_offset());
    std::array<float, kSlabRows> bias{};
    if (layout.shape.has_bias) {
      const auto* const biases = reinterpret_cast<const float*>(product.group + layout.bias_offset());
      std::copy_n(biases + product.slab * kSlabRows, width, bias.data());
    }
    for (int64_t row = 0; row < product.rows; ++row) {
      float* const sums = product.results + row * kSlabRows;
      for (int64_t lane = 0; lane < kSlabRows; lane += 2) {
        sums[lane] = static_cast<float>(sums[lane] * multipliers[0] + bias[lane]);
        sums[lane + 1] = static_cast<float>(sums[lane + 1] * multipliers[1] + bias[lane + 1]);
      }
    }
  }
};

template <class Isa>
void multiply_slab(const SlabProduct& product) {
  switch (product.layout.shape.format) {
    case Format::kNvfp4: return SlabMultiplier<Isa, Format::kNvfp4>::multiply(product);
    case Format::kMxfp4: return SlabMultiplier<Isa, Format::kMxfp4>::multiply(product);
    case Format::kMxfp8E4m3: return SlabMultiplier<Isa, Format::kMxfp8E4m3>::multiply(product);
    case Format::kMxfp8E5m2: return SlabMultiplier<Isa, Format::kMxfp8E5m2>::multiply(product);
  }
}

// The value of every code.
template <size_t kCodes>
constexpr std::array<float, kCodes> decode_table(Element element) {
  std::array<float, kCodes> table{};
  for (uint32_t code = 0; code < kCodes; ++code) table[code] = decode(code, element);
  return table;
}

// E4M3 codes, sign-extended to 16 bits, as the FP16 bits of value / 256. The shift leaves a second sign in bit 14.
// Adding one to the code carries into that bit for NaN alone, so the XOR clears it, or completes FP16's NaN.
template <class Halves>
BLOCKSCALE_CPU_INLINE Halves e4m3_as_f16(Halves codes) {
  const Halves shifted = codes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

}  // namespace blockscale::cpu
