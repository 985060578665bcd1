// The product of bf16 weights on tensor cores. Activations are first split into PARTS bf16 values
// that add up to them: hi and lo keep 16 bits of each, and hi alone is plain bf16.
#pragma once
#include "gemm.cuh"

INLINE u32 packBF16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// One block splits one row of x into dst [rows, parts, in], unless the row is in no group.
KERNEL split(u16* dst, const float* x, i64 xStride, const float* offsets, i64, i64 rows, i64 count, i64 in,
             i64 parts) {
  Groups groups{offsets, int(rows), int(count)};
  if (blockIdx.x < groups.start(0) || blockIdx.x >= groups.start(count)) return;
  FOR_QUADS(j, in) {
    Quad q = Quad::load(x + blockIdx.x * xStride + j, 4);
    ROLLED for (int part = 0; part < parts; part++) {
      u32 a = packBF16(q.v[0], q.v[1]), b = packBF16(q.v[2], q.v[3]);
      *reinterpret_cast<uint2*>(dst + (blockIdx.x * parts + part) * in + j) = {a, b};
      q.add({{__uint_as_float(a << 16), __uint_as_float(a & 0xffff0000), __uint_as_float(b << 16),
              __uint_as_float(b & 0xffff0000)}},
            -1);
    }
  }
}

// copyAsync starts a copy of 16 bytes to shared memory, or of zeros if the source is not valid.
INLINE void copyAsync(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

INLINE void loadFragment(u32 (&f)[4], u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(from)
               : "memory");
}

// mma adds a [16, 16] times the transpose of b [8, 16] to c.
INLINE void mma(Quad& c, const u32 (&a)[4], const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c.v[0]), "+f"(c.v[1]), "+f"(c.v[2]), "+f"(c.v[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// TensorGemm computes a tile of HEIGHT x 128 with four warps, each of which takes 64 rows. Slices of x
// and w, 64 deep, pass through a ring of STAGES buffers in shared memory. A row of a slice is eight
// chunks of 16 bytes, and chunk c of row r sits at c ^ (r % 8), which avoids bank conflicts.
template <int HEIGHT, int PARTS, int STAGES> struct TensorGemm {
  static constexpr int THREADS = 128, WIDTH = 128, DEPTH = 64, ROW_BYTES = 2 * DEPTH;
  static constexpr int WARP_ROWS = 64, WARPS_ACROSS = THREADS / WARP * WARP_ROWS / HEIGHT;
  static constexpr int WARP_COLS = WIDTH / WARPS_ACROSS, DOWN = WARP_ROWS / 16, ACROSS = WARP_COLS / 8;
  static constexpr int PART_BYTES = HEIGHT * ROW_BYTES, STAGE_BYTES = PARTS * PART_BYTES + WIDTH * ROW_BYTES;

  const Gemm g;
  const Tile t = g.tile(HEIGHT, WIDTH);
  const int lane = threadIdx.x % WARP;
  const int warpRow = threadIdx.x / WARP / WARPS_ACROSS * WARP_ROWS;
  const int warpCol = threadIdx.x / WARP % WARPS_ACROSS * WARP_COLS;
  Quad sums[DOWN][ACROSS] = {};

  static INLINE u32 place(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

  template <int ROWS> INLINE void fetchRows(u32 to, const u16* from, i64 stride, int validRows, int k) const {
    int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    k += 8 * chunk;
    to += place(row, chunk);
    from += row * stride + k;
    if (k >= g.in) validRows = 0;
#pragma unroll
    for (int i = 0; i < ROWS; i += THREADS / 8) copyAsync(to + i * ROW_BYTES, from + i * stride, row + i < validRows);
  }

  // fetch starts the copy of the slice at depth k, as one group even if there is no such slice.
  INLINE void fetch(u32 stage, int k) const {
    if (k < g.in) {
      const u16* w = static_cast<const u16*>(g.w) + (i64(t.matrix) * g.out + t.col) * g.in;
      fetchRows<WIDTH>(stage + PARTS * PART_BYTES, w, g.in, t.cols, k);
      const u16* x = static_cast<const u16*>(g.x) + t.row * g.xStride;
#pragma unroll
      for (int p = 0; p < PARTS; p++) fetchRows<HEIGHT>(stage + p * PART_BYTES, x + p * g.in, g.xStride, t.rows, k);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // multiply adds the product of two chunks of a slice.
  INLINE void multiply(u32 stage, int chunk) {
    u32 w[ACROSS / 2][4];
    u32 wAt = stage + PARTS * PART_BYTES + place(warpCol + lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2);
    u32 xAt = stage + place(warpRow + lane % 16, chunk + lane / 16);
#pragma unroll
    for (int j = 0; j < ACROSS / 2; j++) loadFragment(w[j], wAt + 16 * j * ROW_BYTES);
#pragma unroll
    for (int i = 0; i < DOWN; i++) {
      u32 x[PARTS][4];
#pragma unroll
      for (int p = 0; p < PARTS; p++) loadFragment(x[p], xAt + p * PART_BYTES + 16 * i * ROW_BYTES);
#pragma unroll
      for (int j = 0; j < ACROSS; j++) accumulate(sums[i][j], x, &w[j / 2][j % 2 * 2]);
    }
  }

  // Tensor cores round their sums towards zero, and over a long row that bias would outweigh the lo
  // part. So with two parts they sum only 16 products, and ordinary additions do the rest.
  static INLINE void accumulate(Quad& sum, const u32 (&x)[PARTS][4], const u32* w) {
    if (PARTS == 1) return mma(sum, x[0], w);
    Quad step = {};
#pragma unroll
    for (int p = PARTS - 1; p >= 0; p--) mma(step, x[p], w);
    sum.add(step);
  }

  // finish passes the sums through shared memory, so that whole rows are written together.
  INLINE void finish(float* shared) const {
    constexpr int STRIDE = WIDTH + 8;
    static_assert(HEIGHT * STRIDE * sizeof(float) <= STAGES * STAGE_BYTES, "the tile must fit the ring");
    __syncthreads();
#pragma unroll
    for (int i = 0; i < DOWN; i++) {
#pragma unroll
      for (int j = 0; j < ACROSS; j++) {
        float* p = shared + (warpRow + 16 * i + lane / 4) * STRIDE + warpCol + 8 * j + lane % 4 * 2;
        *reinterpret_cast<float2*>(p) = {sums[i][j].v[0], sums[i][j].v[1]};
        *reinterpret_cast<float2*>(p + 8 * STRIDE) = {sums[i][j].v[2], sums[i][j].v[3]};
      }
    }
    __syncthreads();
    ROLLED for (int i = threadIdx.x / WARP; i < t.rows; i += THREADS / WARP) {
      g.write(t, i, 4 * lane, *reinterpret_cast<Quad*>(shared + i * STRIDE + 4 * lane));
    }
  }

  INLINE void run() {
    extern __shared__ __align__(128) float shared[];
    if (!t.rows) return;
    u32 ring = __cvta_generic_to_shared(shared);
    // The first turns only fetch.
    ROLLED for (int s = 1 - STAGES; s * DEPTH < g.in; s++) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      __syncthreads();
      int ahead = s + STAGES - 1;
      fetch(ring + ahead % STAGES * STAGE_BYTES, ahead * DEPTH);
      if (s < 0 || warpRow >= t.rows) continue;
#pragma unroll(PARTS == 1 ? 4 : 1)  // with two parts, unrolling runs out of registers
      for (int chunk = 0; chunk < 8; chunk += 2) multiply(ring + s % STAGES * STAGE_BYTES, chunk);
    }
    finish(shared);
  }
};
