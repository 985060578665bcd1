// The product in plain float32, for weights that the tensor cores cannot take exactly or cannot
// load: F16, F32, and BF16 rows that are not a multiple of 16 bytes.
#include "gemm.cuh"

INLINE float weight(const void* w, i64 i, int dtype) {
  if (dtype == F32) return static_cast<const float*>(w)[i];
  u16 bits = static_cast<const u16*>(w)[i];
  return dtype == BF16 ? fromBF16(bits) : fromHalf(bits);
}

constexpr int SIDE = 64, DEPTH = 32;

// 256 threads compute 4 x 4 results each.
KERNEL gemmFloat(GEMM_PARAMS, i64 dtype) {
  __shared__ __align__(16) float xs[DEPTH][SIDE + 4], ws[DEPTH][SIDE + 4];
  Gemm g = GEMM_ARGS;
  Tile t = g.tile(SIDE, SIDE);
  if (!t.rows) return;

  int row = threadIdx.x / 16 * 4, col = threadIdx.x % 16 * 4;
  Quad sums[4] = {};
  ROLLED for (int k0 = 0; k0 < in; k0 += DEPTH) {
    FOR_LANES(n, SIDE * DEPTH) {
      int i = n / DEPTH, k = k0 + n % DEPTH;
      xs[k - k0][i] = i < t.rows && k < in ? static_cast<const float*>(x)[(t.row + i) * xStride + k] : 0;
      ws[k - k0][i] = i < t.cols && k < in ? weight(w, (t.matrix * out + t.col + i) * in + k, dtype) : 0;
    }
    __syncthreads();
    Quad step[4] = {};  // short sums round less than one long one
#pragma unroll 4
    for (int k = 0; k < DEPTH; k++) {
      Quad a = *reinterpret_cast<Quad*>(&xs[k][row]), b = *reinterpret_cast<Quad*>(&ws[k][col]);
      for (int i = 0; i < 4; i++) step[i].add(b, a.v[i]);
    }
    for (int i = 0; i < 4; i++) sums[i].add(step[i]);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 4; i++) g.write(t, row + i, col, sums[i]);
}
