// Runs a layout's rules of packing on a GPU. A warp takes a row or a pair of rows, and one launch takes every group.
#pragma once

#include <span>
#include <vector>

#include "arch/buffer.h"
#include "arch/cuda.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/weights/packing_rules.h"

namespace blockscale::cuda {

inline constexpr int kPackerWarps = 8;

template <class Rules>
struct PackTask {
  PackJob job;
  Surveys surveys;
  DecisionOf<Rules> decision;
};

template <class Rules>
struct PackParams {
  PackTask<Rules>* tasks;
  uint32_t task_ctas;

  __device__ PackTask<Rules>& task() const { return tasks[blockIdx.x / task_ctas]; }
  __device__ int64_t warp_in_task() const { return blockIdx.x % task_ctas * kPackerWarps + threadIdx.x / 32; }
};

__device__ inline Share lane_share() { return {static_cast<int>(threadIdx.x % 32), 32}; }

template <class Rules>
__global__ void __launch_bounds__(32 * kPackerWarps) survey_rows(const __grid_constant__ PackParams<Rules> params) {
  wait_for_previous_kernel();
  PackTask<Rules>& task = params.task();
  const int64_t row = params.warp_in_task();
  if (row >= task.job.shape.rows) return;
  const Survey survey = Rules::survey_row(task.job.shape, task.job.source, row, lane_share());
  const auto raise = [](uint32_t& all, uint32_t own) {
    own = __reduce_max_sync(~0U, own);
    if (threadIdx.x % 32 == 0 && own > __ldcg(&all)) atomicMax(&all, own);
  };
  const auto add = [](uint32_t& all, uint32_t own) {
    if (__reduce_max_sync(~0U, own) != 0 && threadIdx.x % 32 == 0) atomicAdd(&all, 1);
  };
  task.surveys[row % 2].join(survey, raise, add);
}

template <class Rules>
__global__ void __launch_bounds__(32 * kPackerWarps, 2) pack_pairs(const __grid_constant__ PackParams<Rules> params) {
  wait_for_previous_kernel();
  const PackTask<Rules>& task = params.task();
  const int64_t pair = params.warp_in_task();
  if (2 * pair >= task.job.shape.rows) return;
  Rules::pack_pair(task.job.shape, task.job.source, task.decision, pair, lane_share(), task.job.group);
}

template <class Rules>
__global__ void __launch_bounds__(32 * kPackerWarps) restore_rows(const __grid_constant__ RestoreJob job) {
  wait_for_previous_kernel();
  const int64_t row = int64_t{blockIdx.x} * kPackerWarps + threadIdx.x / 32;
  if (row >= job.output.rows) return;
  const RowTerms terms = Rules::restore_row(job.shape, job.group, job.first_row + row * job.row_step, lane_share(),
                                            job.output.codes_at(row, 0), job.output.scales_at(row, 0));
  if (threadIdx.x % 32 == 0) job.write_terms(row, terms);
}

template <class Rules>
class PackTasks {
 public:
  PackTasks(const Device& device, std::span<const PackJob> jobs)
      : device_(device), on_gpu_(device, std::ssize(jobs) * int64_t{sizeof(PackTask<Rules>)}) {
    for (const PackJob& job : jobs) {
      tasks_.push_back({job});
      most_rows_ = std::max(most_rows_, job.shape.rows);
    }
  }

  // Returns whether the layout holds every group.
  bool decide() {
    run(survey_rows<Rules>, most_rows_);
    copy_bytes(device_, tasks_.data(), on_gpu_.data(), on_gpu_.bytes());
    for (PackTask<Rules>& task : tasks_) {
      const auto decision = Rules::decide(task.job.shape, task.job.source, task.surveys);
      if (!decision) return false;
      task.decision = *decision;
    }
    return true;
  }

  // The groups lie end to end.
  void pack() {
    const PackJob& last = tasks_.back().job;
    std::byte* const first = tasks_.front().job.group;
    check(cudaMemset(first, 0, last.group + Rules::group_bytes(last.shape) - first), "packing weights");
    run(pack_pairs<Rules>, ceil_div(most_rows_, 2));
  }

 private:
  void run(void (*kernel)(PackParams<Rules>), int64_t task_warps) {
    copy_bytes(device_, on_gpu_.data(), tasks_.data(), on_gpu_.bytes());
    const int64_t task_ctas = ceil_div(task_warps, kPackerWarps);
    check(launch_chained(kernel, {std::ssize(tasks_) * task_ctas, 32 * kPackerWarps}, device_, nullptr,
                         {on_gpu_.as<PackTask<Rules>>(), static_cast<uint32_t>(task_ctas)}),
          "packing weights");
    finish_unless_captured(nullptr);
  }

  const Device& device_;
  std::vector<PackTask<Rules>> tasks_;
  Buffer on_gpu_;
  int64_t most_rows_ = 0;
};

template <class Rules>
bool holds_on_gpu(const Device& device, std::span<const PackJob> jobs) {
  return PackTasks<Rules>(device, jobs).decide();
}

template <class Rules>
void pack_on_gpu(const Device& device, std::span<const PackJob> jobs) {
  PackTasks<Rules> tasks(device, jobs);
  if (!tasks.decide()) check(cudaErrorInvalidValue, "packing weights that changed meanwhile");
  tasks.pack();
}

template <class Rules>
void restore_on_gpu(const Device& device, const RestoreJob& job) {
  const Grid grid{ceil_div(job.output.rows, kPackerWarps), 32 * kPackerWarps};
  check(launch_chained(restore_rows<Rules>, grid, device, nullptr, job), "unpacking weights");
  finish_unless_captured(nullptr);
}

}  // namespace blockscale::cuda
