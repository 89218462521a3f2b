// blockscale doctor: this build, this machine, and whether the two give right answers together.
#include "cli/commands/doctor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>

#if BLOCKSCALE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include "arch/cuda.h"
#include "arch/targets.h"
#include "base/error.h"
#include "cli/commands/device_choice.h"
#include "cli/commands/first_use_timing.h"
#include "cli/flags/cases.h"
#include "cli/flags/usage.h"
#include "harness/self_test.h"
#include "harness/this_build.h"
#include "kernels/calibration.h"
#include "kernels/registry.h"

namespace blockscale::cli {
namespace {

// "13.0", or empty if there is none.
struct CudaVersions {
  std::string runtime;
  std::string driver;  // The newest CUDA that it serves.
};

CudaVersions cuda_versions() {
#if BLOCKSCALE_HAS_CUDA
  const auto text = [](int version) {
    return version == 0 ? "" : fmt::format("{}.{}", version / 1000, version % 1000 / 10);
  };
  int driver = 0;
  cuda::check(cudaDriverGetVersion(&driver), "asking for the driver's version");
  return {text(CUDART_VERSION), text(driver)};
#else
  return {};
#endif
}

std::vector<std::string_view> names_of(EnumSet<Feature> features) {
  std::vector<std::string_view> names;
  features.for_each([&](Feature feature) { names.push_back(name_of(feature)); });
  return names;
}

template <class Strings>
Json as_array(const Strings& strings) {
  return Json::Array(strings.begin(), strings.end());
}

Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

// What `explain` takes when it is given no sizes.
Problem typical_problem(Operation operation, Format format) {
  ProblemFlags flags{.operations = {std::string(name_of(operation))}};
  if (operation != Operation::kRoute) flags.formats.emplace_back(name_of(format));
  return cases_of(flags, one_case_defaults()).front().problem;
}

// The table as this build serves it, with the Jetson that only PTX serves.
std::vector<const Arch*> listed_archs() {
  constexpr int kOrin = 87;
  std::vector<const Arch*> archs{serving_arch(kOrin)};
  for (const Arch& arch : kArchs) archs.push_back(serving_arch(arch.sm));
  std::ranges::sort(archs, {}, &Arch::sm);
  return archs;
}

// Each section returns its JSON, and says the same in words unless the JSON was asked for.
class Doctor {
 public:
  explicit Doctor(const DoctorOptions& options) : options_(options) {}

  ExitStatus run() {
    const std::vector<const Arch*> archs =
        options_.arch.empty() ? listed_archs() : std::vector{&arch_named(options_.arch)};
    Json report = describe_build();
    report.set("architectures", describe_archs(archs));
    report.set("cpu", examine("cpu", cpu_device()));
    report.set("gpus", examine_gpus());
    return finish(std::move(report));
  }

  ExitStatus only_first_use_tests() {
    const Device device = named_device(options_.prove);
    if (device.is_cpu()) misuse("--prove: {} is not cuda or cuda:I", options_.prove);
    if (options_.as_child) {
      unsetenv("BLOCKSCALE_BATCH_INVARIANT");  // It would refuse some kernels, and the records serve every process.
      return options_.kernels.empty() ? report_timing(device) : report_test_results(device, options_.kernels);
    }
    if (options_.kernels.empty()) {
      record_first_use_tests(device, options_.time_limit_seconds);
      time_at_first_use(device, options_.time_limit_seconds);
    }
    const FirstUseResults results = options_.kernels.empty()
                                        ? first_use_results(device)
                                        : run_first_use_tests(device, options_.time_limit_seconds, options_.kernels);
    return finish(Json::Object{
        {"name", device.name}, {"proofs", describe_first_use(device, results)}, {"timings", describe_timings(device)}});
  }

 private:
  ExitStatus finish(Json report) const {
    report.set("ok", healthy_);
    if (options_.json) print_json(report);
    if (healthy_) return kDone;
    fmt::print(stderr, "blockscale: a device failed its self-test\n");
    return kFailed;
  }

  template <class... Args>
  void say(fmt::format_string<Args...> text, Args&&... args) const {
    if (!options_.json) fmt::print(text, std::forward<Args>(args)...);
  }

