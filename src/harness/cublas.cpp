// The few declarations are repeated here, since a toolkit that holds only the compiler has no cublas_api.h.
#include "harness/cublas.h"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "base/error.h"

namespace blockscale {
namespace {

constexpr int kPlain = 0;                               // CUBLAS_OP_N
constexpr int kTransposed = 1;                          // CUBLAS_OP_T
constexpr int kSumInF32 = 68;                           // CUBLAS_COMPUTE_32F
constexpr int kOwnChoice = -1;                          // CUBLAS_GEMM_DEFAULT
constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;  // What its manual recommends from Hopper on.

// cudaDataType
int type_code(DType dtype) {
  if (dtype == DType::kF32) return 0;
  return dtype == DType::kF16 ? 2 : 14;
}

// It is never closed: it keeps threads and exit handlers.
void* open_library() {
  std::vector<std::string> folders{""};  // The loader's own search, LD_LIBRARY_PATH included.
  const char* const home = std::getenv("CUDA_HOME");
  for (const char* folder : {"/lib64/", "/lib/"})
    folders.push_back(std::string(home != nullptr ? home : "/usr/local/cuda") + folder);
  for (const std::string& folder : folders) {
    for (const char* name : {"libcublas.so.13", "libcublas.so.12"}) {
      if (void* const library = dlopen((folder + name).c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    }
  }
  fail(Status::kUnsupported, "libcublas.so.13 or .12 could not be loaded; add its folder to LD_LIBRARY_PATH");
}

}  // namespace

struct Cublas::Library {
  template <class Function>
  Function* find(const char* name) const {
    void* const symbol = dlsym(file, name);
    if (symbol == nullptr) fail(Status::kUnsupported, "this cuBLAS has no {}", name);
    return reinterpret_cast<Function*>(symbol);
  }

  // Every function returns a cublasStatus_t.
  template <class... Args>
  void call(const char* name, Args... args) const {
    if (const int status = find<int(Args...)>(name)(args...)) {
      fail(Status::kUnsupported, "{} failed: {}", name, find<const char*(int)>("cublasGetStatusName")(status));
    }
  }

  void* file = open_library();
};

Cublas::Cublas(const Device& device) : library_(std::make_unique<Library>()), workspace_(device, kWorkspaceBytes) {
  destroy_ = library_->find<int(void*)>("cublasDestroy_v2");
  library_->call("cublasCreate_v2", &handle_);
}

Cublas::~Cublas() { destroy_(handle_); }

std::string Cublas::version() const {
  int version = 0;
  library_->call("cublasGetVersion_v2", handle_, &version);
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

void Cublas::gemm(const CublasGemm& call, void* stream) {
  // Setting the stream drops the workspace, and without one cuBLAS would allocate inside the captured graph.
  library_->call("cublasSetStream_v2", handle_, stream);
  library_->call("cublasSetWorkspace_v2", handle_, static_cast<void*>(workspace_.data()), size_t{kWorkspaceBytes});
  // It works in columns, where our output is the [n, m] matrix B * A^T.
  const auto m = static_cast<int>(call.size.m);
  const auto n = static_cast<int>(call.size.n);
  const auto k = static_cast<int>(call.size.k);
  const int in = type_code(call.operands);
  const int out = type_code(call.dtype);
  if (call.batch == 1) {
    library_->call("cublasGemmEx", handle_, kTransposed, kPlain, n, m, k, &call.alpha, call.b, in, k, call.a, in, k,
                   &call.beta, call.output, out, n, kSumInF32, kOwnChoice);
  } else {
    library_->call("cublasGemmStridedBatchedEx", handle_, kTransposed, kPlain, n, m, k, &call.alpha, call.b, in, k,
                   call.b_step, call.a, in, k, call.a_step, &call.beta, call.output, out, n, call.output_step,
                   static_cast<int>(call.batch), kSumInF32, kOwnChoice);
  }
}

}  // namespace blockscale
