// Shared by all kernels.
//
// Every kernel parameter is a pointer, an i64 or a float, because one of the driver bindings passes
// at most 8 bytes each. A matrix is a pointer and a row stride, and a null pointer if absent; heads add
// their step. The Go interface kernels.Device says what each operation computes.
#pragma once

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__

// Loops stay rolled unless they are hot: the driver compiles this code at start-up.
#define ROLLED _Pragma("unroll 1")
// FOR_LANES deals [0, n) out to the threads of a block.
#define FOR_LANES(i, n) ROLLED for (int i = threadIdx.x; i < (n); i += blockDim.x)
// FOR_QUADS does the same in runs of four.
#define FOR_QUADS(i, n) ROLLED for (int i = 4 * threadIdx.x; i < (n); i += 4 * blockDim.x)

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

enum DType { BF16 = 1, F16, F32, F64, E4M3, E5M2, E8M0, BOOL, U8 };  // as tensor.DType

INLINE float fromBF16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

INLINE float fromHalf(u16 bits) {
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
  return v;
}

template <class T> INLINE T warpSum(T v) {
  for (int d = WARP / 2; d > 0; d /= 2) v += __shfl_xor_sync(ALL_LANES, v, d);
  return v;
}

template <class T> INLINE T warpMax(T v) {
  for (int d = WARP / 2; d > 0; d /= 2) v = max(v, __shfl_xor_sync(ALL_LANES, v, d));
  return v;
}

// warpPrefix returns the sum over this lane and those before it.
INLINE int warpPrefix(int v) {
  for (int d = 1; d < WARP; d *= 2) {
    int before = __shfl_up_sync(ALL_LANES, v, d);
    if (threadIdx.x % WARP >= d) v += before;
  }
  return v;
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// toIndex reads a float as an index below n, or as 0 if it is none.
INLINE int toIndex(float v, int n) { return v >= 0 && v < n && v == truncf(v) ? int(v) : 0; }

// Quad is four neighbours in a row. They move as one 16-byte access where the view is aligned;
// `left` counts the elements up to the end of the row.
struct __align__(16) Quad {
  float v[4];

  static INLINE bool whole(const float* p, int left) { return left >= 4 && u64(p) % 16 == 0; }

  static INLINE Quad load(const float* p, int left) {
    if (whole(p, left)) return *reinterpret_cast<const Quad*>(p);
    Quad q;
    for (int i = 0; i < 4; i++) q.v[i] = i < left ? p[i] : 0;
    return q;
  }

  INLINE void store(float* p, int left) const {
    if (whole(p, left)) {
      *reinterpret_cast<Quad*>(p) = *this;
      return;
    }
    for (int i = 0; i < 4; i++)
      if (i < left) p[i] = v[i];
  }

  INLINE Quad times(float s) const { return {{v[0] * s, v[1] * s, v[2] * s, v[3] * s}}; }

  INLINE void add(const Quad& q, float s = 1) {
    for (int i = 0; i < 4; i++) v[i] += s * q.v[i];
  }
};