  Json describe_build() const {
    const CudaVersions versions = cuda_versions();
    const std::vector<std::string> targets = built_targets();
    const std::string why_no_gpu = cuda::device_count() == 0 ? cuda::why_no_device() : "";
    say("blockscale {}, built for {}\n", BLOCKSCALE_VERSION, fmt::join(targets, ", "));
    if (!versions.runtime.empty()) say("CUDA runtime {}\n", versions.runtime);
    if (!versions.driver.empty()) say("NVIDIA driver for CUDA up to {}\n", versions.driver);
    if (!why_no_gpu.empty()) say("no GPU: {}\n", why_no_gpu);
    return Json::Object{{"version", BLOCKSCALE_VERSION},
                        {"targets", as_array(targets)},
                        {"cuda_runtime", or_null(versions.runtime)},
                        {"cuda_driver", or_null(versions.driver)},
                        {"why_no_gpu", or_null(why_no_gpu)}};
  }

  Json describe_archs(std::span<const Arch* const> archs) const {
    Json::Array rows;
    say("\n{:<7} {:<22} {:<7} {:<14} evidence\n", "arch", "devices", "target", "in this build");
    for (const Arch* const listed : archs) {
      const Arch& arch = *listed;
      say("sm_{:<4} {:<22} {:<7} {:<14} {}\n", arch.sm, arch.devices, arch.target, is_built(arch) ? "yes" : "no",
          label(arch.evidence));
      Json row = Json::Object{{"arch", arch.sm},
                              {"devices", arch.devices},
                              {"target", arch.target},
                              {"built", is_built(arch)},
                              {"evidence", label(arch.evidence)},
                              {"smem_bytes", arch.smem_per_block},
                              {"features", as_array(names_of(arch.features))}};
      if (!options_.arch.empty()) {
        say("  has {}; {} bytes of shared memory per block\n", fmt::join(names_of(arch.features), ", "),
            arch.smem_per_block);
        describe_choices(nominal_device(arch), row);
      }
      rows.push_back(std::move(row));
    }
    if (options_.arch.empty() && has_target(gpu_targets(), kPtxTarget)) say("Later GPUs run target {}.\n", kPtxTarget);
    return rows;
  }

  // Adds the kernel that each operation would run in each format, or the reason why there is no code.
  void describe_choices(const Device& device, Json& report) const {
    const std::string no_code = why_no_code(device);
    Json::Object operations;
    bool any_portable = false;
    for (const Operation operation : kOperations) {
      Json::Object choices;
      std::vector<std::string> names;
      for (const Format format : kFormats) {
        const Kernel* const kernel = select(typical_problem(operation, format), device).selected;
        choices.emplace_back(name_of(format), kernel != nullptr ? Json(kernel->name) : Json());
        const bool portable = kernel != nullptr && is_portable(*kernel);
        names.push_back(fmt::format("{}{}", kernel != nullptr ? kernel->name : "none", portable ? "*" : ""));
        any_portable = any_portable || portable;
      }
      if (no_code.empty()) {
        if (operations.empty())
          say_choices("", kFormats | std::views::transform([](Format format) { return name_of(format); }));
        say_choices(name_of(operation), names);
      }
      if (operation == Operation::kMoe) report.set("kernels", choices);
      operations.emplace_back(name_of(operation), std::move(choices));
    }
    if (any_portable) say("  * A portable kernel, not one written for sm_{}.\n", device.arch->sm);
    const std::string ptx = device.is_cpu() ? "" : why_ptx(*device.arch);
    if (!ptx.empty() && no_code.empty()) say("  They run from PTX, since {}.\n", ptx);
    say("  {}\n", no_code.empty() ? "blockscale explain says why the other kernels are not chosen." : no_code);
    report.set("operations", std::move(operations));
    report.set("why_ptx", or_null(ptx));
    report.set("why_no_code", or_null(no_code));
  }

  template <class Names>
  void say_choices(std::string_view heading, const Names& names) const {
    const std::string line = fmt::format("{:<18} {:<21}", heading, fmt::join(names, " "));
    say("  {}\n", printable(line.substr(0, line.find_last_not_of(' ') + 1)));
  }

