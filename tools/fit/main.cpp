#include <CLI/CLI.hpp>
#include <fstream>
#include <iostream>
#include <iterator>

#include "base/error.h"
#include "fit/fit.h"
#include "fit/measure.h"
#include "harness/calibrating.h"

namespace blockscale::fit {
namespace {

struct Options {
  uint64_t seed = 1;
  int64_t count = 400;
  std::string prefix = "sm90_";
  int other_cuts = 0;
  std::vector<std::string> paths;
  std::string header;
  bool of_first_use = false;
  double wrong_by = 1;
};

void print_regret(const Run& run, const sm90::Costs& costs) {
  const Regret regret = regret_of(run, costs);
  const Json line = Json::Object{
      {"device", run.device.name}, {"problems", regret.problems},      {"mean", regret.mean},
      {"worst", regret.worst},     {"chosen", to_json(regret.chosen)}, {"fastest", to_json(regret.fastest)}};
  fmt::print("{}\n", line.dump());
}

void fit(const Options& options) {
  std::vector<Run> runs;
  std::ranges::transform(options.paths, std::back_inserter(runs), read_run);
  const sm90::Costs costs = fitted_costs(runs);
  std::ifstream before(options.header);
  const std::string text = with_values({std::istreambuf_iterator(before), {}}, costs);
  if (!(std::ofstream(options.header) << text << std::flush)) fail(Status::kIo, "cannot write {}", options.header);
  for (const Run& run : runs) print_regret(run, costs);
}

// The SMs are taken to be that much faster than they are, and DRAM and launches that much slower.
void calibrate(const Options& options) {
  Run timed = read_run(options.paths[0]);
  Run checked = read_run(options.paths[1]);
  CostRates& rates = timed.device.rates;
  rates.sm_cycles_per_us *= options.wrong_by;
  rates.dram_bytes_per_us /= options.wrong_by;
  rates.launch_us *= options.wrong_by;
  checked.device.rates = rates;
  print_regret(checked, {});
  const Calibration calibration = calibration_from(timed);
  checked.device.tuning.calibration = &calibration;
  print_regret(checked, {});
}

std::vector<Problem> problems_for(const Options& options) {
  if (!options.of_first_use) return seeded_problems(options.seed, options.count);
  std::vector<Problem> problems;
  for (const std::vector<Problem>& contest : calibration_problems(cuda_device(0)))
    problems.insert(problems.end(), contest.begin(), contest.end());
  return problems;
}

int run(int argc, char** argv) {
  Options options;
  CLI::App app("Fits the cost models of Hopper's kernels.");
  app.require_subcommand(1)->option_defaults()->always_capture_default();

  CLI::App* const problems = app.add_subcommand("problems", "Print seeded problems, a line of JSON for each.");
  problems->add_option("--seed", options.seed);
  problems->add_option("--count", options.count)->check(CLI::PositiveNumber);
  problems->add_flag("--of-first-use", options.of_first_use,
                     "Print instead those that this GPU's first use would time.");
  problems->callback([&] {
    for (const Problem& problem : problems_for(options)) fmt::print("{}\n", to_json(problem).dump());
  });

  CLI::App* const timing =
      app.add_subcommand("measure", "Time the kernels on the problems of standard input, and print the run.");
  timing->add_option("--prefix", options.prefix, "Of the kernels' names.");
  timing->add_option("--other-cuts", options.other_cuts,
                     "How many cuts of a dense GEMM to time beside each kernel's own.");
  timing->callback([&] { measure(read_problems(std::cin), options.prefix, options.other_cuts); });

  CLI::App* const fitting = app.add_subcommand("fit", "Fit the constants to runs, and rewrite them in their header.");
  fitting->add_option("runs", options.paths)->required();
  fitting->add_option("--header", options.header, "src/kernels/sm90/costs.h")->required()->check(CLI::ExistingFile);
  fitting->callback([&] { fit(options); });

  CLI::App* const checking =
      app.add_subcommand("check", "Say how much slower this build's choices are than the best of each run.");
  checking->add_option("runs", options.paths)->required();
  checking->callback([&] {
    for (const std::string& path : options.paths) print_regret(read_run(path), {});
  });

  CLI::App* const calibrating = app.add_subcommand(
      "calibrate",
      "Check the choices on the second run, before and after each kernel's rates are fitted to the first.");
  calibrating->add_option("runs", options.paths)->required()->expected(2);
  calibrating->add_option("--wrong-by", options.wrong_by, "Start from rates that are off by this factor.")
      ->check(CLI::PositiveNumber);
  calibrating->callback([&] { calibrate(options); });

  CLI11_PARSE(app, argc, argv);
  return 0;
}

}  // namespace
}  // namespace blockscale::fit

int main(int argc, char** argv) {
  try {
    return blockscale::fit::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "blockscale_fit: %s\n", error.what());
    return 1;
  }
}
