#include "ops/matmul.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "arch/buffer.h"
#include "base/checked.h"
#include "base/limits.h"
#include "ops/launch.h"
#include "ops/norm.h"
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
  return round_up(product.output_rows() * product.n() * dtype_bytes(args.dtype), kBufferAlignment);
}

int64_t codes_bytes(const InputMatrix& matrix) { return round_up(matrix.rows * matrix.cols, kBufferAlignment); }

ScaleLayout layout_for(const Kernel& kernel) {
  return kernel.reads_tiled_scales ? ScaleLayout::kTiled128x4 : ScaleLayout::kLinear;
}

// So does an unquantized operand, unless the kernel quantizes it.
int64_t quantized_bytes(const Kernel& kernel, const InputMatrix& matrix, DType values) {
  if (values == DType{} || kernel.quantizes_operands) return 0;
  return codes_bytes(matrix) +
         round_up(scale_bytes(layout_for(kernel), matrix.lines(), matrix.blocks()), kBufferAlignment);
}

// Returns the call that quantizes the operand into `workspace`, and makes `matrix` its result.
NormArgs quantizing_into(std::byte* workspace, InputMatrix& matrix, DType values, ScaleLayout layout, void* stream) {
  OutputMatrix output{.format = matrix.format,
                      .rows = matrix.rows,
                      .cols = matrix.cols,
                      .scale_layout = layout,
                      .columnwise = matrix.columnwise};
  output.codes = reinterpret_cast<uint8_t*>(workspace);
  output.codes_stride_bytes = matrix.cols;
  output.scales = output.codes + codes_bytes(matrix);
  if (layout == ScaleLayout::kLinear) output.scales_stride_bytes = matrix.columnwise ? matrix.cols : matrix.blocks();
  const NormArgs args{.dtype = values,
                      .rowwise = !matrix.columnwise,
                      .columnwise = matrix.columnwise,
                      .call = {.norm = {.kind = NormKind::kNone},
                               .input = matrix.codes,
                               .input_stride = matrix.codes_stride_bytes / dtype_bytes(values),
                               .rowwise = output,
                               .columnwise = output,
                               .stream = stream}};
  matrix = view_as<InputMatrix>(output);
  return args;
}

void check_operand_shape(const InputMatrix& matrix, DType values, std::string_view name) {
  check_oriented_shape(matrix, name);
  if (values == DType{}) return;
  check_float(values, name == "a" ? "a_unquantized" : "b_unquantized");
  if (is_fp4(matrix.format)) {
    fail(Status::kUnsupported, "{} is {}, but only MXFP8 can be given unquantized", name, name_of(matrix.format));
  }
}

void check_groups(const MatmulOperands& product) {
  check_range(product.groups, 0, kMaxExperts, "groups");
  if (product.groups == 0) {
    if (product.group_sizes != nullptr) fail(Status::kInvalidArgument, "group_sizes is given, but groups is 0");
    return;
  }
  if (product.a.scale_layout != ScaleLayout::kLinear || product.b.scale_layout != ScaleLayout::kLinear)
    fail(Status::kUnsupported, "there are groups, so both operands' scales must be linear");
  if (product.split() == Split::kSums && !product.b.columnwise)
    fail(Status::kInvalidArgument, "a is column-wise, so its groups cut the sums, and b must be column-wise too");
  if (product.split() == Split::kRows && product.b.rows % product.groups != 0) {
    fail(Status::kInvalidArgument, "b has {} rows, which are no stack of {} matrices", product.b.rows, product.groups);
  }
  if (product.split() == Split::kRows && product.b.columnwise && product.b_rows() % kSummedGroupStep != 0) {
    fail(Status::kInvalidArgument,
         "b is a column-wise stack of matrices with {} rows, which must be whole blocks of {}", product.b_rows(),
         kSummedGroupStep);
  }
  check_range(product.output_rows(), 0, kMaxTokens, "the rows of all the groups' outputs");
}

void check_shapes(const MatmulArgs& args) {
  check_float(args.dtype, "dtype");
  check_range(std::ssize(args.products), 0, kMaxExperts, "count");
  check_each(args, [&](size_t index) {
    const MatmulOperands& product = args.products[index];
    check_operand_shape(product.a, product.a_values, "a");
    check_operand_shape(product.b, product.b_values, "b");
    check_groups(product);
    check_range(product.n(), 0, kMaxDimension, "n");
    if (const int64_t k = product.b.columnwise ? product.b_rows() : product.b.cols; k != product.k()) {
      fail(Status::kInvalidArgument, "a has k = {} (its {}), but b has k = {} (its {})", product.k(),
           product.a.columnwise ? "rows" : "cols", k, product.b.columnwise ? "rows" : "cols");
    }
    if (product.b.format != args.products[0].b.format) {
      fail(Status::kInvalidArgument, "b is {}, but the first product's is {}", name_of(product.b.format),
           name_of(args.products[0].b.format));
    }
    if (const ScaledOutput* scaled = scaled_output_of(args, index))
      check_scaled_shape(*scaled, product.output_rows(), product.n());
  });
}

