/* Products of two block-scaled matrices, neither of them packed: what training multiplies.
 * blockscale.h's rules on structs and streams hold here too, and every pointer to data is to the device's memory.
 */
#ifndef BLOCKSCALE_MATMUL_H
#define BLOCKSCALE_MATMUL_H

#include "blockscale.h"

#ifdef __cplusplus
extern "C" {
#endif

/* output = alpha * A * B^T + beta * c + bias, summed in FP32. A is [m, k] and B is [n, k], with blocks along k.
 *
 * A column-wise operand is MXFP8 stored as [k, m] or [k, n], with blocks of 32 down its columns, as blockscale_norm
 * writes it. If both are column-wise, k need not be a multiple of 32. */
typedef struct blockscale_product {
  size_t size;
  const blockscale_matrix* a;
  const blockscale_matrix* b;
  int32_t a_columnwise;
  int32_t b_columnwise;
  const float* alpha; /* in host memory, read during the call; NULL means 1 */
  double beta;
  const void* c;     /* [m, n] of the output's type, or the output itself; not read if beta is 0 */
  int64_t c_stride;  /* in elements */
  const float* bias; /* [n] or NULL */
  void* output;      /* [m, n] */
  int64_t output_stride;
  /* If not NULL, it gets what blockscale_quantize makes of the output, and `output` may then be NULL. It is [m, n],
   * with blocks along n. An NVFP4 one's global scale is read, not computed. */
  const blockscale_matrix* scaled_output;
  blockscale_recipe recipe; /* for it; 0 means BLOCKSCALE_MX_RCEIL or BLOCKSCALE_NVFP4_MODELOPT */
  int32_t reserved;
  /* If not 0, that operand is given as values of this type, and the call quantizes them to its format, an MXFP8, with
   * scales rounded up. Its `codes` and their stride in bytes are the values', and its `scales` are not read. On a GPU
   * its rows start at multiples of 16 bytes. */
  blockscale_dtype a_unquantized;
  blockscale_dtype b_unquantized;
  /* If `groups` is not 0, `group_sizes` cuts the rows that `a` stores. Only the device reads it. A negative size counts
   * as 0, the groups are cut off at the last row, and all scales are linear. `bias` is [groups, n].
   * - If `a` is row-wise, `b` is a stack: each group's own matrix, one below the other, in whole blocks. Rows of the
   * output after the last group become zeros.
   * - If both are column-wise, the same sizes cut `b`, each rounded up to a multiple of 32. The output and `c` are
   *   stacks, [groups * m, n], and an empty group's sums are 0. */
  int64_t groups;
  const int32_t* group_sizes;
} blockscale_product;

/* One product, or a group of independent ones. Each has its own shape; every `b` has the same format. */
typedef struct blockscale_matmul_args {
  size_t size;
  blockscale_device device;
  blockscale_dtype dtype;             /* of the outputs */
  const blockscale_product* products; /* [count], in host memory */
  int64_t count;
  void* workspace; /* aligned to 256 bytes; its contents never matter */
  int64_t workspace_bytes;
  void* stream;
  /* If not 0, products of MXFP8 by E4M3 may run on FP8 tensor cores that have no block scales, as Hopper's are. Each
   * 128 values along k then share their largest scale, and are summed to about 14 bits. docs/training.md has the
   * errors. */
  int32_t may_fold;
  int32_t reserved;
} blockscale_matmul_args;

/* Looks at the shapes and types alone, and at which of `output` and `scaled_output` are NULL. */
BLOCKSCALE_API blockscale_status blockscale_matmul_workspace_bytes(const blockscale_matmul_args* args, int64_t* bytes);

BLOCKSCALE_API blockscale_status blockscale_matmul(const blockscale_matmul_args* args);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSCALE_MATMUL_H */
