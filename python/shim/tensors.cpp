#include "tensors.h"

#include <dlfcn.h>

#include <algorithm>

namespace blockscale::shim {
namespace {

std::string device_name(blockscale_device device) {
  return device == BLOCKSCALE_CPU ? "cpu" : "cuda:" + std::to_string(device - BLOCKSCALE_CUDA(0));
}

int32_t code_of(ScalarType type) { return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type)); }

bool is_aligned(const void* data, int64_t bytes) { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

int32_t device_type(bool cpu) { return cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(); }

// A view that owns nothing.
Tensor as_bytes(const Tensor& tensor) {
  AtenTensorHandle view = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      tensor.data_ptr(), tensor.dim(), tensor.sizes().data(), tensor.strides().data(), 0, aoti_torch_dtype_uint8(),
      device_type(tensor.is_cpu()), tensor.get_device_index(), &view));
  return Tensor(view);
}

Tensor copy_of(const Tensor& tensor, ScalarType type) {
  Tensor copy = empty(device_of(tensor), shape_of(tensor), type);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), 0));
  return copy;
}

// The one stride between all of a tensor's rows, if there is one and the rows do not overlap.
std::optional<int64_t> row_stride(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const int64_t cols = sizes.back();
  if (cols > 1 && strides.back() != 1) return std::nullopt;
  int64_t stride = cols;
  int64_t rows = 1;
  for (size_t axis = sizes.size() - 1; axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (rows == 1) stride = strides[axis];
    if (strides[axis] != rows * stride) return std::nullopt;
    rows *= sizes[axis];
  }
  return stride >= cols ? std::optional(stride) : std::nullopt;
}

}  // namespace

void check(blockscale_status status) {
  if (status == BLOCKSCALE_OK) return;
  if (status == BLOCKSCALE_INVALID_ARGUMENT) refuse(blockscale_last_error());
  throw std::runtime_error(blockscale_last_error());
}

std::string name_of(ScalarType type) {
  switch (type) {
    case ScalarType::Byte: return "uint8";
    case ScalarType::Char: return "int8";
    case ScalarType::Short: return "int16";
    case ScalarType::Int: return "int32";
    case ScalarType::Long: return "int64";
    case ScalarType::Half: return "float16";
    case ScalarType::Float: return "float32";
    case ScalarType::Double: return "float64";
    default: break;
  }
  std::string name = toString(type);
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

std::string describe(const Tensor& tensor) {
  std::string sizes;
  for (const int64_t size : tensor.sizes()) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return name_of(tensor.scalar_type()) + " [" + sizes + "] on " + device_name(device_of(tensor));
}

blockscale_device device_of(const Tensor& tensor) {
  return tensor.is_cuda() ? BLOCKSCALE_CUDA(tensor.get_device_index()) : BLOCKSCALE_CPU;
}

// A CPU-only PyTorch lacks the function, so naming it would stop the shim from loading there.
void* stream_of(blockscale_device device) {
  if (device == BLOCKSCALE_CPU) return nullptr;
  static const auto current_stream = [] {
    void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* const function = dlsym(library != nullptr ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
    if (function == nullptr) throw std::runtime_error("this PyTorch was not built for CUDA");
    return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(function);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(current_stream(device - BLOCKSCALE_CUDA(0), &stream));
  return stream;
}

void check_device(const Tensor& tensor, const char* name, blockscale_device device) {
  if (device_of(tensor) != device) refuse(name, " is ", describe(tensor), ", but must be on ", device_name(device));
}

blockscale_dtype float_dtype(ScalarType type, const char* name) {
  switch (type) {
    case ScalarType::BFloat16: return BLOCKSCALE_BF16;
    case ScalarType::Half: return BLOCKSCALE_F16;
    case ScalarType::Float: return BLOCKSCALE_F32;
    default: refuse(name, " is ", name_of(type), ", but must be bfloat16, float16 or float32");
  }
}

ScalarType index_type(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type != ScalarType::Int && type != ScalarType::Long) {
    refuse(name, " is ", describe(tensor), ", but must be int32 or int64");
  }
  return type;
}

Tensor checked_group_sizes(const Tensor& sizes, blockscale_device device, int64_t groups) {
  check_device(sizes, "group_sizes", device);
  index_type(sizes, "group_sizes");
  if (shape_of(sizes) != Shape{groups})
    refuse("group_sizes is ", describe(sizes), ", but there are ", groups, " groups");
  return dense(sizes, ScalarType::Int);
}

Shape shape_of(const Tensor& tensor) { return tensor.sizes().vec(); }

Shape with_cols(const Tensor& tensor, int64_t cols) {
  Shape shape = shape_of(tensor);
  shape.back() = cols;
  return shape;
}

Tensor empty(blockscale_device device, const Shape& shape, ScalarType type) {
  Shape strides(shape.size());
  int64_t elements = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = elements;
    elements *= std::max<int64_t>(shape[axis], 1);
  }
  const bool cpu = device == BLOCKSCALE_CPU;
  AtenTensorHandle tensor = nullptr;
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), code_of(type), device_type(cpu),
                               cpu ? 0 : device - BLOCKSCALE_CUDA(0), &tensor) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("PyTorch could not allocate " + std::to_string(elements) + " " + name_of(type) + " on " +
                             device_name(device) + ", which is probably out of memory.");
  }
  return Tensor(tensor);
}

