// fmt's out-of-line half, compiled once. Left in its headers, it takes most of every other file's compile time.
#include <fmt/format-inl.h>

// What fmt's headers declare and leave to its library. This follows the release that tools/deps.py pins.
template auto fmt::detail::dragonbox::to_decimal(float) noexcept -> decimal_fp<float>;
template auto fmt::detail::dragonbox::to_decimal(double) noexcept -> decimal_fp<double>;
template auto fmt::detail::thousands_sep_impl<char>(locale_ref) -> thousands_sep_result<char>;
template char fmt::detail::decimal_point_impl<char>(locale_ref);
