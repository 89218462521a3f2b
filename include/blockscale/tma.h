/* blockscale's TMA planner: the tensor map for one operand of an MMA tile, and the copies that each CTA of a cluster
 * issues with it. docs/tma.md explains the terms and lists the rules. blockscale.h's conventions hold, and a struct
 * that a call fills in needs its `size` set too. Only blockscale_tma_encode needs a GPU.
 */
#ifndef BLOCKSCALE_TMA_H
#define BLOCKSCALE_TMA_H

#include "blockscale/blockscale.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A is M x K, B is N x K and C is M x N. SFA and SFB are the scales of A and B, in the tiled layout. */
typedef int32_t blockscale_tma_operand;
enum {
  BLOCKSCALE_TMA_A = 1,
  BLOCKSCALE_TMA_B = 2,
  BLOCKSCALE_TMA_SFA = 3,
  BLOCKSCALE_TMA_SFB = 4,
  BLOCKSCALE_TMA_C = 5
};

typedef int32_t blockscale_tma_transfer;
enum {
  BLOCKSCALE_TMA_USUAL = 0, /* C is stored; the others are multicast in a cluster, and loaded without one */
  BLOCKSCALE_TMA_LOAD = 1,
  BLOCKSCALE_TMA_MULTICAST = 2,
  BLOCKSCALE_TMA_GATHER4 = 3,
  BLOCKSCALE_TMA_MULTICAST_GATHER4 = 4,
  BLOCKSCALE_TMA_STORE = 5,
  BLOCKSCALE_TMA_SCATTER4 = 6
};

typedef int32_t blockscale_tma_swizzle;
enum {
  BLOCKSCALE_TMA_SWIZZLE_WIDEST = 0, /* that divides the tile's contiguous side */
  BLOCKSCALE_TMA_SWIZZLE_NONE = 1,
  BLOCKSCALE_TMA_SWIZZLE_32B = 2,
  BLOCKSCALE_TMA_SWIZZLE_64B = 3,
  BLOCKSCALE_TMA_SWIZZLE_128B = 4
};

/* The first five are blockscale_dtype's. */
typedef int32_t blockscale_tma_type;
enum {
  BLOCKSCALE_TMA_BF16 = 1,
  BLOCKSCALE_TMA_F16 = 2,
  BLOCKSCALE_TMA_F32 = 3,
  BLOCKSCALE_TMA_I32 = 4,
  BLOCKSCALE_TMA_I64 = 5,
  BLOCKSCALE_TMA_F64 = 6,
  BLOCKSCALE_TMA_TF32 = 7,
  BLOCKSCALE_TMA_U8 = 8,
  BLOCKSCALE_TMA_U16 = 9,
  BLOCKSCALE_TMA_U32 = 10,
  BLOCKSCALE_TMA_U64 = 11,
  BLOCKSCALE_TMA_E4M3 = 12,
  BLOCKSCALE_TMA_E5M2 = 13,
  BLOCKSCALE_TMA_E2M1 = 14,
  BLOCKSCALE_TMA_E2M1_PADDED = 15, /* 16 values take 16 bytes of shared memory, as FP4 x FP8 products need */
  BLOCKSCALE_TMA_UE4M3 = 16,       /* a scale for 16 values */
  BLOCKSCALE_TMA_UE8M0 = 17        /* a scale for 32 values */
};

enum { BLOCKSCALE_TMA_MAX_RANK = 5, BLOCKSCALE_TMA_MAX_MODES = 8, BLOCKSCALE_TMA_MAP_BYTES = 128 };

/* One mode of a layout, as in CuTe's extent:stride. The stride is in elements. */
typedef struct blockscale_tma_mode {
  int64_t extent;
  int64_t stride;
} blockscale_tma_mode;

/* The fields up to tile_k are required. */
typedef struct blockscale_tma_desc {
  size_t size;
  int32_t arch; /* 90 for compute capability 9.0 */
  blockscale_tma_operand operand;
  int64_t rows;
  int64_t cols; /* for scales, the K of the matrix that they scale */
  blockscale_tma_type type;
  int32_t tile_m; /* the MMA tile, which a pair of CTAs shares */
  int32_t tile_n;
  int32_t tile_k;
  int32_t cluster_m; /* in CTAs; both 0 for no cluster */
  int32_t cluster_n;
  int32_t ctas_per_mma; /* 1 or 2; 0 means 1 */
  blockscale_tma_transfer transfer;
  int64_t batches;      /* with 0 the map has no such dimension */
  int64_t stride_bytes; /* between rows; between columns if column-major; between rows of tiles for scales */
  int64_t batch_stride_bytes;
  int32_t column_major;
  blockscale_tma_type internal_type; /* of the map; by default U8 for E2M1, U16 for scales, else `type` */
  /* One CTA's share of a stage in shared memory, before the swizzle. Each list runs fastest first and ends at an extent
   * of 0. Both empty gives the layout that the tensor cores read. A column of scales is a block. */
  blockscale_tma_mode row_modes[BLOCKSCALE_TMA_MAX_MODES];
  blockscale_tma_mode col_modes[BLOCKSCALE_TMA_MAX_MODES];
  blockscale_tma_swizzle swizzle;
  int32_t l2_promotion_bytes; /* 0, 64, 128 or 256 */
  int32_t fill_nan;           /* nonzero loads NaN in place of zeros from outside the tensor */
  int32_t reserved;           /* 0 */
} blockscale_tma_desc;

