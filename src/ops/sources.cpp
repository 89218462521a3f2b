#include "ops/sources.h"

#include <algorithm>
#include <functional>

namespace blockscale {
namespace {

void pack_in_place(const Packing& packing, std::span<const Group> groups, std::byte* out) {
  std::vector<uint8_t> scratch;
  for (const Group& group : groups) {
    packing.pack(group.shape(), group.source(scratch), out);
    out += packing.group_bytes(group.shape());
  }
}

// Packs as many groups at a time as fit in the staging buffer, so that the host never holds a second copy of a layer.
void pack_through_host(const Packing& packing, std::span<const Group> groups, const Device& device, std::byte* out) {
  constexpr int64_t kStagingBytes = int64_t{32} << 20;
  Buffer staging;
  while (!groups.empty()) {
    size_t count = 0;
    int64_t bytes = 0;
    do {
      bytes += packing.group_bytes(groups[count++].shape());
    } while (count < groups.size() && bytes + packing.group_bytes(groups[count].shape()) <= kStagingBytes);
    if (bytes > staging.bytes()) staging = Buffer(cpu_device(), bytes);
    pack_in_place(packing, groups.first(count), staging.data());
    copy_bytes(device, out, staging.data(), bytes);
    out += bytes;
    groups = groups.subspan(count);
  }
}

// Gathers arrays from host memory for one copy to the GPU, and then points their views at that copy.
class Upload {
 public:
  // The stride counts elements of T.
  template <class T>
  void add(const T*& data, int64_t& stride, int64_t rows, int64_t cols) {
    const size_t offset = round_up(bytes_.size(), sizeof(float));
    bytes_.resize(offset + rows * cols * sizeof(T));
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(&bytes_[offset + row * cols * sizeof(T)], data + row * stride, cols * sizeof(T));
    stride = cols;
    redirections_.emplace_back([&data, offset](std::byte* copy) { data = reinterpret_cast<const T*>(copy + offset); });
  }

  Buffer finish(const Device& device) const {
    Buffer copy(device, std::ssize(bytes_));
    copy_bytes(device, copy.data(), bytes_.data(), copy.bytes());
    for (const auto& redirect : redirections_) redirect(copy.data());
    return copy;
  }

 private:
  std::vector<std::byte> bytes_;
  std::vector<std::function<void(std::byte*)>> redirections_;
};

}  // namespace

Sources::Sources(std::span<const Group> groups, const Device& device) : groups_(groups), device_(device) {
  if (std::ranges::any_of(groups, [&](const Group& group) { return group.has_source_on(device); })) make_jobs();
}

void Sources::make_jobs() {
  jobs_.reserve(groups_.size());  // The upload refers to their members.
  Upload upload;
  std::vector<uint8_t> scratch;
  for (const Group& group : groups_) {
    for (GroupSource::Half& half : jobs_.emplace_back(group.shape(), group.source(scratch)).source.halves) {
      ScaledMatrix& weight = half.weight;
      if (weight.rows == 0) continue;
      if (!is_on_gpu(weight.codes, device_, "codes"))
        upload.add(weight.codes, weight.codes_stride_bytes, weight.rows, code_bytes(weight.format, weight.cols));
      if (!is_on_gpu(weight.scales, device_, "scales"))
        upload.add(weight.scales, weight.scales_stride_bytes, weight.rows, weight.row_scale_bytes());
      if (half.bias != nullptr) upload.add(half.bias, half.bias_stride, weight.rows, 1);
    }
  }
  uploaded_ = upload.finish(device_);
}

bool Sources::fit(const Packing& packing) const {
  if (!jobs_.empty()) return packing.on_gpu.holds_exactly(device_, jobs_);
  std::vector<uint8_t> scratch;
  const auto held = [&](const Group& group) { return packing.holds_exactly(group.shape(), group.source(scratch)); };
  return packing.holds_exactly == nullptr || std::ranges::all_of(groups_, held);
}

void Sources::pack(const Packing& packing, std::byte* out) {
  if (device_.is_cpu()) return pack_in_place(packing, groups_, out);
  if (jobs_.empty()) return pack_through_host(packing, groups_, device_, out);
  for (PackJob& job : jobs_) {
    job.group = out;
    out += packing.group_bytes(job.shape);
  }
  packing.on_gpu.pack(device_, jobs_);
}

}  // namespace blockscale