  Json examine_gpus() {
    Json::Array rows;
    for (int ordinal = 0; ordinal < cuda::device_count(); ++ordinal) {
      const std::string id = fmt::format("cuda:{}", ordinal);
      try {
        rows.push_back(examine(id, cuda_device(ordinal)));
      } catch (const Error& error) {
        say("\n{}\n", id);
        rows.emplace_back(Json::Object{{"device", id}, {"self_test", describe_test({.failures = {error.what()}})}});
      }
    }
    return rows;
  }

  Json examine(const std::string& id, const Device& device) {
    if (device.is_cpu()) {
      say("\n{}: {}; threads: {}\n", id, device.name, device.cores);
    } else {
      say("\n{}: {}; sm_{} ({}), {} SMs\n", id, device.name, device.arch->sm, label(device.arch->evidence),
          device.cores);
    }
    if (!device.features.empty()) say("  has {}\n", fmt::join(names_of(device.features), ", "));
    Json report = Json::Object{{"device", id},
                               {"name", device.name},
                               {"arch", device.is_cpu() ? Json() : Json(device.arch->sm)},
                               {"cores", device.cores},
                               {"features", as_array(names_of(device.features))}};
    if (!device.is_cpu()) {
      const bool has_tests = !first_use_kernels(device).empty();
      if (has_tests) run_first_use_tests(device, options_.time_limit_seconds);
      const bool is_first_of_kind = timed_kinds_.insert(first_use_identity(device)).second;
      (is_first_of_kind ? time_again : time_at_first_use)(device, options_.time_limit_seconds);
      if (has_tests) report.set("proofs", describe_first_use(device, first_use_results(device)));
      report.set("timings", describe_timings(device));
    }
    describe_choices(device, report);
    report.set("self_test", describe_test(self_test(device)));
    return report;
  }

  Json describe_first_use(const Device& device, const FirstUseResults& results) {
    Json::Array passed;
    Json::Object failed;
    for (const auto& [name, failure] : results) {
      failure.empty() ? void(passed.emplace_back(name)) : void(failed.emplace_back(name, failure));
      if (!failure.empty()) say("  FAILED: {}: {}\n", name, failure);
    }
    healthy_ = healthy_ && failed.empty();
    const std::string record = first_use_record_path(device).string();
    say("  first-use test: {} passed, {} failed and will not be used\n", passed.size(), failed.size());
    say("  driver {}\n  kernels {}\n  record {}\n", printable(cuda::driver_identity()), kernel_fingerprint(),
        printable(record));
    return Json::Object{{"passed", passed},
                        {"failed", failed},
                        {"driver", cuda::driver_identity()},
                        {"fingerprint", kernel_fingerprint()},
                        {"record", or_null(record)}};
  }

  Json describe_timings(const Device& device) const {
    const Json& record = recorded_timings(device);
    if (record.is_null()) return {};
    const std::string* const stopped = record["stopped"].string();
    const Json::Array* const times = record["times"].array();
    say("  timed {} calls{}{}\n", times != nullptr ? times->size() : 0, stopped != nullptr ? ", until " : "",
        printable(stopped != nullptr ? *stopped : ""));
    if (const Json::Object* const rates = record["floors"]["tflops"].object()) {
      say("  reads {:.0f} GB/s", record["floors"]["dram_gb_per_s"].number().value_or(0));
      for (const auto& [name, rate] : *rates) say("; {} {:.0f} TFLOP/s", printable(name), rate.number().value_or(0));
      say("\n");
    }
    return record;
  }

  Json describe_test(const SelfTest& test) {
    healthy_ = healthy_ && test.failures.empty();
    say("  self-test: {} passed, {} failed\n", test.passed, test.failures.size());
    for (const std::string& failure : test.failures) say("  FAILED: {}\n", failure);
    return Json::Object{{"passed", test.passed}, {"failures", as_array(test.failures)}};
  }

  const DoctorOptions& options_;
  std::set<std::string> timed_kinds_;  // GPUs of one kind share a record.
  bool healthy_ = true;
};

}  // namespace

ExitStatus doctor(const DoctorOptions& options) {
  return options.prove.empty() ? Doctor(options).run() : Doctor(options).only_first_use_tests();
}

}  // namespace blockscale::cli
