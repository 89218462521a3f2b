#include "ops/matmul.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "arch/buffer.h"
#include "base/checked.h"
#include "base/limits.h"
#include "ops/launch.h"
#include "ops/oriented_operand.h"

namespace blockscale {
namespace {

bool is_empty(const MatmulOperands& product) { return product.m() == 0 || product.n() == 0; }

// Calls check(index) for each product, and says in a failure which one of a group it was.
template <class Check>
void check_each(const MatmulArgs& args, Check check) {
  for (size_t index = 0; index < args.products.size(); ++index) {
    try {
      check(index);
    } catch (const Error& error) {
      if (args.products.size() == 1) throw;
      fail(error.status(), "products[{}]: {}", index, error.what());
    }
  }
}

const ScaledOutput* scaled_output_of(const MatmulArgs& args, size_t index) {
  const auto found = std::ranges::lower_bound(args.scaled_outputs, index, {}, &ScaledOutput::product);
  return found != args.scaled_outputs.end() && found->product == index ? &*found : nullptr;
}

// An output that is only quantized passes through the workspace.
int64_t passing_bytes(const MatmulArgs& args, size_t index) {
  const MatmulOperands& product = args.products[index];
  if (product.output != nullptr || scaled_output_of(args, index) == nullptr) return 0;
  return round_up(product.m() * product.n() * dtype_bytes(args.dtype), kBufferAlignment);
}

void check_shapes(const MatmulArgs& args) {
  check_float(args.dtype, "dtype");
  check_range(std::ssize(args.products), 0, kMaxExperts, "count");
  check_each(args, [&](size_t index) {
    const MatmulOperands& product = args.products[index];
    check_oriented_shape(product.a, "a");
    check_oriented_shape(product.b, "b");
    check_range(product.n(), 0, kMaxDimension, "n");
    if (product.b.length() != product.k()) {
      fail(Status::kInvalidArgument, "a has k = {} (its {}), but b has k = {} (its {})", product.k(),
           product.a.columnwise ? "rows" : "cols", product.b.length(), product.b.columnwise ? "rows" : "cols");
    }
    if (product.b.format != args.products[0].b.format) {
      fail(Status::kInvalidArgument, "b is {}, but the first product's is {}", name_of(product.b.format),
           name_of(args.products[0].b.format));
    }
    if (const ScaledOutput* scaled = scaled_output_of(args, index))
      check_scaled_shape(*scaled, product.m(), product.n());
  });
}

// Also makes the strides explicit.
void check_pointers(MatmulOperands& product, DType dtype, const Operand& workspace, bool output_passes) {
  const OrientedOperand a = check_oriented(product.a, {"a", "a.codes", "a.scales", "a.global_scale"});
  const OrientedOperand b = check_oriented(product.b, {"b", "b.codes", "b.scales", "b.global_scale"});
  const Operand output("output", product.output, dtype_bytes(dtype), product.m(), product.n(), product.output_stride);
  const Operand c("c", product.c, dtype_bytes(dtype), product.beta != 0 ? product.m() : 0, product.n(),
                  product.c_stride);
  const Operand bias("bias", product.bias, sizeof(float), product.bias != nullptr ? 1 : 0, product.n());
  product.output_stride = output.stride();
  product.c_stride = c.stride();
  for (const Operand& written : {output, workspace}) {
    written.check_apart_from({a.codes, a.scales, a.global_scale, b.codes, b.scales, b.global_scale, bias});
  }
  workspace.check_apart_from({c});
  if (!output_passes) workspace.check_apart_from({output});
  if (product.c != product.output || product.c_stride != product.output_stride) output.check_apart_from({c});
}

const Kernel& choose(const Device& device, const MatmulArgs& args, std::string_view forced_kernel) {
  Problem problem = matmul_problem(args.products[0], args.dtype);
  for (const MatmulOperands& product : args.products) problem.a_formats.insert(product.a.format);
  return fastest(supported_kernels(problem, device, forced_kernel), problem, device);
}

int64_t workspace_bytes(const Kernel& kernel, const Device& device, const MatmulArgs& args) {
  int64_t bytes = 0;
  for (size_t index = 0; index < args.products.size(); ++index) {
    const MatmulOperands& product = args.products[index];
    if (!is_empty(product))
      bytes += passing_bytes(args, index) + kernel.workspace_bytes(matmul_problem(product, args.dtype), device);
  }
  return bytes;
}

}  // namespace

Problem matmul_problem(const MatmulOperands& product, DType dtype) {
  return {.op = Op::kMatmul,
          .format = product.b.format,
          .dtype = dtype,
          .m = product.m(),
          .n = product.n(),
          .k = product.k(),
          .a_formats = {product.a.format}};
}

int64_t matmul_workspace_bytes(const Device& device, const MatmulArgs& args, std::string_view forced_kernel) {
  check_shapes(args);
  return args.products.empty() ? 0 : workspace_bytes(choose(device, args, forced_kernel), device, args);
}

void matmul(const Device& device, const MatmulArgs& args, std::string_view forced_kernel) {
  check_shapes(args);
  if (args.products.empty()) return;
  const Kernel& kernel = choose(device, args, forced_kernel);
  const Operand workspace = check_workspace(args.workspace, args.workspace_bytes, workspace_bytes(kernel, device, args),
                                            "blockscale_matmul_workspace_bytes");
  std::vector<MatmulOperands> products;
  std::vector<QuantizeArgs> quantizings;
  auto* unused = static_cast<std::byte*>(args.workspace);
  check_each(args, [&](size_t index) {
    if (is_empty(args.products[index])) return;
    MatmulOperands& product = products.emplace_back(args.products[index]);
    const int64_t passing = passing_bytes(args, index);
    if (passing != 0) {
      product.output = std::exchange(unused, unused + passing);
      product.output_stride = 0;
    }
    check_pointers(product, args.dtype, workspace, passing != 0);
    if (const ScaledOutput* scaled = scaled_output_of(args, index))
      quantizings.push_back(checked_quantizing(*scaled, {product.output, product.output_stride, args.dtype}, workspace,
                                               device, args.stream));
  });
  if (products.empty()) return;
  const Problem problem = matmul_problem(products[0], args.dtype);
  prepare(kernel, problem, device);
  launch(kernel, &Kernel::matmul, problem, device, MatmulCall{products, unused, args.stream});
  for (const QuantizeArgs& quantizing : quantizings) quantize(device, quantizing);
}

}  // namespace blockscale
