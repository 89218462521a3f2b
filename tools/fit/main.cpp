#include <CLI/CLI.hpp>
#include <fstream>
#include <iostream>
#include <iterator>

#include "base/error.h"
#include "fit/fit.h"
#include "fit/measure.h"

namespace blockscale::fit {
namespace {

struct Options {
  uint64_t seed = 1;
  int64_t count = 400;
  std::string prefix = "sm90_";
  int other_cuts = 0;
  std::vector<std::string> paths;
  std::string header;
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

int run(int argc, char** argv) {
  Options options;
  CLI::App app("Fits the cost models of Hopper's kernels.");
  app.require_subcommand(1)->option_defaults()->always_capture_default();

  CLI::App* const problems = app.add_subcommand("problems", "Print seeded problems, a line of JSON for each.");
  problems->add_option("--seed", options.seed);
  problems->add_option("--count", options.count)->check(CLI::PositiveNumber);
  problems->callback([&] {
    for (const Problem& problem : seeded_problems(options.seed, options.count))
      fmt::print("{}\n", to_json(problem).dump());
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
