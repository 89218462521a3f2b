// A slab of weights times a run of activations, written once for every instruction set.
//
// Each block's products are summed in registers, and then added to the result times the block's scale. No weight is
// ever multiplied by its scale, so every code and every scale byte is exact, 6 * 2^127 included.
// A few rows are multiplied as the codes stream in from memory. For more, a span of the slab is first decoded into
// the L1 cache. Both do the same arithmetic in the same order.
//
// The including file defines BLOCKSCALE_CPU_TARGET as its target attribute, and an `Isa` in an anonymous namespace:
//   Floats, Words               vectors of floats and of uint32_t; a lane is a row of the slab
//   Chunk                       how it wants its activations, from staging.h
//   kStreamTile, kCachedTile    what suits its registers, for each of the two ways
//   kFp4StreamPasses            how often decoding FP4 again is cheaper than storing it
//   kRates                      for selection
//   broadcast, multiply_add, widen_bytes, decode_e4m3
//   decode_e2m1(units, word)    the weights that meet that word of a unit's activations
//   mend_e8m0                   optional: turns a float's exponent field into an E8M0 scale's value
// and, by its Chunk:
//   FloatChunk                  decode_e5m2
//   Bf16Chunk                   dot
//   Int8Chunk                   dot, start, to_floats
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/cpu/staging.h"

#define BLOCKSCALE_CPU_INLINE [[gnu::always_inline]] BLOCKSCALE_CPU_TARGET inline

namespace blockscale::cpu {

struct Tile {
  int vectors;  // Of weights.
  int rows;     // Of activations.

  // Fewer rows take more vectors, to keep enough sums in flight.
  constexpr int vectors_for(int fewer_rows) const {
    int widest = 4;
    while (widest * fewer_rows > vectors * rows) widest /= 2;
    return widest;
  }
};

template <class Isa, Format kFormat>
class SlabMultiplier {
 public:
  BLOCKSCALE_CPU_TARGET static void multiply(const SlabProduct& product) {
    const GroupLayout& layout = product.layout;
    const int64_t width = layout.slab_width(product.slab);
    const auto* blocks = reinterpret_cast<const uint8_t*>(product.group + layout.block_offset(product.slab, 0));
    std::fill_n(product.results, product.rows * kSlabRows, 0.0F);
    const auto* input = reinterpret_cast<const Chunk*>(product.input);
    for (int64_t left = layout.blocks(); left > 0; left -= kSpanBlocks) {
      const Work work{std::min(kSpanBlocks, left), input, product.rows, product.results};
      if (width == kSlabRows) {
        add_span({blocks}, work);
      } else {
        add_narrow_span(blocks, width, work);
      }
      blocks += work.blocks * block_bytes(kFormat, width);
      input += work.blocks / kChunkBlocks * product.rows;
    }
    scale_and_add_bias(product, width);
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Chunk = typename Isa::Chunk;

  static constexpr bool kFloat = std::is_same_v<Chunk, FloatChunk>;
  static constexpr bool kInteger = std::is_same_v<Chunk, Int8Chunk>;
  using Elements = decltype(Isa::decode_e2m1(Words{}, 0));  // A word of weights in each lane.

  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int kSlabVectors = kSlabRows / kLanes;
  static constexpr int kBlock = block_size(kFormat);
  static constexpr int kChunkBlocks = kChunk / kBlock;
  static constexpr int64_t kBlockBytes = block_bytes(kFormat, kSlabRows);
  static constexpr int kBlockWords = kBlock / Chunk::kWordCols;
  static constexpr int64_t kLineBytes = 64;
  // The columns taken at a time: decoded, they are 16 KiB.
  static constexpr int64_t kSpanBlocks = kChunkBlocks * Chunk::kWordCols;

  // One span of columns: its blocks, and input[chunk][run_rows] and sums[row][kSlabRows] from some row on.
  struct Work {
    int64_t blocks;
    const Chunk* input;
    int run_rows;
    float* sums;
  };

  // Asks for the next span a few lines at a time, so that memory is busy during every pass over this one.
  class Prefetcher {
   public:
    BLOCKSCALE_CPU_INLINE Prefetcher(const uint8_t* span, int rows, int passes)
        : next_(span + std::max<int64_t>(kSpanBlocks * kBlockBytes, 4096)) {
      // One row in one pass goes at the memory's pace. The hardware's prefetch is then a quarter faster than ours, and
      // only needs a start in each page.
      const bool sparse = rows == 1 && passes == 1;
      step_bytes_ = sparse ? kBlockBytes / 4 : kLineBytes;
      steps_ = sparse ? 4 : ceil_div(int{kBlockBytes / kLineBytes}, passes);
    }
    BLOCKSCALE_CPU_INLINE void advance() {
      for (int step = 0; step < steps_; ++step, next_ += step_bytes_) __builtin_prefetch(next_, 0, /*into L2*/ 2);
    }

   private:
    const uint8_t* next_;
    int step_bytes_;
    int steps_;
  };

  template <class Vector>
  BLOCKSCALE_CPU_INLINE static Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof(vector));
    return vector;
  }

