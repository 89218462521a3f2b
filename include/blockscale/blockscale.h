/* blockscale: block-scaled GEMM and mixture-of-experts layers, for NVIDIA GPUs and the CPU.
 *
 * Every struct starts with `size`. Zero the struct, set `size` to its sizeof and fill in what you need: zero is each
 * field's default, and later releases only append fields. Matrices are row-major, and a stride of 0 means contiguous.
 *
 * A call that takes a stream enqueues its work there and returns. It never allocates, synchronises or reads device
 * memory on the host, so it can be captured in a CUDA graph. On the CPU the stream is ignored and the call blocks.
 * Plans and weights do not change once made, and may be shared between threads.
 */
#ifndef BLOCKSCALE_BLOCKSCALE_H
#define BLOCKSCALE_BLOCKSCALE_H

#include <stddef.h>
#include <stdint.h>

#define BLOCKSCALE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef int32_t blockscale_status;
enum {
  BLOCKSCALE_OK = 0,
  BLOCKSCALE_INVALID_ARGUMENT = 1,
  BLOCKSCALE_UNSUPPORTED = 2,
  BLOCKSCALE_BAD_FILE = 3,
  BLOCKSCALE_IO_ERROR = 4,
  BLOCKSCALE_OUT_OF_MEMORY = 5,
  BLOCKSCALE_CUDA_ERROR = 6,
  BLOCKSCALE_INTERNAL_ERROR = 7
};

/* Why this thread's last failed call failed. Valid until its next failure. */
BLOCKSCALE_API const char* blockscale_last_error(void);

/* "MAJOR.MINOR.PATCH" */
BLOCKSCALE_API const char* blockscale_version(void);

/* The library's tables as one JSON object, for bindings: the formats, recipes, routers and the like, each with its
 * name, its value in this header and its facts. Later releases only add keys and rows. The text lives as long as the
 * library. */
BLOCKSCALE_API blockscale_status blockscale_tables(const char** json);

/* ---- Devices and types ---- */

typedef int32_t blockscale_device;
#define BLOCKSCALE_CPU 0
#define BLOCKSCALE_CUDA(ordinal) (1 + (ordinal))

/* 0 without a driver or a GPU, and in a CPU-only build. */
BLOCKSCALE_API int32_t blockscale_cuda_device_count(void);

typedef int32_t blockscale_dtype;
enum { BLOCKSCALE_BF16 = 1, BLOCKSCALE_F16 = 2, BLOCKSCALE_F32 = 3, BLOCKSCALE_I32 = 4, BLOCKSCALE_I64 = 5 };

typedef int32_t blockscale_format;
enum {
  BLOCKSCALE_NVFP4 = 1,
  BLOCKSCALE_MXFP4 = 2,
  BLOCKSCALE_MXFP8_E4M3 = 3,
  BLOCKSCALE_MXFP8_E5M2 = 4,
  BLOCKSCALE_FP8 = 5 /* E4M3 with float scales; only for packed weights */
};

typedef int32_t blockscale_scale_layout;
enum { BLOCKSCALE_SCALES_LINEAR = 0, BLOCKSCALE_SCALES_TILED_128X4 = 1 };

/* A block-scaled matrix as checkpoints hold it. Blocks lie along a row. Only an `output` is written through. */
typedef struct blockscale_matrix {
  size_t size;
  blockscale_format format;
  blockscale_scale_layout scale_layout;
  int64_t rows;
  int64_t cols; /* a multiple of the format's block: 16 for NVFP4, else 32 */
  void* codes;  /* FP4: element 2j is the low nibble of byte j */
  int64_t codes_stride_bytes;
  void* scales;
  int64_t scales_stride_bytes;  /* linear layout only */
  float* global_scale;          /* NVFP4: one value, in the same kind of memory as `codes`; NULL means 1 */
  int64_t global_scale_divides; /* nonzero for compressed-tensors' and Transformer Engine's sense */
  /* FP8 only: `scales` is a matrix of floats, each of which multiplies a tile of this many rows and columns. Tiles at
   * the edges may be cut short, so a large one covers a whole row or the whole matrix. A GPU takes tiles of whole rows,
   * and those whose sides are multiples of 32. What the library writes has the default tile, 1 x 32. */
  int64_t tile_rows; /* 0 means 1 */
  int64_t tile_cols; /* 0 means 32; a multiple of 32 */
} blockscale_matrix;

