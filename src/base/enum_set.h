#pragma once

#include <cstdint>
#include <initializer_list>

namespace blockscale {

// A set of enumerators whose values are below 32.
template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> members) {
    for (const Enum member : members) insert(member);
  }

  constexpr void insert(Enum member) { bits_ |= bit(member); }
  constexpr bool contains(Enum member) const { return (bits_ & bit(member)) != 0; }
  constexpr bool contains_all(EnumSet other) const { return (other.bits_ & ~bits_) == 0; }
  constexpr bool empty() const { return bits_ == 0; }
  bool operator==(const EnumSet&) const = default;

  // In rising order.
  template <class Visit>
  constexpr void for_each(Visit visit) const {
    for (int value = 0; value < 32; ++value) {
      if ((bits_ >> value & 1) != 0) visit(static_cast<Enum>(value));
    }
  }

 private:
  static constexpr uint32_t bit(Enum member) { return uint32_t{1} << static_cast<int>(member); }
  uint32_t bits_ = 0;
};

}  // namespace blockscale
