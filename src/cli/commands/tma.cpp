// blockscale tma: the tensor map of one operand, and what each CTA of a cluster copies with it.
#include "cli/commands/tma.h"

#include <fmt/ranges.h>

#include <limits>

#include "arch/tma/plan.h"
#include "base/text.h"
#include "cli/commands/device_choice.h"
#include "cli/flags/flag_values.h"
#include "cli/flags/usage.h"

namespace blockscale::cli {
namespace {

// The planner has the limits, and names the rule behind each.
int64_t read_size(std::string_view flag, std::string_view text) {
  return read_integer(flag, text, 0, std::numeric_limits<int64_t>::max());
}

// Those that `form` has in brackets may be left out, and are then 0.
template <size_t kCount>
std::array<int64_t, kCount> read_sizes(std::string_view flag, const std::vector<std::string>& words, size_t least,
                                       std::string_view form) {
  if (words.size() < least || words.size() > kCount) misuse("{}: '{}' is not {}", flag, fmt::join(words, ","), form);
  std::array<int64_t, kCount> sizes{};
  for (size_t i = 0; i < words.size(); ++i) sizes[i] = read_size(flag, words[i]);
  return sizes;
}

std::vector<tma::Mode> read_modes(std::string_view flag, std::string_view text) {
  if (text.empty()) return {};
  std::vector<tma::Mode> modes;
  for (const std::string_view word : split(text, ',')) {
    const std::vector<std::string_view> parts = split(word, ':');
    if (parts.size() != 2) misuse("{}: '{}' is not EXTENT:STRIDE", flag, word);
    modes.push_back({read_size(flag, parts[0]), read_size(flag, parts[1])});
  }
  return modes;
}

std::string write_modes(const std::vector<tma::Mode>& modes) {
  std::vector<std::string> words;
  for (const tma::Mode& mode : modes) words.push_back(fmt::format("{}:{}", mode.extent, mode.stride));
  return fmt::format("{}", fmt::join(words, ","));
}

tma::Request request_of(const TmaOptions& options) {
  tma::Request request = options.request;
  const auto [rows, cols, batches] = read_sizes<3>("--shape", options.shape, 2, "ROWS,COLS[,BATCHES]");
  request.tensor.rows = rows;
  request.tensor.cols = cols;
  request.tensor.batches = batches;
  request.tile = read_sizes<3>("--tile", options.tile, 3, "M,N,K");
  if (!options.cluster.empty()) request.cluster = read_sizes<2>("--cluster", options.cluster, 2, "M,N");
  request.layout = {read_modes("--smem-rows", options.smem_rows), read_modes("--smem-cols", options.smem_cols)};
  request.sm = arch_named(options.arch).sm;
  return request;
}

std::span<const int32_t> coordinates_of(const tma::Plan& plan, const tma::Copy& copy) {
  return std::span(copy.coordinates).first(plan.dimensions.size());
}

// Those of the cluster's first tiles.
std::vector<tma::Copy> copies_of(const tma::Plan& plan, const tma::Cta& cta) {
  const tma::Operand operand = plan.request.operand;
  const bool follows_n = operand == tma::Operand::kB || operand == tma::Operand::kSfb;
  std::vector<tma::Copy> copies;
  for (int64_t index = 0; index < std::ssize(plan.copies); ++index) {
    copies.push_back(plan.copy(cta.rank, index, follows_n ? cta.n : cta.m, operand == tma::Operand::kC ? cta.n : 0));
  }
  return copies;
}

Json as_json(const tma::Plan& plan, const tma::Cta& cta) {
  Json::Array copies;
  for (const tma::Copy& copy : copies_of(plan, cta)) {
    const std::span<const int32_t> at = coordinates_of(plan, copy);
    copies.emplace_back(
        Json::Object{{"smem_offset", copy.smem_offset}, {"coordinates", Json::Array(at.begin(), at.end())}});
  }
  return Json::Object{{"rank", cta.rank},
                      {"m", cta.m},
                      {"n", cta.n},
                      {"first_row", cta.first_row},
                      {"slice", cta.slice},
                      {"multicast_mask", cta.multicast_mask},
                      {"release_mask", cta.release_mask},
                      {"barrier_rank", cta.barrier_rank},
                      {"expected_bytes", cta.expected_bytes},
                      {"copies", std::move(copies)}};
}

Json as_json(const tma::Plan& plan) {
  const tma::Request& request = plan.request;
  Json::Array dimensions;
  for (const tma::Dimension& dimension : plan.dimensions) {
    dimensions.emplace_back(Json::Object{{"axis", name_of(dimension.axis)},
                                         {"extent", dimension.extent},
                                         {"stride_bytes", dimension.stride_bytes},
                                         {"box", dimension.box},
                                         {"multiplier", dimension.multiplier},
                                         {"divisor", dimension.divisor}});
  }
  Json::Array ctas;
  for (const tma::Cta& cta : plan.ctas) ctas.push_back(as_json(plan, cta));
  return Json::Object{{"arch", plan.arch->sm},
                      {"operand", name_of(request.operand)},
                      {"transfer", name_of(request.transfer)},
                      {"map", Json::Object{{"data_type", name_of(request.internal_type)},
                                           {"swizzle_bytes", width_bytes(request.swizzle)},
                                           {"l2_promotion_bytes", request.l2_promotion_bytes},
                                           {"fill_nan", request.fill_nan},
                                           {"address_alignment", plan.address_alignment},
                                           {"dimensions", std::move(dimensions)}}},
                      {"smem_rows", write_modes(request.layout.rows)},
                      {"smem_cols", write_modes(request.layout.cols)},
                      {"smem_bytes", plan.smem_bytes},
                      {"smem_alignment", plan.smem_alignment},
                      {"copy_bytes", plan.copy_bytes},
                      {"slices", plan.slices},
                      {"release_count", plan.release_count},
                      {"cluster", Json::Array{request.cluster[0], request.cluster[1]}},
                      {"portable_cluster", plan.portable_cluster},
                      {"ctas", std::move(ctas)}};
}

void print_text(const tma::Plan& plan) {
  const tma::Request& request = plan.request;
  const int64_t swizzle_bytes = width_bytes(request.swizzle);
  fmt::print("transfer  {} of {} on sm_{}, in tiles of {} x {}\n", name_of(request.transfer), name_of(request.operand),
             plan.arch->sm, plan.tile_rows, plan.tile_cols);
  fmt::print("cluster   {} x {}{}; slices: {}; MMAs that release a stage: {}\n", request.cluster[0], request.cluster[1],
             plan.portable_cluster ? "" : ", which needs the non-portable opt-in", plan.slices, plan.release_count);
  fmt::print("stage     {} bytes, aligned to {}; rows {}, columns {}\n", plan.smem_bytes, plan.smem_alignment,
             write_modes(request.layout.rows), write_modes(request.layout.cols));
  fmt::print("copies    {} from each CTA, of {} bytes\n", plan.copies.size(), plan.copy_bytes);
  fmt::print("map       {}, {}; the address is aligned to {}\n\n", name_of(request.internal_type),
             swizzle_bytes > 0 ? fmt::format("{}-byte swizzle", swizzle_bytes) : "no swizzle", plan.address_alignment);

  constexpr std::string_view kDimension = "{:>9}  {:<10} {:>10} {:>12} {:>4}\n";
  fmt::print(kDimension, "dimension", "axis", "extent", "stride_bytes", "box");
  for (size_t index = 0; const tma::Dimension& dimension : plan.dimensions) {
    const std::string stride = index == 0 ? "-" : std::to_string(dimension.stride_bytes);
    fmt::print(kDimension, index++, name_of(dimension.axis), dimension.extent, stride, dimension.box);
  }

  constexpr std::string_view kCta = "{:>4} {:>2} {:>2} {:>5} {:>9} {:>7} {:>7} {:>14} {:>11}  {}\n";
  fmt::print("\n");
  fmt::print(kCta, "rank", "m", "n", "slice", "multicast", "release", "barrier", "expected_bytes", "smem_offset",
             "first copy");
  for (const tma::Cta& cta : plan.ctas) {
    const tma::Copy first = copies_of(plan, cta).front();
    fmt::print(kCta, cta.rank, cta.m, cta.n, cta.slice, fmt::format("{:#06x}", cta.multicast_mask),
               fmt::format("{:#06x}", cta.release_mask), cta.barrier_rank, cta.expected_bytes, first.smem_offset,
               fmt::format("({})", fmt::join(coordinates_of(plan, first), ", ")));
  }
}

}  // namespace

ExitStatus plan_tma(const TmaOptions& options) {
  const tma::Plan plan = tma::make_plan(request_of(options));
  if (options.json) {
    print_json(as_json(plan));
  } else {
    print_text(plan);
  }
  return kDone;
}

}  // namespace blockscale::cli
