// Any CPU, with the compiler's own vectors of four: in FP32, and on 8-bit activations.
#define BLOCKSCALE_CPU_TARGET
#include "kernels/cpu/routines.h"

namespace blockscale::cpu {
namespace {

constexpr auto kE4m3Values = decode_table<256>(e4m3());
constexpr auto kE5m2Values = decode_table<256>(e5m2());

struct PortableVectors {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = uint32_t;
  static constexpr Tile kStreamTile{.vectors = 2, .rows = 1};
  static constexpr int kFp4StreamPasses = 1;
  static constexpr Tile kCachedTile{.vectors = 4, .rows = 2};

  static Floats broadcast(float value) { return Floats{value, value, value, value}; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static Words widen_bytes(const uint8_t* bytes) { return Words{bytes[0], bytes[1], bytes[2], bytes[3]}; }
  static Floats decode_e4m3(const uint8_t* codes) { return look_up(kE4m3Values.data(), codes); }
  static Floats decode_e5m2(const uint8_t* codes) { return look_up(kE5m2Values.data(), codes); }

 private:
  static Floats look_up(const float* table, const uint8_t* codes) {
    return Floats{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
  }
};

struct Portable : PortableVectors {
  using Chunk = FloatChunk;
  static constexpr CoreRates kRates{.decode = 4e3, .multiply = 15e3};

  // Read as normal numbers, the two subnormal codes give 0.5 and 0.75. 2x - 1 mends them, and is no less than x
  // elsewhere.
  static Floats decode_e2m1(Words units, int word) {
    const Words codes = units >> (4 * word);
    const auto normal = reinterpret_cast<Floats>(((codes & 7) << 22) + float_bits(0.5F));
    const Floats subnormal = normal + normal - 1;
    const Floats magnitude = subnormal < normal ? subnormal : normal;
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(magnitude) | (codes & 8) << 28);
  }
};

// A lane holds two 16-bit sums, each at most 16 x 12 x 127 at the end of a block.
struct PortableInt8 : PortableVectors {
  using Chunk = Int8Chunk;
  using Bytes [[gnu::vector_size(16)]] = int8_t;
  using Shorts [[gnu::vector_size(16)]] = int16_t;
  using Integers [[gnu::vector_size(16)]] = int32_t;
  static constexpr CoreRates kRates{.decode = 12e3, .multiply = 20e3};

  // Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
  static Words decode_e2m1(Words units, int word) {
    const auto codes = reinterpret_cast<Bytes>(units >> (4 * word) & kLowNibbles);
    const Bytes low = codes & 7;
    const Bytes doubled = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
    return reinterpret_cast<Words>(codes > 7 ? -doubled : doubled);
  }
  static Words dot(Words weights, uint32_t word, Words sums) {
    const Words inputs = Words{} + word;
    const Shorts products =
        high_bytes(weights) * high_bytes(inputs) + high_bytes(weights << 8) * high_bytes(inputs << 8);
    return reinterpret_cast<Words>(reinterpret_cast<Shorts>(sums) + products);
  }
  static Floats to_floats(Words sums) {
    return __builtin_convertvector(
        (reinterpret_cast<Integers>(sums) >> 16) + (reinterpret_cast<Integers>(sums << 16) >> 16), Floats);
  }
  template <int kBlock>
  static uint32_t start(const uint32_t* /*words*/) {
    return 0;
  }

 private:
  static Shorts high_bytes(Words words) { return reinterpret_cast<Shorts>(words) >> 8; }
};

}  // namespace

std::span<const Kernel> portable_kernels() {
  static constexpr std::array kKernels{describe<Portable>("cpu_portable", {}),
                                       describe<PortableInt8>("cpu_portable_int8", {})};
  return kKernels;
}

}  // namespace blockscale::cpu