/* The sizes of a contiguous matrix of this format, layout and shape. */
BLOCKSCALE_API blockscale_status blockscale_matrix_bytes(const blockscale_matrix* matrix, int64_t* codes_bytes,
                                                         int64_t* scales_bytes);

/* ---- Quantize and dequantize ---- */

/* How scales are chosen. docs/formats.md gives each one's arithmetic. */
typedef int32_t blockscale_recipe;
enum {
  BLOCKSCALE_MX_FLOOR = 1,
  BLOCKSCALE_MX_RCEIL = 2,
  BLOCKSCALE_MX_EVEN = 3,
  BLOCKSCALE_MX_EVEN175 = 4,
  BLOCKSCALE_MX_CEIL = 5,
  BLOCKSCALE_NVFP4_MODELOPT = 6,
  BLOCKSCALE_NVFP4_COMPRESSED_TENSORS = 7,
  BLOCKSCALE_NVFP4_COMPRESSED_TENSORS_BF16 = 8,
  BLOCKSCALE_NVFP4_TORCHAO = 9,
  BLOCKSCALE_NVFP4_TRANSFORMER_ENGINE = 10
};

typedef struct blockscale_quantize_args {
  size_t size;
  blockscale_device device;
  blockscale_dtype dtype; /* of `input` */
  const void* input;
  int64_t input_stride; /* in elements */
  const blockscale_matrix* output;
  blockscale_recipe recipe;     /* required; an NVFP4 recipe must agree with output->global_scale_divides */
  int32_t compute_global_scale; /* NVFP4: nonzero writes *output->global_scale, zero reads it */
  void* stream;
} blockscale_quantize_args;

BLOCKSCALE_API blockscale_status blockscale_quantize(const blockscale_quantize_args* args);

/* The same for weights, but each block gets the nearby scale with the least squared error. It runs on the CPU, and
 * takes finite values in contiguous rows, and contiguous codes and linear scales. */
BLOCKSCALE_API blockscale_status blockscale_quantize_searching(const blockscale_quantize_args* args);

typedef struct blockscale_dequantize_args {
  size_t size;
  blockscale_device device;
  blockscale_dtype dtype; /* of `output` */
  const blockscale_matrix* input;
  void* output;
  int64_t output_stride; /* in elements */
  void* stream;
} blockscale_dequantize_args;

BLOCKSCALE_API blockscale_status blockscale_dequantize(const blockscale_dequantize_args* args);

/* ---- Routers ---- */

/* Presets of the choices below. */
typedef int32_t blockscale_router;
enum {
  BLOCKSCALE_SOFTMAX_TOPK = 1,   /* Qwen3-MoE, Mixtral */
  BLOCKSCALE_TOPK_SOFTMAX = 2,   /* gpt-oss, Granite */
  BLOCKSCALE_GROUPED_SIGMOID = 3 /* DeepSeek-V3 */
};

typedef int32_t blockscale_score_function;
enum {
  BLOCKSCALE_SCORE_SOFTMAX = 1, /* over all the experts */
  BLOCKSCALE_SCORE_SIGMOID = 2,
  BLOCKSCALE_SCORE_SQRT_SOFTPLUS = 3 /* sqrt(log(1 + exp(logit))); DeepSeek-V4 */
};

typedef int32_t blockscale_group_score;
enum {
  BLOCKSCALE_GROUP_BEST_TWO = 0, /* the sum of a group's two best; DeepSeek-V3 */
  BLOCKSCALE_GROUP_BEST = 1      /* DeepSeek-V2 */
};

/* Gives each token top_k distinct experts, best first, whatever the logits. Experts are chosen by score + choice_bias,
 * from the best groups, and weighed by their score alone. A tie goes to the lower id. */