typedef struct blockscale_tma blockscale_tma;

/* A refusal's sentence ends with the name of the rule that was broken. */
BLOCKSCALE_API blockscale_status blockscale_tma_plan(const blockscale_tma_desc* desc, blockscale_tma** plan);
BLOCKSCALE_API void blockscale_tma_destroy(blockscale_tma* plan);

typedef int32_t blockscale_tma_axis;
enum {
  BLOCKSCALE_TMA_ROW = 0,
  BLOCKSCALE_TMA_COL = 1,
  BLOCKSCALE_TMA_BATCH = 2,
  BLOCKSCALE_TMA_SCALE_TILE = 3 /* the 512 bytes of a tile of scales; a CTA's share starts at 0 */
};

typedef struct blockscale_tma_info {
  size_t size;
  /* The arguments of cuTensorMapEncodeTiled, innermost first. Nothing is interleaved, and element strides are 1. */
  int32_t data_type; /* a CUtensorMapDataType */
  int32_t rank;
  uint64_t extents[BLOCKSCALE_TMA_MAX_RANK];
  uint64_t strides_bytes[BLOCKSCALE_TMA_MAX_RANK]; /* the first is 0, and the driver takes the rest */
  uint32_t box[BLOCKSCALE_TMA_MAX_RANK];
  int32_t swizzle_bytes; /* 0, 32, 64 or 128 */
  /* For a share that starts at position p of axes[d], a copy's coordinate d is p * multipliers[d] / divisors[d], plus
   * its coordinate in a share that starts at 0. */
  blockscale_tma_axis axes[BLOCKSCALE_TMA_MAX_RANK];
  int32_t multipliers[BLOCKSCALE_TMA_MAX_RANK];
  int32_t divisors[BLOCKSCALE_TMA_MAX_RANK];
  blockscale_tma_transfer transfer;
  int32_t address_alignment;
  int32_t smem_alignment;
  int32_t smem_bytes; /* of one stage in one CTA */
  int32_t copies;     /* that each CTA issues for a stage */
  int32_t copy_bytes; /* that one copy signals to each receiver */
  int32_t ctas;
  int32_t slices;           /* the CTAs that share a box */
  int32_t release_count;    /* the MMAs that must finish with a stage before it is refilled */
  int32_t portable_cluster; /* if 0, the kernel needs cudaFuncAttributeNonPortableClusterSizeAllowed */
  int32_t reserved;
} blockscale_tma_info;

BLOCKSCALE_API blockscale_status blockscale_tma_get_info(const blockscale_tma* plan, blockscale_tma_info* info);

typedef struct blockscale_tma_cta {
  size_t size;
  int32_t m; /* its MMA tile, within the cluster's */
  int32_t n;
  int32_t first_row; /* of its share, within the MMA tile */
  int32_t slice;
  int32_t barrier_rank;    /* whose barrier counts the bytes that it receives */
  int32_t expected_bytes;  /* on its own barrier, for this operand */
  uint32_t multicast_mask; /* the ranks that receive its copies */
  uint32_t release_mask;   /* the ranks whose loads of A or B reach it or its partner */
} blockscale_tma_cta;

/* Ranks run fastest along M, as %cluster_ctarank does along x. */
BLOCKSCALE_API blockscale_status blockscale_tma_get_cta(const blockscale_tma* plan, int32_t rank,
                                                        blockscale_tma_cta* cta);

typedef struct blockscale_tma_copy {
  size_t size;
  int32_t smem_offset; /* bytes from the stage's start, the same in every receiver */
  /* For gather4 and scatter4, coordinate 1 is the first of four places in your list of rows. */
  int32_t coordinates[BLOCKSCALE_TMA_MAX_RANK];
} blockscale_tma_copy;

/* The index-th copy that a CTA issues when its MMA tile is the operand's tile (tile_row, tile_col) of a batch. */
BLOCKSCALE_API blockscale_status blockscale_tma_get_copy(const blockscale_tma* plan, int32_t rank, int32_t index,
                                                         int64_t tile_row, int64_t tile_col, int64_t batch,
                                                         blockscale_tma_copy* copy);

/* Writes the CUtensorMap of a tensor at `address` on `device` to BLOCKSCALE_TMA_MAP_BYTES of host memory. */
BLOCKSCALE_API blockscale_status blockscale_tma_encode(const blockscale_tma* plan, blockscale_device device,
                                                       const void* address, void* map);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSCALE_TMA_H */
