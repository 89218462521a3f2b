/* Gradients through packed weights, which stay frozen. They read the very bytes that the forward call does.
 * blockscale.h's rules on structs and streams hold here too. Only plans for a GPU have them.
 *
 * All rows are of the plan's type, and start at multiples of 16 bytes. Strides are in elements. Where the plan
 * quantizes activations, a gradient passes through that rounding unchanged.
 */
#ifndef BLOCKSCALE_BACKWARD_H
#define BLOCKSCALE_BACKWARD_H

#include "blockscale.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For either call below, with that many rows or tokens. */
BLOCKSCALE_API blockscale_status blockscale_backward_workspace_bytes(const blockscale_plan* plan,
                                                                     const blockscale_weights* weights, int64_t rows,
                                                                     int64_t* bytes);

/* grad_input = grad_output * weight */
typedef struct blockscale_gemm_backward_args {
  size_t size;
  const blockscale_weights* weights;
  int64_t m;
  const void* grad_output; /* [m, n] */
  int64_t grad_output_stride;
  void* grad_input; /* [m, k] */
  int64_t grad_input_stride;
  const int32_t* group_sizes; /* as in blockscale_gemm_args */
  void* workspace;
  int64_t workspace_bytes;
  void* stream;
} blockscale_gemm_backward_args;

BLOCKSCALE_API blockscale_status blockscale_gemm_backward(const blockscale_plan* plan,
                                                          const blockscale_gemm_backward_args* args);

/* It computes gate and up again, so the forward call need keep nothing but its own arguments. */
typedef struct blockscale_moe_backward_args {
  size_t size;
  const blockscale_weights* weights;
  /* These are what blockscale_moe_args had. */
  int64_t tokens;
  const void* input;
  int64_t input_stride;
  const void* topk_ids;
  const float* topk_weights;
  const float* shared_weights;
  blockscale_dtype ids_dtype;
  int32_t reserved;        /* 0 */
  const void* grad_output; /* [tokens, hidden] */
  int64_t grad_output_stride;
  void* grad_input; /* [tokens, hidden] */
  int64_t grad_input_stride;
  float* grad_topk_weights;   /* [tokens, top_k] or NULL; 0 for an id outside the layer */
  float* grad_shared_weights; /* [tokens] or NULL */
  void* workspace;
  int64_t workspace_bytes;
  void* stream;
} blockscale_moe_backward_args;

BLOCKSCALE_API blockscale_status blockscale_moe_backward(const blockscale_plan* plan,
                                                         const blockscale_moe_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSCALE_BACKWARD_H */