typedef struct blockscale_route_args {
  size_t size;
  blockscale_device device;
  blockscale_router router; /* 0 is allowed if `score` is set */
  int64_t tokens;
  int64_t experts;
  int64_t top_k;
  const void* logits;    /* [tokens, experts] */
  int64_t logits_stride; /* in elements */
  blockscale_dtype logits_dtype;
  int32_t renormalize;      /* divide the chosen weights by their sum */
  const float* choice_bias; /* [experts] or NULL */
  int64_t groups;           /* 0 means 1 */
  int64_t groups_kept;      /* 0 means all */
  double scaling;           /* multiplies the weights; 0 means 1 */
  int32_t* topk_ids;        /* out: [tokens, top_k] */
  float* topk_weights;      /* out: [tokens, top_k] */
  void* stream;
  blockscale_score_function score; /* 0 means the preset's */
  blockscale_group_score group_score;
} blockscale_route_args;

BLOCKSCALE_API blockscale_status blockscale_route(const blockscale_route_args* args);

/* ---- Plans and packed weights: plan, pack for that plan, then run at any batch size ---- */

/* Whether a plan may quantize the input of each product. */
typedef int32_t blockscale_activations;
enum {
  BLOCKSCALE_ACTIVATIONS_AS_GIVEN = 0,
  /* 8-bit integers with a scale for each block. The CPU takes any FP4 weights. A GPU takes NVFP4, and rounds those to
   * INT8 as it multiplies. */
  BLOCKSCALE_ACTIVATIONS_INT8 = 1,
  /* What Blackwell's tensor cores multiply. Other GPUs round to the same values, and gain no speed. */
  BLOCKSCALE_ACTIVATIONS_NVFP4 = 2, /* with NVFP4 weights */
  BLOCKSCALE_ACTIVATIONS_MXFP4 = 3, /* with MXFP4 weights */
  BLOCKSCALE_ACTIVATIONS_MXFP8 = 4, /* E4M3, with MXFP4 or MXFP8 weights */
  /* What Hopper's FP8 tensor cores multiply; they keep about 14 bits of a sum. Other GPUs round to the same values,
   * and gain no speed. A clamped SwiGLU's hidden values may share one scale, set by its limit. Hopper rounds
   * NVFP4 weights to E4M3 as it multiplies. */
  BLOCKSCALE_ACTIVATIONS_FP8 = 5, /* E4M3 with a power of two for each row, with FP4 weights */
  /* As NVFP4, but with the description's calibrated global scales in place of one for each row. */
  BLOCKSCALE_ACTIVATIONS_NVFP4_STATIC = 6
};

typedef struct blockscale_plan blockscale_plan;
typedef struct blockscale_weights blockscale_weights;

BLOCKSCALE_API void blockscale_plan_destroy(blockscale_plan* plan);
BLOCKSCALE_API void blockscale_weights_destroy(blockscale_weights* weights);

/* The memory that this plan's packed weights take. */
BLOCKSCALE_API blockscale_status blockscale_plan_packed_bytes(const blockscale_plan* plan, int64_t* bytes);

/* Enough workspace for any call of up to `rows` rows or tokens. Its contents never matter. Align it to 256 bytes. */
BLOCKSCALE_API blockscale_status blockscale_plan_workspace_bytes(const blockscale_plan* plan, int64_t rows,
                                                                 int64_t* bytes);

/* The kernel that a call of `rows` rows or tokens runs, unless in chunks. The name lives as long as the library. */
BLOCKSCALE_API blockscale_status blockscale_plan_kernel(const blockscale_plan* plan, const blockscale_weights* weights,
                                                        int64_t rows, const char** name);

/* For a caller that keeps packed bytes in its own arrays, and no handle beside them. The tag names their layout in this
 * build. Attaching reads no memory and makes no CUDA call; it fails if the tag is of weights that this plan cannot run.
 */
BLOCKSCALE_API blockscale_status blockscale_weights_tag(const blockscale_weights* weights, int64_t* tag);
BLOCKSCALE_API blockscale_status blockscale_weights_attach(const blockscale_plan* plan, void* storage, int64_t tag,
                                                           blockscale_weights** weights);

