#include "cli/report/row.h"

#include <algorithm>

namespace blockscale::cli {
namespace {

template <class Value>
Json given(bool is_known, const Value& value) {
  return is_known ? Json(value) : Json();
}

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json ragged_sizes(const Case& point) {
  Json::Array sizes;
  for (const auto [m, n, k] : point.ragged_sizes) sizes.emplace_back(Json::Array{m, n, k});
  return given(!sizes.empty(), sizes);
}

Json as_json(const Row& row) {
  const Case& point = *row.point;
  const Problem& problem = point.problem;
  const Timing& timing = row.outcome.timing;
  const bool gemm = is_gemm(point.operation);
  const bool timed = row.was_timed();
  const auto if_timed = [&](auto figure) { return timed ? Json((row.*figure)()) : Json(); };
  return Json::Object{{"suite", name_of(point.operation)},
                      {"case", point.label()},
                      {"size", point.size.m},
                      {"n", given(point.size.n > 0, point.size.n)},
                      {"k", given(point.size.k > 0, point.size.k)},
                      {"groups", gemm ? point.groups : problem.groups},
                      {"problem_sizes", ragged_sizes(point)},
                      {"alpha", given(gemm, double{point.alpha})},
                      {"beta", given(gemm, double{point.beta})},
                      {"format", given(!point.formats().empty(), name_of(problem.format))},
                      {"activations", point.input_type()},
                      {"dtype", name_of(problem.dtype)},
                      {"routing", given(point.operation == Operation::kMoe, name_of(point.skew))},
                      {"experts_in_use", or_null(row.experts_in_use)},
                      {"provider", row.provider()},
                      {"kernel", row.name()},
                      {"selected", row.selected},
                      {"bytes", given(row.was_checked(), row.cost.bytes)},
                      {"flops", given(row.was_checked(), row.cost.flops)},
                      {"us", if_timed(&Row::us)},
                      {"min_us", given(timed, timing.min_us)},
                      {"max_us", given(timed, timing.max_us)},
                      {"spread", given(timed, timing.spread)},
                      {"iterations", timing.calls},
                      {"floor_us", given(timed, row.floor.us())},
                      {"floor_share", if_timed(&Row::floor_share)},
                      {"estimate_us", or_null(row.estimate_us)},
                      {"rel_error", given(row.was_checked(), row.outcome.rel_error)},
                      {"tolerance", given(row.was_checked(), row.outcome.tolerance)},
                      {"disposition", name_of(row.disposition)},
                      {"ok", given(row.was_checked(), row.disposition == Disposition::kPassed)}};
}

}  // namespace

std::string_view name_of(Disposition disposition) {
  switch (disposition) {
    case Disposition::kPassed: return "passed";
    case Disposition::kIncorrect: return "incorrect";
    case Disposition::kNotRun: return "not_run";
    case Disposition::kNotSupported: return "not_supported";
  }
  return "unknown";
}

std::string Row::name() const {
  if (kernel != nullptr) return std::string(kernel->name);
  return point->problem.dtype == DType::kF16 ? "cublas_f16" : "cublas_bf16";
}

int64_t Profile::mismatches() const { return std::ranges::count(rows, Disposition::kIncorrect, &Row::disposition); }

Json as_json(const Profile& profile) {
  Json::Array rows;
  for (const Row& row : profile.rows) rows.push_back(as_json(row));
  Json::Object document{{"device", profile.device.name},
                        {"version", BLOCKSCALE_VERSION},
                        {"tflops", given(profile.tflops > 0, profile.tflops)},
                        {"gb_per_s", given(profile.gb_per_s > 0, profile.gb_per_s)},
                        {"cublas", or_null(profile.cublas_version)},
                        {"tags", Json::Object(profile.tags.begin(), profile.tags.end())},
                        {"complete", std::ssize(profile.rows) == profile.planned_rows},
                        {"rows", std::move(rows)}};
  if (profile.error) document.emplace_back("error", *profile.error);
  return document;
}

}  // namespace blockscale::cli