// These two also make the strides explicit.
OrientedOperand check_operand(InputMatrix& matrix, DType values, const MatrixNames& names, const Device& device) {
  if (values == DType{}) return check_oriented(matrix, names);
  const int64_t element_bytes = dtype_bytes(values);
  const Operand stored(names.codes, matrix.codes, 1, matrix.rows, matrix.cols * element_bytes,
                       matrix.codes_stride_bytes, device.is_cpu() ? element_bytes : 16);
  const Operand nothing(names.scales, nullptr, 1, 0, 0);
  matrix.codes_stride_bytes = stored.stride();
  return {stored, nothing, nothing};
}

void check_pointers(MatmulOperands& product, DType dtype, const Operand& workspace, bool output_passes,
                    const Device& device) {
  const OrientedOperand a =
      check_operand(product.a, product.a_values, {"a", "a.codes", "a.scales", "a.global_scale"}, device);
  const OrientedOperand b =
      check_operand(product.b, product.b_values, {"b", "b.codes", "b.scales", "b.global_scale"}, device);
  const int64_t rows = product.output_rows();
  const Operand output("output", product.output, dtype_bytes(dtype), rows, product.n(), product.output_stride);
  const Operand c("c", product.c, dtype_bytes(dtype), product.beta != 0 ? rows : 0, product.n(), product.c_stride);
  const Operand bias("bias", product.bias, sizeof(float),
                     product.bias != nullptr ? std::max<int64_t>(product.groups, 1) : 0, product.n());
  const Operand sizes("group_sizes", product.group_sizes, sizeof(int32_t), 1, product.groups);
  product.output_stride = output.stride();
  product.c_stride = c.stride();
  for (const Operand& written : {output, workspace}) {
    written.check_apart_from({a.codes, a.scales, a.global_scale, b.codes, b.scales, b.global_scale, bias, sizes});
  }
  workspace.check_apart_from({c});
  if (!output_passes) workspace.check_apart_from({output});
  if (product.c != product.output || product.c_stride != product.output_stride) output.check_apart_from({c});
}

const Kernel& choose(const Device& device, const MatmulArgs& args, std::string_view forced_kernel) {
  Problem problem = problem_of(args.products[0], args.dtype);
  problem.may_fold = args.may_fold;
  for (const MatmulOperands& product : args.products) {
    problem.a_formats.insert(product.a.format);
    problem.split = std::max(problem.split, product.split());
  }
  return fastest(supported_kernels(problem, device, forced_kernel), problem, device);
}

int64_t workspace_bytes(const Kernel& kernel, const Device& device, const MatmulArgs& args) {
  int64_t bytes = 0;
  for (size_t index = 0; index < args.products.size(); ++index) {
    const MatmulOperands& product = args.products[index];
    if (is_empty(product)) continue;
    bytes += passing_bytes(args, index) + quantized_bytes(kernel, product.a, product.a_values) +
             quantized_bytes(kernel, product.b, product.b_values) +
             kernel.workspace_bytes(problem_of(product, args.dtype), device);
  }
  return bytes;
}

}  // namespace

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
  std::vector<NormArgs> of_operands;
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
    check_pointers(product, args.dtype, workspace, passing != 0, device);
    for (auto [matrix, values] : {std::tie(product.a, product.a_values), std::tie(product.b, product.b_values)}) {
      const int64_t bytes = quantized_bytes(kernel, matrix, values);
      if (bytes != 0) {
        of_operands.push_back(
            quantizing_into(std::exchange(unused, unused + bytes), matrix, values, layout_for(kernel), args.stream));
      }
      if (!kernel.quantizes_operands) values = {};
    }
    if (const ScaledOutput* scaled = scaled_output_of(args, index))
      quantizings.push_back(checked_quantizing(*scaled, {product.output, product.output_stride, args.dtype}, workspace,
                                               device, args.stream));
  });
  if (products.empty()) return;
  const Problem problem = problem_of(products[0], args.dtype);
  prepare(kernel, problem, device);
  for (const NormArgs& quantizing : of_operands) norm(device, quantizing);
  launch(kernel, &Kernel::matmul, problem, device, MatmulCall{products, unused, args.stream});
  for (const QuantizeArgs& quantizing : quantizings) quantize(device, quantizing);
}

}  // namespace blockscale