/* Copies one matrix back with linear scales, and blocks. `output` and `bias`, which may be NULL, are all in host memory
 * or all on the weights' GPU. `index` is a GEMM's group; expert e of a layer has its gate at 3e, its up at 3e + 1 and
 * its down at 3e + 2, or without a gate its up at 2e and its down at 2e + 1. The bytes are the source's, but for blocks
 * whose values are all zeros. */
BLOCKSCALE_API blockscale_status blockscale_weights_unpack(const blockscale_weights* weights, int64_t index,
                                                           const blockscale_matrix* output, float* bias);

/* A weight matrix [out, in] and its bias. Each array is in host memory or on the plan's GPU, where no stream may still
 * be writing it. The GPU packs if it holds any codes or scales, which is far quicker. */
typedef struct blockscale_linear {
  size_t size;
  const blockscale_matrix* weight;
  const float* bias; /* [out] or NULL */
} blockscale_linear;

/* ---- Dense and grouped GEMM: output[rows of g] = input[rows of g] * weight[g]^T + bias[g] ---- */

typedef struct blockscale_gemm_desc {
  size_t size;
  blockscale_device device;
  blockscale_format format;
  blockscale_dtype dtype; /* of input and output */
  int32_t has_bias;
  int64_t n;
  int64_t k;
  int64_t groups;     /* 0 for a dense GEMM */
  const char* kernel; /* NULL, or the name of a kernel to force */
  blockscale_activations activations;
  int32_t batch_invariant; /* if not 0, a row's bits do not depend on the rest of its batch */
  /* BLOCKSCALE_ACTIVATIONS_NVFP4_STATIC needs it: a checkpoint's input_scale, or 1 / its input_global_scale. */
  double input_scale;
} blockscale_gemm_desc;

BLOCKSCALE_API blockscale_status blockscale_gemm_plan(const blockscale_gemm_desc* desc, blockscale_plan** plan);

/* Packs one linear per group (one if dense), and blocks until that is done; the sources may then be freed.
 * `storage` is blockscale_plan_packed_bytes of idle memory on the plan's device, aligned to 256 bytes (64 on the CPU),
 * that outlives the weights; with NULL the weights own their memory. */
BLOCKSCALE_API blockscale_status blockscale_gemm_pack(const blockscale_plan* plan, const blockscale_linear* linears,
                                                      int64_t count, void* storage, blockscale_weights** weights);

typedef struct blockscale_gemm_args {
  size_t size;
  const blockscale_weights* weights;
  int64_t m;
  const void* input;    /* [m, k]; on a GPU, rows start at multiples of 16 bytes */
  int64_t input_stride; /* in elements */
  void* output;         /* [m, n] */
  int64_t output_stride;
  /* Grouped only: [groups] row counts, on the plan's device. A negative size counts as 0, the groups are cut off at
   * m, and rows after the last group become zeros. */
  const int32_t* group_sizes;
  void* workspace;
  int64_t workspace_bytes;
  void* stream;
  /* The epilogue, in FP32: output = alpha * (input * weight^T + bias) + beta * c. Zeros here leave it out. */
  const float* alpha; /* in host memory, read during the call; NULL means 1 */
  double beta;
  const void* c;                 /* [m, n] of the output's type, or the output itself; not read if beta is 0 */
  int64_t c_stride;              /* in elements */
  blockscale_dtype output_dtype; /* BF16, F16 or F32; 0 means the description's */
  blockscale_recipe recipe;      /* for scaled_output; 0 means BLOCKSCALE_MX_RCEIL or BLOCKSCALE_NVFP4_MODELOPT */
  /* If not NULL, it also gets what blockscale_quantize makes of the output. It is [m, n], in the device's memory. An
   * NVFP4 one's global scale is read, not computed. */
  const blockscale_matrix* scaled_output;
} blockscale_gemm_args;

BLOCKSCALE_API blockscale_status blockscale_gemm_run(const blockscale_plan* plan, const blockscale_gemm_args* args);

