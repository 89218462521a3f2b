#include "fit/samples.h"

#include <cmath>
#include <fstream>

#include "base/error.h"
#include "base/names.h"
#include "base/random.h"
#include "kernels/registry.h"

namespace blockscale::fit {
namespace {

// A multiple of `step`, with a logarithm that is about uniform.
int64_t draw(Random& random, double least, double most, int64_t step) {
  const double value = least * std::pow(most / least, random.uniform());
  return std::max<int64_t>(std::llround(value / static_cast<double>(step)), 1) * step;
}

Problem draw_problem(Random& random, Op op) {
  using enum Format;
  constexpr std::array kWeights{kNvfp4, kNvfp4, kNvfp4, kMxfp4, kMxfp4, kMxfp8E4m3};
  Problem problem{.op = op, .format = kWeights[random.below(kWeights.size())]};
  if (is_fp4(problem.format) && random.below(5) == 0) problem.input_quant = InputQuant::kFp8;
  problem.m = draw(random, 1, op == Op::kGemm ? 4096 : 8192, 1);
  if (op == Op::kGemm) {
    problem.n = draw(random, 512, 32768, 128);
    problem.k = draw(random, 512, 16384, 128);
    return problem;
  }
  problem.n = draw(random, 256, 3072, 64);
  problem.k = draw(random, 1024, 7168, 64);
  problem.groups = draw(random, 8, 512, 8);
  problem.top_k = std::min(draw(random, 2, 10, 2), problem.groups / 4);
  return problem;
}

int64_t integer_at(const Json& line, std::string_view key) {
  const int64_t* const value = line[key].integer();
  if (value == nullptr) fail(Status::kBadFile, "{} has no integer '{}'", line.dump(), key);
  return *value;
}

double number_at(const Json& line, std::string_view key) {
  const std::optional<double> value = line[key].number();
  if (!value) fail(Status::kBadFile, "{} has no number '{}'", line.dump(), key);
  return *value;
}

const std::string& text_at(const Json& line, std::string_view key) {
  const std::string* const value = line[key].string();
  if (value == nullptr) fail(Status::kBadFile, "{} has no text '{}'", line.dump(), key);
  return *value;
}

template <class Enum, size_t kCount>
Enum named_at(const Json& line, std::string_view key, const std::array<Enum, kCount>& values) {
  if (const auto value = find_named(values, text_at(line, key))) return *value;
  fail(Status::kBadFile, "{} has an unknown '{}'", line.dump(), key);
}

Problem problem_in(const Json& line) {
  return {.op = named_at(line, "operation", std::array{Op::kGemm, Op::kMoe}),
          .format = named_at(line, "format", kWeightFormats),
          .m = integer_at(line, "m"),
          .n = integer_at(line, "n"),
          .k = integer_at(line, "k"),
          .groups = integer_at(line, "groups"),
          .top_k = integer_at(line, "top_k"),
          .input_quant = named_at(line, "activations", kInputQuants)};
}

Device device_in(const Json& line) {
  const Arch* const arch = find_arch(static_cast<int>(integer_at(line, "sm")));
  if (arch == nullptr) fail(Status::kBadFile, "{} has an unknown 'sm'", line.dump());
  Device device = nominal_device(*arch);
  device.name = text_at(line, "device");
  device.cores = static_cast<int>(integer_at(line, "sms"));
  device.clock_mhz = number_at(line, "clock_mhz");
  device.dram_bytes_per_us = number_at(line, "dram_bytes_per_us");
  device.l2_bytes = integer_at(line, "l2_bytes");
  device.rates = default_rates(device);
  return device;
}

}  // namespace

std::vector<Problem> seeded_problems(uint64_t seed, int64_t count) {
  // Larger layers would take most of the time, and teach nothing more.
  constexpr int64_t kMostExpertWeights = 1'000'000'000;
  Random random(seed);
  std::vector<Problem> problems;
  while (std::ssize(problems) < count) {
    const Problem problem = draw_problem(random, problems.size() % 2 == 0 ? Op::kGemm : Op::kMoe);
    if (problem.groups * problem.n * problem.k <= kMostExpertWeights) problems.push_back(problem);
  }
  return problems;
}

Json to_json(const Problem& problem) {
  return Json::Object{{"operation", name_of(problem.op)},
                      {"format", name_of(problem.format)},
                      {"activations", name_of(problem.input_quant)},
                      {"m", problem.m},
                      {"n", problem.n},
                      {"k", problem.k},
                      {"groups", problem.groups},
                      {"top_k", problem.top_k}};
}

Json to_json(const Device& device) {
  return Json::Object{{"device", device.name},
                      {"sm", device.arch->sm},
                      {"sms", device.cores},
                      {"clock_mhz", device.clock_mhz},
                      {"dram_bytes_per_us", device.dram_bytes_per_us},
                      {"l2_bytes", device.l2_bytes}};
}

Json to_json(const Sample& sample) {
  Json line = to_json(sample.problem);
  line.set("kernel", sample.kernel);
  line.set("tile_slots", sample.cut.tile_slots);
  line.set("cluster_ctas", sample.cut.cluster_ctas);
  line.set("us", std::round(100 * sample.us) / 100);
  return line;
}

std::vector<Problem> read_problems(std::istream& lines) {
  std::vector<Problem> problems;
  for (std::string line; std::getline(lines, line);) problems.push_back(problem_in(Json::parse(line, "a problem")));
  return problems;
}

Run read_run(const std::string& path) {
  std::ifstream lines(path);
  std::string text;
  if (!std::getline(lines, text)) fail(Status::kIo, "{} is missing or empty", path);
  Run run{.device = device_in(Json::parse(text, path))};
  while (std::getline(lines, text)) {
    const Json line = Json::parse(text, path);
    run.samples.push_back({.problem = problem_in(line),
                           .kernel = text_at(line, "kernel"),
                           .cut = {.tile_slots = static_cast<int32_t>(integer_at(line, "tile_slots")),
                                   .cluster_ctas = static_cast<int32_t>(integer_at(line, "cluster_ctas"))},
                           .us = number_at(line, "us")});
  }
  return run;
}

}  // namespace blockscale::fit