  // A span as it is packed.
  struct Packed {
    static constexpr Tile kTile = Isa::kStreamTile;
    static constexpr int kStep = is_fp4(kFormat) ? 8 / Chunk::kWordCols : 2;  // Words in one turn of the inner loop.
    static constexpr int64_t kStepBytes = code_bytes(kFormat, kSlabRows * kStep * Chunk::kWordCols);

    const uint8_t* data;

    BLOCKSCALE_CPU_INLINE const uint8_t* step_codes(int64_t block, int64_t step) const {
      return data + block * kBlockBytes + kSlabRows * bytes_per_scale(kFormat) + step * kStepBytes;
    }
    BLOCKSCALE_CPU_INLINE Elements elements(int64_t block, int64_t step, int word, int64_t vector) const {
      const uint8_t* const codes = step_codes(block, step) + vector * kLanes * unit_bytes(kFormat);
      if constexpr (is_fp4(kFormat)) {
        return Isa::decode_e2m1(load<Words>(codes), word);
      } else if constexpr (kFormat != Format::kMxfp8E5m2) {
        return Isa::decode_e4m3(codes + word * kSlabRows);
      } else {
        return Isa::decode_e5m2(codes + word * kSlabRows);
      }
    }
    BLOCKSCALE_CPU_INLINE Floats scales(int64_t block, int64_t vector) const {
      const uint8_t* const bytes = data + block * kBlockBytes + vector * kLanes * bytes_per_scale(kFormat);
      if constexpr (has_float_scales(kFormat)) return load<Floats>(bytes);
      if constexpr (kFormat == Format::kNvfp4) return Isa::decode_e4m3(bytes);
      const auto powers = reinterpret_cast<Floats>(Isa::widen_bytes(bytes) << 23);
      if constexpr (requires { Isa::mend_e8m0(powers); }) {
        return Isa::mend_e8m0(powers);
      } else {
        // The top mantissa bit turns byte 0 into 2^-127, and byte 255 into NaN.
        const auto bits = reinterpret_cast<Words>(powers);
        return reinterpret_cast<Floats>(((bits + (1 << 23)) & (0xFE << 23)) == 0 ? bits | 0x400000 : bits);
      }
    }
  };

  // A span with its codes and scales decoded.
  struct Decoded {
    static constexpr Tile kTile = Isa::kCachedTile;
    static constexpr int kStep = 1;  // With more, GCC moves the sums between registers and spills some.

    Elements element_vectors[kSpanBlocks * kBlockWords][kSlabVectors];
    Floats scale_vectors[kSpanBlocks][kSlabVectors];

    BLOCKSCALE_CPU_INLINE Decoded(const Packed& packed, int64_t blocks) {
      for (int64_t block = 0; block < blocks; ++block) {
        for (int vector = 0; vector < kSlabVectors; ++vector)
          scale_vectors[block][vector] = packed.scales(block, vector);
        for (int64_t step = 0; step < kBlockWords / Packed::kStep; ++step) {
          for (int vector = 0; vector < kSlabVectors; ++vector) {
#pragma GCC unroll 8
            for (int word = 0; word < Packed::kStep; ++word) {
              element_vectors[block * kBlockWords + step * Packed::kStep + word][vector] =
                  packed.elements(block, step, word, vector);
            }
          }
        }
      }
    }
    BLOCKSCALE_CPU_INLINE Elements elements(int64_t block, int64_t step, int word, int64_t vector) const {
      return element_vectors[block * kBlockWords + step * kStep + word][vector];
    }
    BLOCKSCALE_CPU_INLINE Floats scales(int64_t block, int64_t vector) const { return scale_vectors[block][vector]; }
  };

  // A block's sum for one row: where it starts, one word's step, and what it comes to before the weights' scale.
  BLOCKSCALE_CPU_INLINE static auto start(const Chunk& input, int64_t block) {
    if constexpr (kInteger)
      return Words{} + input.starts[block];
    else
      return Floats{};
  }
  template <class Partial>
  BLOCKSCALE_CPU_INLINE static Partial advance(Partial partial, Elements elements, const Chunk& input, int64_t word) {
    if constexpr (kFloat)
      return Isa::multiply_add(elements, Isa::broadcast(input.words[word]), partial);
    else
      return Isa::dot(elements, input.words[word], partial);
  }
  template <class Partial>
  BLOCKSCALE_CPU_INLINE static Floats finish(Partial partial, const Chunk& input, int64_t block) {
    if constexpr (kInteger)
      return Isa::to_floats(partial) * input.scales[block];
    else
      return partial;
  }