/* ---- The mixture-of-experts layer ----
 *
 * expert(x) = down(f(g) * (u + up_offset)), g = min(gate(x), limit), u = clamp(up(x), +-limit)
 * output[t] = sum over j of topk_weights[t, j] * expert[topk_ids[t, j]](input[t]), plus
 *             shared_weights[t] * shared(input[t])
 */

/* The gate's function f. */
typedef int32_t blockscale_activation_function;
enum {
  BLOCKSCALE_SILU = 0,      /* g * sigmoid(alpha * g), which makes the expert a SwiGLU */
  BLOCKSCALE_GELU_TANH = 1, /* g / 2 * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))); Gemma 4 */
  BLOCKSCALE_GELU = 2,      /* g / 2 * (1 + erf(g / sqrt(2))) */
  BLOCKSCALE_RELU2 = 3,     /* max(g, 0)^2; Nemotron-3, without a gate */
  BLOCKSCALE_SITU = 4       /* situ_beta * tanh(g / situ_beta) * sigmoid(g); Kimi K3 */
};

typedef struct blockscale_moe_desc {
  size_t size;
  blockscale_device device;
  blockscale_format format;
  blockscale_dtype dtype; /* of input and output */
  int32_t has_bias;
  int64_t experts;
  int64_t top_k;
  int64_t hidden;
  int64_t intermediate;
  int64_t shared_intermediate; /* the shared expert's width; 0 for none */
  double swiglu_alpha;         /* 0 means 1; gpt-oss has 1.702 */
  double swiglu_limit;         /* 0 means no clamp; gpt-oss has 7 */
  double swiglu_up_offset;     /* gpt-oss has 1 */
  const char* kernel;          /* NULL, or the name of a kernel to force */
  blockscale_activations activations;
  int32_t batch_invariant; /* if not 0, a row's bits do not depend on the rest of its batch */
  /* The limit and the offset apply to any function. Only SiLU has an alpha. */
  blockscale_activation_function activation_function;
  int32_t ungated;          /* if not 0, expert(x) = down(f(min(up(x), limit))), where f must be BLOCKSCALE_RELU2 */
  int32_t clamp_after;      /* if not 0, min(f(gate(x)), limit) takes the place of f(g); Step-3.7 */
  int32_t weights_on_input; /* if not 0, a term is expert(weight * input); only with a gate and no bias; Llama 4 */
  double situ_beta;         /* SiTU needs it; Kimi K3 has 4 */
  double situ_linear_beta;  /* SiTU only: if not 0, u becomes this times tanh(u / this); Kimi K3 has 25 */
  /* A shared expert that differs in these, or whose width is no multiple of `intermediate`, takes launches of its own.
   */
  double shared_swiglu_limit;      /* 0 means swiglu_limit, and infinity no clamp */
  blockscale_format shared_format; /* 0 means `format`; `activations` applies to it where it goes with that format */
  int32_t reserved;                /* 0 */
  /* BLOCKSCALE_ACTIVATIONS_NVFP4_STATIC needs both: the largest input_scale of any gate or up, and of any down. */
  double input_scale;
  double hidden_scale;
} blockscale_moe_desc;

BLOCKSCALE_API blockscale_status blockscale_moe_plan(const blockscale_moe_desc* desc, blockscale_plan** plan);

/* Interleaved gate and up rows (gpt-oss) are two matrices with doubled strides. */
typedef struct blockscale_expert {
  size_t size;
  const blockscale_linear* gate; /* [intermediate, hidden], or NULL if the plan is ungated */
  const blockscale_linear* up;   /* [intermediate, hidden] */
  const blockscale_linear* down; /* [hidden, intermediate] */
} blockscale_expert;

/* As blockscale_gemm_pack. `experts` holds the routed experts, then the shared one if the plan has one. */
BLOCKSCALE_API blockscale_status blockscale_moe_pack(const blockscale_plan* plan, const blockscale_expert* experts,
                                                     int64_t count, void* storage, blockscale_weights** weights);

