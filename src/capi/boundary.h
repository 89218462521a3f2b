// What every function of the C API does: reads the caller's structs, and turns exceptions into a status.
#pragma once

#include <string_view>

#include "arch/device.h"
#include "base/error.h"
#include "blockscale/blockscale.h"
#include "formats/float_scales.h"
#include "formats/matrix.h"
#include "ops/route.h"
#include "ops/scaled_output.h"
#include "ops/unpack.h"

namespace blockscale::capi {

// Keeps the sentence of the exception being handled for blockscale_last_error(), and returns its status.
blockscale_status report_exception() noexcept;

template <class Body>
blockscale_status guard(Body body) noexcept {
  try {
    body();
    return BLOCKSCALE_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(Status::kInvalidArgument, "{} is null", name);
  return *pointer;
}

// Nulls the result first, so that a failed call leaves nothing to destroy.
template <class T, class Make>
blockscale_status create(T** result, std::string_view name, Make make) noexcept {
  return guard([&] {
    required(result, name) = nullptr;
    *result = new T{make()};  // NOLINT(bugprone-unhandled-exception-at-new): guard handles it.
  });
}

// `ours` is zeroed. See read_sized.
void copy_sized(void* ours, size_t our_size, const void* theirs, std::string_view name);

// A struct from an older header is extended with zeros. One from a newer header must have zeros in what we do not know.
template <class T>
T read_sized(const T* theirs, std::string_view name) {
  T ours{};
  copy_sized(&ours, sizeof ours, theirs, name);
  return ours;
}

// The caller's array steps by its own idea of the struct's size.
template <class T>
T read_element(const T* array, int64_t index, std::string_view array_name, std::string_view name) {
  read_sized(array, array_name);
  const auto* element = reinterpret_cast<const T*>(reinterpret_cast<const char*>(array) + index * array->size);
  if (element->size != array->size) {
    fail(Status::kInvalidArgument, "{}.size is {}, but the first element's is {}", name, element->size, array->size);
  }
  return read_sized(element, name);
}

void check_reserved(int32_t value, std::string_view owner);

OutputMatrix view_of(const blockscale_matrix& matrix);

// Matrix is InputMatrix or OutputMatrix.
template <class Matrix>
Matrix oriented(const blockscale_matrix* theirs, bool columnwise, std::string_view name) {
  OutputMatrix matrix = view_of(read_sized(theirs, name));
  matrix.columnwise = columnwise;
  return view_as<Matrix>(matrix, {matrix.global_scale.address, matrix.global_scale.divides});
}

ScaledOutput scaled_output_of(const blockscale_matrix* theirs, blockscale_recipe recipe, size_t product = 0);

// These two replace zeros by their defaults.
RouteArgs route_args_of(const blockscale_route_args& call);
ExpertActivation activation_of(const blockscale_moe_desc& layer);

Device device_of(blockscale_device device);

// Fails on a tile that the format cannot have.
ScaleTile tile_of(const blockscale_matrix& matrix, std::string_view name);

// The global scale's value is left at 1: only the caller knows whether its pointer can be read.
ScaledMatrix matrix_of(const blockscale_matrix& matrix);

LinearOutput output_of(const blockscale_matrix& matrix);

}  // namespace blockscale::capi
