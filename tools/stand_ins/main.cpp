// Prints a line of JSON for each case and kernel: how busy it keeps a Blackwell's MMA slot, and its share of DRAM.
#include <CLI/CLI.hpp>
#include <iostream>

#include "base/error.h"
#include "base/json.h"
#include "base/names.h"
#include "harness/floors.h"
#include "kernels/registry.h"
#include "stand_ins/spans.h"

namespace blockscale::stand_ins {
namespace {

// One SM's rates, for each cycle. The GPUs are a B200 and an RTX PRO 6000.
struct PlayedSm {
  int sm;
  double bf16_flops;
  double dram_bytes;
};

constexpr std::array<PlayedSm, 2> kPlayed{{{100, 8192, 25}, {120, 1024, 4}}};

struct Options {
  int sm = 100;
  int sms = 0;
  std::string also;
};

template <class Enum, size_t kCount>
Enum named(const std::string& name, const std::array<Enum, kCount>& values) {
  if (const auto value = find_named(values, name)) return *value;
  fail(Status::kInvalidArgument, "'{}' is no format, and no mode of activations", name);
}

// "matmul FORMAT FORMAT M N K", "gemm FORMAT ACTIVATIONS M N K" or "moe MODEL ACTIVATIONS TOKENS".
Case case_of(const std::string& line) {
  std::istringstream words(line);
  std::string operation;
  std::string first;
  std::string second;
  Case point;
  words >> operation >> first >> second >> point.size.m;
  if (operation != "moe") words >> point.size.n >> point.size.k;
  if (!words) fail(Status::kInvalidArgument, "'{}' is no case", line);
  if (operation == "matmul") {
    point.operation = Operation::kBlockScaledGemm;
    point.a_format = named(first, kWeightFormats);
    point.problem.format = named(second, kWeightFormats);
  } else if (operation == "gemm") {
    point.problem.format = named(first, kWeightFormats);
    point.problem.input_quant = named(second, kInputQuants);
  } else {
    point.operation = Operation::kMoe;
    point.model = find_preset(first);
    point.problem.input_quant = named(second, kInputQuants);
  }
  point.derive_problem();
  return point;
}

// Hopper, with that many of its SMs, under a Blackwell's name.
Device playing(const PlayedSm& played, int sms) {
  Device device = cuda_device(0);
  if (device.arch->sm != kSm90.sm) fail(Status::kUnsupported, "the stand-ins need an H100 or H200");
  device.arch = find_arch(played.sm);
  device.features = device.arch->features;
  device.cores = std::min(sms, device.cores);
  return device;
}

// The back end's kernel that a typical chip would choose if it had that many SMs, and then those whose names hold
// `also`.
std::vector<const Kernel*> kernels_for(const Problem& problem, int sms, const Options& options) {
  Device typical = nominal_device(*find_arch(options.sm));
  typical.rates.dram_bytes_per_us *= static_cast<double>(sms) / typical.cores;
  typical.cores = sms;
  std::vector<const Kernel*> kernels = supported_kernels(problem, typical);
  std::erase_if(kernels, [&](const Kernel* one) { return !one->name.starts_with(fmt::format("sm{}_", options.sm)); });
  if (kernels.empty()) fail(Status::kUnsupported, "sm{} has no kernel for a case", options.sm);
  const Kernel* const chosen = &fastest(kernels, problem, typical);
  std::erase_if(kernels, [&](const Kernel* one) {
    return one == chosen || options.also.empty() || one->name.find(options.also) == std::string_view::npos;
  });
  kernels.insert(kernels.begin(), chosen);
  return kernels;
}

double flops_per_cycle(const PlayedSm& played, const Kernel& kernel) {
  const std::string_view operands = kernel.probe != nullptr ? kernel.probe->operands : "bf16";
  return played.bf16_flops * (operands == "bf16" ? 1 : operands == "mxfp8" ? 2 : 4);
}

// The launches of the kernel in one call.
int products_of(const Case& point, const Kernel& kernel, const Device& device) {
  if (point.operation != Operation::kMoe) return 1;
  const Problem& layer = point.problem;
  const MoePlan plan(device, point.model.desc.with_input(layer.dtype, layer.input_quant), kernel.name);
  if (plan.workspace_bytes(layer.m) < plan.unchunked_workspace_bytes(layer.m))
    fail(Status::kUnsupported, "{} would run {} tokens in chunks", point.model.name, layer.m);
  return 2;
}

void measure(const Options& options) {
  const PlayedSm& played = *std::ranges::find(kPlayed, options.sm, &PlayedSm::sm);
  const Device& hopper = cuda_device(0);
  const std::unique_ptr<Timer> timer = make_timer(hopper);
  // With this many SMs, each has the played one's share of DRAM, or more if there are too few for that.
  const double dram_bytes_per_cycle = Floors({hopper, *timer, {}}).bytes_per_us() / hopper.clock_mhz;
  const int fair_sms = static_cast<int>(dram_bytes_per_cycle / played.dram_bytes) / 2 * 2;
  const RunSettings settings{playing(played, options.sms > 0 ? options.sms : fair_sms), *timer,
                             Repeats{.least_calls = SpanLog::kKept}};
  for (std::string line; std::getline(std::cin, line);) {
    const Case point = case_of(line);
    const std::unique_ptr<Workload> workload = make_workload(point, settings);
    const Cost cost = workload->cost();
    for (const Kernel* kernel : kernels_for(point.problem, settings.device.cores, options)) {
      clear_spans();
      const Timing timing = workload->measure(*kernel).timing;
      const double cycles = mean_span() * products_of(point, *kernel, settings.device);
      const double sm_cycles = cycles * settings.device.cores;
      fmt::print("{}\n",
                 Json(Json::Object{{"case", line},
                                   {"kernel", kernel->name},
                                   {"sms", settings.device.cores},
                                   {"us", timing.median_us},
                                   {"cycles", cycles},
                                   {"mma_share", cost.flops / flops_per_cycle(played, *kernel) / sm_cycles},
                                   {"dram_share", static_cast<double>(cost.bytes) / played.dram_bytes / sm_cycles}})
                     .dump());
      std::fflush(stdout);
    }
  }
}

int run(int argc, char** argv) {
  Options options;
  CLI::App app("Times Blackwell's kernels on Hopper, with stand-ins for their MMAs. It reads a case from each line.");
  app.add_option("--sm", options.sm, "The architecture to play.")->check(CLI::IsMember({100, 120}));
  app.add_option("--sms", options.sms, "How many SMs to use; by default as many as DRAM can give their share.")
      ->check(CLI::Range(2, SpanLog::kMostCtas));
  app.add_option("--also", options.also, "Beside the chosen kernel, time those with this in their names.");
  CLI11_PARSE(app, argc, argv);
  measure(options);
  return 0;
}

}  // namespace
}  // namespace blockscale::stand_ins

int main(int argc, char** argv) {
  try {
    return blockscale::stand_ins::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "blockscale_stand_ins: %s\n", error.what());
    return 1;
  }
}
