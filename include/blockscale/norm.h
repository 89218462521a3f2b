/* RMSNorm and LayerNorm fused with quantizing, and their backward pass.
 * blockscale.h's rules on structs and streams hold here too, and every pointer to data is to the device's memory.
 * On a GPU, gamma, beta and the rows of every array of `dtype` start at multiples of 16 bytes, as do rows of FP8 codes.
 */
#ifndef BLOCKSCALE_NORM_H
#define BLOCKSCALE_NORM_H

#include "blockscale.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t blockscale_norm_kind;
enum {
  BLOCKSCALE_RMS_NORM = 0,   /* y = (x * rsigma) * gamma */
  BLOCKSCALE_LAYER_NORM = 1, /* y = ((x - mean) * rsigma) * gamma + beta */
  BLOCKSCALE_NO_NORM = 2     /* y = x: quantizes weights and gradients in both directions */
};

/* Normalises each row in FP32, and quantizes the result along rows, down columns, or both. The shape is the outputs'.
 * The row-wise result has the same bits with and without the column-wise one. */
typedef struct blockscale_norm_args {
  size_t size;
  blockscale_device device;
  blockscale_dtype dtype; /* of input, residual, sum, gamma and beta */
  blockscale_norm_kind kind;
  int32_t zero_centered_gamma; /* nonzero multiplies by 1 + gamma */
  int32_t f32_intermediate;    /* nonzero quantizes y as it is; zero rounds it to `dtype` first */
  blockscale_recipe recipe;    /* 0 means BLOCKSCALE_MX_RCEIL */
  double epsilon;              /* 0 means 1e-5 */
  const void* input;
  int64_t input_stride; /* in elements */
  /* With a residual, x is input + residual rounded to `dtype`, and is written to `sum`, which may be either of them. */
  const void* residual;
  int64_t residual_stride;
  void* sum;
  int64_t sum_stride;
  const void* gamma; /* [cols] */
  const void* beta;  /* [cols] or NULL; LayerNorm only */
  /* Any format, or NULL. NVFP4's global scale is read, not computed. */
  const blockscale_matrix* rowwise;
  /* NULL, or MXFP8 (the same as `rowwise`, if that is given) with blocks of 32 rows; the last block may be short. The
   * codes are [rows, cols], not transposed. Linear scales are [ceil(rows / 32), cols]. Tiled ones are those of the
   * transposed matrix, and take cols rounded up to 128 times ceil(rows / 32) rounded up to 4 bytes. */
  const blockscale_matrix* columnwise;
  float* rsigma; /* out: [rows], 1 / sqrt(variance + epsilon); not for BLOCKSCALE_NO_NORM */
  float* mean;   /* out: [rows]; LayerNorm only */
  void* stream;
  /* In place of rowwise and columnwise, for inference: y itself, as [rows, cols] of `dtype`. cols is a multiple of 16,
   * and rsigma and mean may be NULL. */
  void* output;
  int64_t output_stride;
  int64_t rows;
  int64_t cols;
} blockscale_norm_args;

BLOCKSCALE_API blockscale_status blockscale_norm(const blockscale_norm_args* args);

/* The gradients, from that of y. Sums over rows are made in a fixed order, so a device always gives the same bits. */
typedef struct blockscale_norm_backward_args {
  size_t size;
  blockscale_device device;
  blockscale_dtype dtype; /* of input, gamma, grad_output and grad_input */
  blockscale_norm_kind kind;
  int32_t zero_centered_gamma;
  int64_t rows;
  int64_t cols;         /* a multiple of 16 */
  const void* input;    /* x: the forward pass's `sum`, if it had one */
  int64_t input_stride; /* in elements */
  const void* gamma;
  const float* rsigma;
  const float* mean; /* LayerNorm only */
  const void* grad_output;
  int64_t grad_output_stride;
  void* grad_input;
  int64_t grad_input_stride;
  float* grad_gamma; /* out: [cols] */
  float* grad_beta;  /* out: [cols] or NULL; LayerNorm only */
  void* workspace;   /* aligned to 256 bytes; its contents never matter */
  int64_t workspace_bytes;
  void* stream;
} blockscale_norm_backward_args;

/* Looks at the shape and types alone. */
BLOCKSCALE_API blockscale_status blockscale_norm_backward_workspace_bytes(const blockscale_norm_backward_args* args,
                                                                          int64_t* bytes);

BLOCKSCALE_API blockscale_status blockscale_norm_backward(const blockscale_norm_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSCALE_NORM_H */
