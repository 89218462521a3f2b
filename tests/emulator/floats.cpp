// Floating-point arithmetic and conversions. The approximate instructions are modelled as exact ones.
#include "emulator/elementwise.h"
#include "emulator/small_floats.h"

namespace blockscale::emulator {
namespace {

using U = uint64_t;

template <class Float>
Float from_bits(U bits) {
  return std::bit_cast<Float>(static_cast<std::conditional_t<sizeof(Float) == 4, uint32_t, U>>(bits));
}

U to_bits(float value) { return std::isnan(value) ? 0x7FFFFFFF : std::bit_cast<uint32_t>(value); }
U to_bits(double value) { return std::bit_cast<U>(value); }

double extreme(bool largest, bool keeps_nan, double a, double b) {
  if (keeps_nan && std::isunordered(a, b)) return NAN;
  if (a == b) return std::signbit(a) == largest ? b : a;
  return largest ? std::fmax(a, b) : std::fmin(a, b);
}

// Calls with(compute(a, b, c)) for the instruction's operation.
template <class Float, class With>
Action operation(const Instruction& instruction, With with) {
  using F = Float;
  const std::string& name = instruction.name();
  if (name == "add") return with([](F a, F b, F) { return a + b; });
  if (name == "sub") return with([](F a, F b, F) { return a - b; });
  if (name == "mul") return with([](F a, F b, F) { return a * b; });
  if (name == "fma") return with([](F a, F b, F c) { return std::fma(a, b, c); });
  if (name == "min" || name == "max") {
    return with(
        [largest = name == "max", keeps_nan = instruction.has("NaN"), abs = instruction.has("xorsign")](F a, F b, F) {
          if (!abs) return static_cast<F>(extreme(largest, keeps_nan, a, b));
          const double magnitude = extreme(largest, keeps_nan, std::abs(a), std::abs(b));
          return static_cast<F>(std::signbit(a) != std::signbit(b) ? -magnitude : magnitude);
        });
  }
  if (name == "div") return with([](F a, F b, F) { return a / b; });
  if (name == "neg") return with([](F a, F, F) { return -a; });
  if (name == "abs") return with([](F a, F, F) { return std::abs(a); });
  if (name == "rcp") return with([](F a, F, F) { return 1 / a; });
  if (name == "sqrt") return with([](F a, F, F) { return std::sqrt(a); });
  if (name == "rsqrt") return with([](F a, F, F) { return static_cast<F>(1 / std::sqrt(double{a})); });
  if (name == "tanh") return with([](F a, F, F) { return std::tanh(a); });
  if (name == "ex2") return with([](F a, F, F) { return std::exp2(a); });
  if (name == "copysign") return with([](F a, F b, F) { return std::copysign(b, a); });
  return {};
}

template <class Float>
Action scalar(const Instruction& instruction) {
  if (instruction.name() == "setp") {
    return elementwise(instruction, [orders = accepted_orders(instruction)](U a, U b, U, U) {
      return satisfies(orders, from_bits<Float>(a), from_bits<Float>(b));
    });
  }
  if (instruction.name() == "fma" && instruction.has("rm")) {  // In expf.
    return elementwise(instruction, [](U a, U b, U c, U) {
      const double exact = std::fma(double{from_bits<float>(a)}, from_bits<float>(b), from_bits<float>(c));
      const auto nearest = static_cast<float>(exact);
      return to_bits(nearest > exact ? std::nextafter(nearest, -INFINITY) : nearest);
    });
  }
  if (instruction.name() == "add" && instruction.has("rz")) {  // In log1pf.
    return elementwise(instruction, [](U a, U b, U, U) {
      const double exact = double{from_bits<float>(a)} + from_bits<float>(b);
      const auto nearest = static_cast<float>(exact);
      return to_bits(std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.0F) : nearest);
    });
  }
  if (instruction.has("rm") || instruction.has("rz") || instruction.has("rp")) return {};
  return operation<Float>(instruction, [&](auto compute) {
    return elementwise(instruction, [=](U a, U b, U c, U) {
      return to_bits(compute(from_bits<Float>(a), from_bits<Float>(b), from_bits<Float>(c)));
    });
  });
}

Action packed(const Instruction& instruction, const SmallFloat& type) {
  return operation<double>(instruction, [&](auto compute) {
    return elementwise(instruction, [=](U a, U b, U c, U) {
      const auto half = [&](int shift) {
        return type.nearest(compute(type.value(a >> shift), type.value(b >> shift), type.value(c >> shift))) << shift;
      };
      return half(0) | half(16);
    });
  });
}

Action convert(const Instruction& instruction) {
  const Type to = instruction.types[0];
  const Type from = instruction.types[1];
  const SmallFloat* small_to = to.kind == 'h' ? SmallFloat::named_in(instruction) : nullptr;
  const SmallFloat* small_from = SmallFloat::named_in(instruction, instruction.words.size() - 1);
  const auto read = [=](U bits) -> double {
    if (small_from != nullptr) return small_from->value(bits);
    if (from.kind == 'f') return from.bits == 32 ? from_bits<float>(bits) : from_bits<double>(bits);
    return from.kind == 's' ? static_cast<double>(static_cast<int64_t>(from.extend(bits)))
                            : static_cast<double>(from.extend(bits));
  };
  if (small_to != nullptr) {
    const bool two_sources = instruction.operands.size() == 3;
    return elementwise(instruction, [=, saturates = instruction.has("satfinite")](U a, U b, U, U) {
      const double high = read(two_sources || small_from == nullptr ? a : a >> small_from->bits());
      return small_to->nearest(read(b), saturates) | small_to->nearest(high, saturates) << small_to->bits();
    });
  }
  return elementwise(instruction,
                     [=, nearest = instruction.has("rni"), truncates = instruction.has("rzi"),
                      saturates = instruction.has("sat")](U a, U, U, U) -> U {
                       double value = nearest ? std::nearbyint(read(a)) : truncates ? std::trunc(read(a)) : read(a);
                       if (to.kind != 'f') return std::isnan(value) ? 0 : static_cast<int64_t>(value);
                       if (saturates) value = std::fmin(std::fmax(value, 0), 1);
                       return to.bits == 32 ? to_bits(static_cast<float>(value)) : to_bits(value);
                     });
}

}  // namespace

Action float_action(const Instruction& instruction) {
  const auto is_float = [](Type type) { return type.kind == 'f' || type.kind == 'h'; };
  if (std::ranges::none_of(instruction.types, is_float) || instruction.has("u16x2")) return {};
  if (instruction.name() == "cvt") return convert(instruction);
  if (const SmallFloat* type = SmallFloat::named_in(instruction)) return packed(instruction, *type);
  return instruction.types[0].bits == 32 ? scalar<float>(instruction) : scalar<double>(instruction);
}

}  // namespace blockscale::emulator
