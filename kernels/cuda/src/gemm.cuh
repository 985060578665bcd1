// What all matrix products share: dealing tiles out to blocks, and writing results.
#pragma once
#include "common.cuh"

// Every product takes the same parameters. x is float32, or what `split` made of it.
#define GEMM_PARAMS                                                                                              \
  float *dst, i64 dstStride, const void *x, i64 xStride, const float *offsets, i64, const float *bias,           \
      i64 biasStride, const void *w, i64 rows, i64 count, i64 out, i64 in, i64 accumulate
#define GEMM_ARGS                                                                                                \
  Gemm {                                                                                                         \
    dst, dstStride, x, xStride, {offsets, int(rows), int(count)}, bias, biasStride, w, int(out), int(in),        \
        accumulate != 0                                                                                          \
  }

// Groups says which rows belong to each matrix of the stack. Without offsets, one has them all.
struct Groups {
  const float* offsets;
  int rows, count;

  INLINE int start(int i) const {
    if (!offsets) return i ? rows : 0;
    return min(max(int(offsets[min(i, count)]), 0), rows);
  }
};

// Tile is one block's part of dst.
struct Tile {
  int matrix, row, col, rows, cols;
};

struct Gemm {
  float* dst;
  i64 dstStride;
  const void* x;
  i64 xStride;
  Groups groups;
  const float* bias;
  i64 biasStride;
  const void* w;
  int out, in;
  bool accumulate;

  // tile finds this block's work. The host does not know the groups' sizes, so it launches the most
  // blocks that could be needed, and the spare ones get no rows. Neighbouring blocks share rows of x.
  INLINE Tile tile(int height, int width) const {
    int across = (out + width - 1) / width, band = blockIdx.x / across, col = blockIdx.x % across * width;
    ROLLED for (int base = 0; base < groups.count; base += WARP) {
      int i = base + threadIdx.x % WARP, begin = groups.start(i), n = max(groups.start(i + 1) - begin, 0);
      int bands = (n + height - 1) / height, bandsSoFar = warpPrefix(bands);
      if (u32 beyond = __ballot_sync(ALL_LANES, band < bandsSoFar)) {
        int lane = __ffs(beyond) - 1, skipped = (band - (bandsSoFar - bands)) * height;
        return {base + lane, __shfl_sync(ALL_LANES, begin + skipped, lane), col,
                __shfl_sync(ALL_LANES, min(n - skipped, height), lane), min(out - col, width)};
      }
      band -= __shfl_sync(ALL_LANES, bandsSoFar, WARP - 1);
    }
    return {};
  }

  // write finishes four neighbouring results, at row i and column j of the tile.
  INLINE void write(const Tile& t, int i, int j, Quad q) const {
    if (i >= t.rows || j >= t.cols) return;
    float* p = dst + (t.row + i) * dstStride + t.col + j;
    if (bias) q.add(Quad::load(bias + t.matrix * biasStride + t.col + j, t.cols - j));
    if (accumulate) q.add(Quad::load(p, t.cols - j));
    q.store(p, t.cols - j);
  }
};