typedef struct blockscale_moe_args {
  size_t size;
  const blockscale_weights* weights;
  int64_t tokens;
  const void* input;    /* [tokens, hidden]; on a GPU, input and output rows start at multiples of 16 bytes */
  int64_t input_stride; /* in elements */
  void* output;         /* [tokens, hidden] */
  int64_t output_stride;
  /* [tokens, top_k]. An id outside [0, experts) adds nothing, whatever its weight; a repeated id counts each time. */
  const void* topk_ids;
  const float* topk_weights;
  void* workspace;
  int64_t workspace_bytes;
  void* stream;
  blockscale_dtype ids_dtype;  /* I32 or I64; 0 means I32 */
  int32_t reserved;            /* 0 */
  const float* shared_weights; /* [tokens], such as the sigmoid of Qwen's shared_expert_gate; NULL means 1 */
  /* If not NULL, the call starts from the router's logits: it does what blockscale_route does with these, to the same
   * bits, and uses the result. topk_ids and topk_weights above are then NULL. For a few tokens this spares a launch. */
  const blockscale_route_args* route;
} blockscale_moe_args;

BLOCKSCALE_API blockscale_status blockscale_moe_run(const blockscale_plan* plan, const blockscale_moe_args* args);

/* ---- Checkpoints: the block-scaled weights of a model on disk, whatever its dialect ---- */

typedef struct blockscale_checkpoint blockscale_checkpoint;

/* A Hugging Face model folder or the name of a cached one, a .safetensors file or a .gguf file. Reads headers and
 * configs, and no weights. A checkpoint may be shared between threads, and the strings that it gives live as long as it
 * does. */
BLOCKSCALE_API blockscale_status blockscale_checkpoint_open(const char* path, blockscale_checkpoint** checkpoint);
BLOCKSCALE_API void blockscale_checkpoint_close(blockscale_checkpoint* checkpoint);

/* The weights that are quantized in any way, sorted, each named as it is when not quantized. NULL follows the last. */
BLOCKSCALE_API blockscale_status blockscale_checkpoint_names(const blockscale_checkpoint* checkpoint,
                                                             const char* const** names);

typedef struct blockscale_stored_weight {
  size_t size;
  blockscale_format format;
  int32_t global_scale_divides;
  int64_t stack; /* how many experts' matrices it holds; 0 if it is one matrix */
  int64_t rows;
  int64_t cols;
  const char* codes_tensor; /* the tensors that hold it */
  const char* scales_tensor;
  const char* global_scale_tensor; /* or NULL */
  const char* dialect;             /* such as "modelopt" or "compressed-tensors" */
  int64_t tile_rows;               /* what each of the file's scales covers */
  int64_t tile_cols;
} blockscale_stored_weight;

/* Set `size` first. BLOCKSCALE_UNSUPPORTED if the weight is sound but in none of the formats. */
BLOCKSCALE_API blockscale_status blockscale_checkpoint_describe(const blockscale_checkpoint* checkpoint,
                                                                const char* name, blockscale_stored_weight* weight);

typedef struct blockscale_read_args {
  size_t size;
  const char* name;
  int64_t index; /* in the stack */
  int64_t first_row;
  int64_t row_step;                /* 0 means 1 */
  int64_t first_col;               /* a multiple of the block */
  const blockscale_matrix* output; /* in host memory, with linear scales; its shape says how much is read */
} blockscale_read_args;

/* Copies part of a matrix, and touches no other rows of the file. */
BLOCKSCALE_API blockscale_status blockscale_checkpoint_read(const blockscale_checkpoint* checkpoint,
                                                            const blockscale_read_args* args);

/* ---- The rules of quantizing a model, for a program that holds the model itself ---- */

/* Each function takes one JSON object and gives another, which lives until this thread's next call of either.
 * docs/checkpoints.md lists their keys. */

/* Chooses the dialect, the modules to quantize, and those that share an NVFP4 global scale. */
BLOCKSCALE_API blockscale_status blockscale_quantization_plan(const char* request, const char** answer);

/* Gives the quantization_config of a model whose modules are quantized as the request says. */
BLOCKSCALE_API blockscale_status blockscale_quantization_config(const char* request, const char** answer);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSCALE_BLOCKSCALE_H */
