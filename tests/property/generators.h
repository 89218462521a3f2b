// RapidCheck draws and shrinks a case's sizes and options. Its bulk data comes from a drawn seed.
#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/gtest.h>

#include <cstdint>
#include <iterator>

#include "base/random.h"
#include "formats/dtype.h"
#include "formats/format.h"

// Holds if a GoogleTest comparison does, and fails with its message.
#define RC_ASSERT_THAT(comparison) \
  if (const testing::AssertionResult result = (comparison); !result) RC_FAIL(result.message())

namespace blockscale::test {

// Both ends are included. It shrinks toward `lowest`.
inline int64_t between(int64_t lowest, int64_t highest) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(lowest, highest + 1));
}

inline bool any_flag() { return between(0, 1) == 1; }
inline int64_t any_integer() { return *rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<int64_t>()); }
inline Random any_random() { return Random(between(0, 1 << 20)); }

template <class Choices>
auto one_of(const Choices& choices) {
  return choices[between(0, std::ssize(choices) - 1)];
}

inline Format any_format() { return one_of(kFormats); }
inline DType any_float_dtype() { return one_of(std::array{DType::kBf16, DType::kF16, DType::kF32}); }

}  // namespace blockscale::test
