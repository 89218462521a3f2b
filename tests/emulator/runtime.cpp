// As much of the CUDA runtime as blockscale and its tests call, over the emulated GPU. All work is done at once, and
// only one thread may call it. BLOCKSCALE_EMULATED_SM chooses the architecture, and BLOCKSCALE_EMULATED_PTX another
// folder of kernels. BLOCKSCALE_EMULATED_COVERAGE names a file that learns which instructions have not run.
// BLOCKSCALE_EMULATED_CLUSTER is the most CTAs in a cluster.
//
// Events need BLOCKSCALE_EMULATED_CLOCK. A kernel's time then follows from its count of instructions, and graphs and
// probes only take their time. At 2, the GPU is shared, and every other graph takes twice as long.
#include <cuda_runtime_api.h>
#include <fmt/ranges.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <optional>
#include <utility>

#include "arch/targets.h"
#include "emulator/machine.h"

using namespace blockscale;
using namespace blockscale::emulator;

namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;

struct Function {
  std::string name;
  std::optional<Program> program;
  size_t most_dynamic_bytes = 0;
  bool large_clusters = false;
  double last_us = 10;
};

using Recording = std::vector<std::function<cudaError_t()>>;

struct State {
  std::map<const void*, Function> functions;
  std::map<cudaStream_t, Recording> captures;
  double clock_us = 0;
  int timed_graphs = 0;
};

State& state() {
  static State state;
  return state;
}

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

int clock_mode() { return setting("BLOCKSCALE_EMULATED_CLOCK", 0); }

int sm() { return setting("BLOCKSCALE_EMULATED_SM", kSm90.sm); }

const Arch& arch() { return *similar_arch(std::max(sm(), kArchs.front().sm)); }

// The driver's choice of code, made apart from the library's so that the two can disagree.
std::filesystem::path code_folder() {
  if (const char* const other = std::getenv("BLOCKSCALE_EMULATED_PTX")) return other;
  const bool own = find_arch(sm()) != nullptr && has_target(BLOCKSCALE_TARGETS, arch().target) &&
                   setting("CUDA_FORCE_PTX_JIT", 0) == 0;
  return std::filesystem::path(BLOCKSCALE_PTX_DIR) / (own ? arch().target : "80");
}

// The architecture that the code was compiled for, such as 90.
int virtual_arch() {
  static const int version = [] {
    constexpr std::string_view kDirective = ".target sm_";
    for (const auto& entry : std::filesystem::directory_iterator(code_folder())) {
      std::ifstream file(entry.path());
      for (std::string line; std::getline(file, line);) {
        if (line.starts_with(kDirective)) return std::stoi(line.substr(kDirective.size()));
      }
    }
    return 0;
  }();
  return version;
}

int most_cluster_ctas(const Function& function) {
  if (!arch().features.contains(Feature::kClusters)) return 1;
  return std::min(function.large_clusters ? 16 : 8, setting("BLOCKSCALE_EMULATED_CLUSTER", 16));
}

cudaError_t enqueue(cudaStream_t stream, const std::function<cudaError_t()>& work) {
  if (!state().captures.contains(stream)) return work();
  state().captures[stream].push_back(work);
  return cudaSuccess;
}

cudaError_t report(const Function& function, const std::function<void()>& work) {
  try {
    work();
    return cudaSuccess;
  } catch (const Fault& fault) {
    std::fprintf(stderr, "%s: %s\n", function.name.c_str(), fault.what());
    return cudaErrorLaunchFailure;
  }
}

// Appends a line: the kernel's name, then the opcode of each instruction that no launch so far has reached.
void record_coverage(const Program& program) {
  const char* const path = std::getenv("BLOCKSCALE_EMULATED_COVERAGE");
  if (path == nullptr) return;
  std::ofstream file(path, std::ios::app);
  file << program.name;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.action && !instruction.reached) file << fmt::format(" {}", fmt::join(instruction.words, "."));
  }
  file << '\n';
}

