// blockscale doctor: this build, this machine, and whether the two give right answers together.
#include "cli/doctor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#if BLOCKSCALE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include "arch/cuda.h"
#include "base/error.h"
#include "cli/models.h"
#include "cli/self_test.h"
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

std::vector<std::string> built_targets() {
  std::vector<std::string> targets;
  for (const KernelFile& file : kernel_files()) {
    std::istringstream words{std::string(file.built_targets)};
    for (std::string target; words >> target;) {
      if (std::ranges::find(targets, target) == targets.end()) targets.push_back(target);
    }
  }
  return targets;
}

bool is_built(const Arch& arch) { return std::ranges::count(built_targets(), arch.target) > 0; }

std::string_view label(Evidence evidence) {
  switch (evidence) {
    case Evidence::kRunOnHardware: return "run on hardware";
    case Evidence::kRunAsShadowBuild: return "run as a shadow build";
    case Evidence::kCompiledOnly: return "compiled only";
  }
  return "unknown";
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

// Each section returns its JSON, and says the same in words unless the JSON was asked for.
class Doctor {
 public:
  explicit Doctor(const DoctorOptions& options) : options_(options) {}

  ExitStatus run() {
    std::span<const Arch> archs = kArchs;
    if (options_.arch) archs = {find_arch(*options_.arch), 1};
    Json report = describe_build();
    report.set("architectures", describe_archs(archs));
    report.set("cpu", examine("cpu", cpu_device()));
    report.set("gpus", examine_gpus());
    report.set("ok", healthy_);
    if (options_.json) print_json(report);
    if (healthy_) return kDone;
    fmt::print(stderr, "blockscale: a device failed its self-test\n");
    return kFailed;
  }

 private:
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

  Json describe_archs(std::span<const Arch> archs) const {
    Json::Array rows;
    say("\n{:<7} {:<22} {:<7} {:<14} evidence\n", "arch", "devices", "target", "in this build");
    for (const Arch& arch : archs) {
      say("sm_{:<4} {:<22} {:<7} {:<14} {}\n", arch.sm, arch.devices, arch.target, is_built(arch) ? "yes" : "no",
          label(arch.evidence));
      Json row = Json::Object{{"arch", arch.sm},
                              {"devices", arch.devices},
                              {"target", arch.target},
                              {"built", is_built(arch)},
                              {"evidence", label(arch.evidence)},
                              {"smem_bytes", arch.smem_per_block},
                              {"features", as_array(names_of(arch.features))}};
      if (options_.arch) {
        say("  has {}; {} bytes of shared memory per block\n", fmt::join(names_of(arch.features), ", "),
            arch.smem_per_block);
        row.set("kernels", describe_choices(nominal_device(arch)));
      }
      rows.push_back(std::move(row));
    }
    return rows;
  }

  // The kernel that each format's MoE layer would run.
  Json describe_choices(const Device& device) const {
    constexpr int64_t kTokens = 16;
    Json::Object choices;
    for (const Format format : kFormats) {
      Model model = find_model("gpt-oss-20b");
      model.format = format;
      const Kernel* const kernel = select(model.problem(DType::kBf16, kTokens), device).selected;
      say("  {:<11} {}\n", name_of(format), kernel != nullptr ? kernel->name : "no kernel in this build");
      choices.emplace_back(name_of(format), kernel != nullptr ? Json(kernel->name) : Json());
    }
    return choices;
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
    return Json::Object{{"device", id},
                        {"name", device.name},
                        {"arch", device.is_cpu() ? Json() : Json(device.arch->sm)},
                        {"cores", device.cores},
                        {"features", as_array(names_of(device.features))},
                        {"kernels", describe_choices(device)},
                        {"self_test", describe_test(self_test(device))}};
  }

  Json describe_test(const SelfTest& test) {
    healthy_ = healthy_ && test.failures.empty();
    say("  self-test: {} passed, {} failed\n", test.passed, test.failures.size());
    for (const std::string& failure : test.failures) say("  FAILED: {}\n", failure);
    return Json::Object{{"passed", test.passed}, {"failures", as_array(test.failures)}};
  }

  const DoctorOptions& options_;
  bool healthy_ = true;
};

}  // namespace

ExitStatus doctor(const DoctorOptions& options) { return Doctor(options).run(); }

}  // namespace blockscale::cli
