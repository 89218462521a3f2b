// cuda.h, cluster_limit.h and tma/driver.h for a CPU-only build.
#include "arch/cluster_limit.h"
#include "arch/cuda.h"
#include "arch/device.h"
#include "arch/tma/driver.h"
#include "base/error.h"

namespace blockscale::cuda {
namespace {

[[noreturn]] void refuse() { fail(Status::kUnsupported, "no GPU can be used: {}", why_no_device()); }

}  // namespace

int device_count() { return 0; }

std::string why_no_device() { return "this is a CPU-only build; build with nvcc on PATH and -DBLOCKSCALE_CUDA=ON"; }

std::string driver_identity() { refuse(); }

void check(int code, std::string_view doing) {
  if (code != 0) fail(Status::kInternal, "{} failed with code {}", doing, code);
}

DeviceScope::DeviceScope(int ordinal) {
  if (ordinal != kCpuOrdinal) refuse();
}

DeviceScope::~DeviceScope() {}

Properties properties(int /*ordinal*/) { refuse(); }
int most_cluster_ctas(int /*ordinal*/, const Arch& /*arch*/) { refuse(); }
std::optional<int> owner_of(const void* /*pointer*/) { return std::nullopt; }
bool is_managed(const void* /*pointer*/) { return false; }
bool finish_unless_captured(void* /*stream*/) { refuse(); }
void* allocate(int64_t /*bytes*/) { refuse(); }
void copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) { refuse(); }
void release(int /*ordinal*/, void* /*pointer*/) noexcept {}
void encode_tiled(const TiledMap& /*fields*/, void* /*map*/) { refuse(); }

}  // namespace blockscale::cuda