bool fits(const Launch& launch, const Function& function) {
  const size_t bytes = launch.program->dynamic_shared_start - kFirstSharedByte + launch.dynamic_shared_bytes;
  return launch.blocks > 0 && launch.threads > 0 && launch.threads <= launch.program->most_threads &&
         std::cmp_less_equal(launch.cluster_blocks, most_cluster_ctas(function)) &&
         launch.blocks % launch.cluster_blocks == 0 && std::cmp_less_equal(bytes, arch().smem_per_block) &&
         (bytes <= kDefaultSharedBytes || launch.dynamic_shared_bytes <= function.most_dynamic_bytes);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
void __cudaRegisterFunction(void** /*handle*/, const char* host_function, char* /*device_function*/, const char* name) {
  state().functions[host_function].name = name;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* host_function, void** arguments) {
  Function& function = state().functions.at(host_function);
  if (!function.program) {
    if (const cudaError_t code =
            report(function, [&] { function.program = load_program(code_folder(), function.name); }))
      return code;
  }
  Launch launch{&*function.program, config->gridDim.x, config->blockDim.x, 1, config->dynamicSmemBytes};
  for (const cudaLaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id == cudaLaunchAttributeClusterDimension) launch.cluster_blocks = attribute.val.clusterDim.x;
    // A real GPU would let such a kernel race with the one before it.
    if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization &&
        attribute.val.programmaticStreamSerializationAllowed != 0 && virtual_arch() < kSm90.sm) {
      return report(function, [] { throw Fault("it may start early, but was compiled without its wait"); });
    }
  }
  if (!fits(launch, function)) return cudaErrorInvalidConfiguration;
  for (const auto& [offset, bytes] : launch.program->parameters) {
    launch.parameters.resize(offset + bytes);
    std::memcpy(&launch.parameters[offset], *arguments++, bytes);
  }
  if (clock_mode() != 0 &&
      (state().captures.contains(config->stream) || function.name.find("probe") != std::string::npos))
    return enqueue(config->stream, [us = function.last_us] { return state().clock_us += us, cudaSuccess; });
  return enqueue(config->stream, [launch, &function] {
    return report(function, [&] {
      function.last_us = 2 + 1e-3 * static_cast<double>(run(launch));
      record_coverage(*launch.program);
    });
  });
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* kernel, const void* host_function) {
  return *kernel = static_cast<cudaFunction_t>(const_cast<void*>(host_function)), cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* host_function, cudaFuncAttribute attribute, int value) {
  Function& function = state().functions.at(host_function);
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) function.large_clusters = value != 0;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  function.most_dynamic_bytes = value;
  return value <= arch().smem_per_block ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*host_function*/) {
  return *attributes = {.ptxVersion = virtual_arch()}, cudaSuccess;
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* ctas, const void* host_function,
                                                 const cudaLaunchConfig_t* /*config*/) {
  return *ctas = most_cluster_ctas(state().functions.at(host_function)), cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int ordinal) { return ordinal == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t code) { return code == cudaErrorLaunchFailure ? "a fault" : "a refusal"; }
const char* cudaGetErrorString(cudaError_t /*code*/) { return "of the emulator"; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* chip, int /*ordinal*/) {
  *chip = {.name = "an emulated GPU",
           .major = sm() / 10,
           .minor = sm() % 10,
           .multiProcessorCount = setting("BLOCKSCALE_EMULATED_SMS", 4)};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*ordinal*/) {
  const bool tells_memory = arch().sm != 110;  // Thor's driver reports zeros.
  const std::map<cudaDeviceAttr, int> values{{cudaDevAttrClockRate, 1'000'000},
                                             {cudaDevAttrMemoryClockRate, tells_memory ? 1'000'000 : 0},
                                             {cudaDevAttrGlobalMemoryBusWidth, tells_memory ? 256 : 0},
                                             {cudaDevAttrL2CacheSize, 1 << 20}};
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  *data = global_memory().allocate(bytes);
  return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}
cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* bytes) { return *free_bytes = *bytes = 1 << 30, cudaSuccess; }
cudaError_t cudaFree(void* data) { return global_memory().release(data), cudaSuccess; }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  return std::memmove(to, from, bytes), cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return enqueue(stream, [=] { return cudaMemcpy(to, from, bytes, kind); });
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { return std::memset(to, value, bytes), cudaSuccess; });
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const bool ours = global_memory().holds(reinterpret_cast<uintptr_t>(data), 0);
  *attributes = {.type = ours ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaMalloc(reinterpret_cast<void**>(stream), 1);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaFree(stream); }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return enqueue(stream, [=] { return function(data), cudaSuccess; });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return state().captures[stream].clear(), cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = state().captures.contains(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(new Recording(state().captures.extract(stream).mapped()));
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Recording(*reinterpret_cast<Recording*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t /*stream*/) {
  const double start_us = state().clock_us;
  for (const auto& work : *reinterpret_cast<Recording*>(executable)) {
    if (const cudaError_t code = work()) return code;
  }
  if (clock_mode() == 2 && ++state().timed_graphs % 2 == 0) state().clock_us += state().clock_us - start_us;
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete reinterpret_cast<Recording*>(graph), cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return delete reinterpret_cast<Recording*>(graph), cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  if (clock_mode() == 0) return cudaErrorNotSupported;
  return *event = reinterpret_cast<cudaEvent_t>(new double), cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t /*stream*/) {
  return *reinterpret_cast<double*>(event) = state().clock_us, cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = static_cast<float>((*reinterpret_cast<double*>(end) - *reinterpret_cast<double*>(start)) / 1e3);
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete reinterpret_cast<double*>(event), cudaSuccess; }

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