Tensor dense(const Tensor& tensor, ScalarType type, int64_t alignment_bytes) {
  const auto alignment = std::max<int64_t>(alignment_bytes, tensor.element_size());
  const bool fits = tensor.scalar_type() == type && tensor.is_contiguous() && is_aligned(tensor.data_ptr(), alignment);
  return fits ? tensor : copy_of(tensor, type);
}

void* data_of(const Optional& tensor) { return tensor && tensor->numel() != 0 ? tensor->data_ptr() : nullptr; }

void check_like(const Tensor& tensor, const char* name, blockscale_device device, ScalarType type, const Shape& shape) {
  check_device(tensor, name, device);
  if (tensor.scalar_type() == type && shape_of(tensor) == shape) return;
  std::string sizes;
  for (const int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  refuse(name, " is ", describe(tensor), ", but must be ", name_of(type), " [", sizes, "]");
}

Optional checked_dense(const Optional& tensor, const char* name, blockscale_device device, ScalarType type,
                       const Shape& shape) {
  if (!tensor) return std::nullopt;
  check_like(*tensor, name, device, type, shape);
  return dense(*tensor, type, 16);
}

Rows::Rows(const Tensor& source, const char* name, int64_t alignment_bytes) : tensor(source), data(source.data_ptr()) {
  const auto sizes = source.sizes();
  if (sizes.empty()) refuse(name, " is ", describe(source), ", but must have at least one dimension");
  cols = stride = sizes.back();
  for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) count *= sizes[axis];
  if (count == 0 || cols == 0) return;

  const auto element_bytes = static_cast<int64_t>(source.element_size());
  const int64_t alignment = std::max(alignment_bytes, element_bytes);
  const std::optional<int64_t> own = row_stride(source);
  if (own && is_aligned(data, alignment) && *own * element_bytes % alignment == 0) {
    stride = *own;
    return;
  }
  // PyTorch cannot copy all of its one-byte types.
  tensor = element_bytes == 1 ? copy_of(as_bytes(source), ScalarType::Byte) : copy_of(source, source.scalar_type());
  data = tensor.data_ptr();
}

Workspace::Workspace(blockscale_device device, int64_t size_bytes) : bytes(size_bytes) {
  constexpr int64_t kAlignment = 256;
  if (bytes == 0) return;
  tensor = empty(device, {bytes + kAlignment}, ScalarType::Byte);
  auto* const start = static_cast<char*>(tensor->data_ptr());
  data = start + (-reinterpret_cast<uintptr_t>(start) % kAlignment);
}

}  // namespace blockscale::shim