  // The inner loop: one block, for kRows rows of activations and kVectors vectors of weights from `first` on.
  template <int kVectors, int kRows, class Weights>
  BLOCKSCALE_CPU_INLINE static void add_block(const Weights& weights, int64_t block, int64_t first, const Work& work,
                                              Floats (&sums)[kRows][kVectors]) {
    constexpr int kStep = Weights::kStep;
    const Chunk* const input = work.input + static_cast<uint64_t>(block) / kChunkBlocks * work.run_rows;
    const int64_t place = static_cast<uint64_t>(block) % kChunkBlocks;
    decltype(start(*input, 0)) partial[kRows][kVectors];
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) partial[row][v] = start(input[row], place);
    }
#pragma GCC unroll 1
    for (int64_t step = 0; step < kBlockWords / kStep; ++step) {
#pragma GCC unroll 8
      for (int word = 0; word < kStep; ++word) {
        Elements elements[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) elements[v] = weights.elements(block, step, word, first + v);
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
            partial[row][v] =
                advance(partial[row][v], elements[v], input[row], place * kBlockWords + step * kStep + word);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Floats scales = weights.scales(block, first + v);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        sums[row][v] = Isa::multiply_add(finish(partial[row][v], input[row], place), scales, sums[row][v]);
      }
    }
  }

  // Where there are registers for them, the sums stay there for the whole span.
  template <int kRows, class Weights>
  [[gnu::noinline]] BLOCKSCALE_CPU_TARGET static void add_full_tile(const Weights& weights, const Work work,
                                                                    Prefetcher& prefetcher) {
    constexpr int kVectors = Weights::kTile.vectors_for(kRows);
    Prefetcher ahead = prefetcher;
#pragma GCC unroll 1
    for (int64_t first = 0; first < kSlabVectors; first += kVectors) {
      Floats sums[kRows][kVectors];
      float* const home = work.sums + first * kLanes;
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[row][v] = load<Floats>(home + row * kSlabRows + v * kLanes);
      }
      for (int64_t block = 0; block < work.blocks; ++block) {
        ahead.advance();
        add_block(weights, block, first, work, sums);
      }
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v)
          std::memcpy(home + row * kSlabRows + v * kLanes, &sums[row][v], sizeof(Floats));
      }
    }
    prefetcher = ahead;
  }

  // Any number of rows up to kRows.
  template <int kRows, class Weights>
  BLOCKSCALE_CPU_INLINE static void add_tile(const Weights& weights, const Work& work, int rows,
                                             Prefetcher& prefetcher) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return add_tile<kRows - 1>(weights, work, rows, prefetcher);
    }
    add_full_tile<kRows>(weights, work, prefetcher);
  }

  // In nearly equal tiles: one with a row or two makes poor use of the weights that it loads.
  template <class Weights>
  BLOCKSCALE_CPU_INLINE static void add_rows(const Weights& weights, Work work, const uint8_t* packed) {
    const int tiles = ceil_div(work.run_rows, Weights::kTile.rows);
    const int passes = tiles * kSlabVectors / Weights::kTile.vectors_for(ceil_div(work.run_rows, tiles));
    Prefetcher prefetcher(packed, work.run_rows, passes);
    for (int left = work.run_rows, tile = tiles; tile > 0; --tile) {
      const int taken = tile == 1 ? left : left / tile;
      add_tile<Weights::kTile.rows>(weights, work, taken, prefetcher);
      work.input += taken;
      work.sums += taken * kSlabRows;
      left -= taken;
    }
  }

  BLOCKSCALE_CPU_TARGET static void add_span(const Packed& packed, const Work& work) {
    if (work.run_rows <= Packed::kTile.rows * (is_fp4(kFormat) ? Isa::kFp4StreamPasses : 1))
      return add_rows(packed, work, packed.data);
    add_rows(Decoded(packed, work.blocks), work, packed.data);
  }

  // A group's last slab is stored without padding, and gets it here.
  BLOCKSCALE_CPU_TARGET static void add_narrow_span(const uint8_t* blocks, int64_t width, const Work& work) {
    alignas(kLineBytes) std::array<uint8_t, kSpanBlocks * kBlockBytes> padded{};
    for (int64_t block = 0; block < work.blocks; ++block) {
      const uint8_t* const from = blocks + block * block_bytes(kFormat, width);
      uint8_t* const to = padded.data() + block * kBlockBytes;
      std::memcpy(to, from, width * bytes_per_scale(kFormat));
      for (int64_t unit = 0; unit < block_units(kFormat); ++unit) {
        std::memcpy(to + unit_offset(kFormat, kSlabRows, unit, 0), from + unit_offset(kFormat, width, unit, 0),
                    width * unit_bytes(kFormat));
      }
    }
    add_span({padded.data()}, work);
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
