// Operations on the elements of rows. One block takes one row.
#include "common.cuh"

// assign copies x, or zeros if x is absent.
KERNEL assign(float* dst, i64 dstStride, const float* x, i64 xStride, i64 cols) {
  dst += blockIdx.x * dstStride;
  FOR_LANES(j, cols) dst[j] = x ? x[blockIdx.x * xStride + j] : 0;
}

KERNEL add(float* dst, i64 dstStride, const float* x, i64 xStride, i64 cols, float scale) {
  FOR_LANES(j, cols) dst[blockIdx.x * dstStride + j] += scale * x[blockIdx.x * xStride + j];
}

KERNEL scaleRows(float* x, i64 xStride, const float* scale, i64 scaleStride, i64 cols) {
  FOR_LANES(j, cols) x[blockIdx.x * xStride + j] *= scale[blockIdx.x * scaleStride];
}

// limited keeps NaN, which fminf and fmaxf would drop.
INLINE float limited(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

KERNEL clamp(float* x, i64 xStride, i64 cols, float limit) {
  x += blockIdx.x * xStride;
  FOR_LANES(j, cols) x[j] = limited(x[j], -limit, limit);
}

enum Activation { SILU, GELU, SIGMOID, CLAMPED_SWIGLU, LIMITED_SWIGLU, SQUARED_RELU };  // as kernels.ActivationKind

INLINE float activated(float g, float u, int kind, float alpha, float limit) {
  if (kind == SQUARED_RELU) return (g < 0 ? 0 : g * g) * u;
  if (kind == CLAMPED_SWIGLU || kind == LIMITED_SWIGLU) {
    g = g > limit ? limit : g;
    u = limited(u, -limit, limit) + (kind == CLAMPED_SWIGLU);
  }
  // (1 + tanh(z)) / 2 is sigmoid(2z), so every other kind is built on one sigmoid.
  float slope = kind == GELU ? 1.5957691216f * (1 + 0.044715f * g * g) : kind == CLAMPED_SWIGLU ? alpha : 1;
  return (kind == SIGMOID ? 1 : g) * sigmoid(slope * g) * u;
}

KERNEL activate(float* dst, i64 dstStride, const float* gate, i64 gateStride, const float* up, i64 upStride,
                i64 cols, i64 kind, float alpha, float limit) {
  FOR_QUADS(j, cols) {
    Quad g = Quad::load(gate + blockIdx.x * gateStride + j, cols - j);
    Quad u = up ? Quad::load(up + blockIdx.x * upStride + j, cols - j) : Quad{{1, 1, 1, 1}};
    for (int i = 0; i < 4; i++) g.v[i] = activated(g.v[i], u.v[i], kind, alpha, limit);
    g.store(dst + blockIdx.x * dstStride + j, cols - j);
  }
}

KERNEL compare(float* dst, i64 dstStride, const float* want, i64 wantStride, const float* got, i64 gotStride,
               i64 cols) {
  __shared__ float ofWarp[2][WARP];
  float error = 0, norm = 0;
  FOR_LANES(j, cols) {
    float w = want[blockIdx.x * wantStride + j], d = got[blockIdx.x * gotStride + j] - w;
    error += d * d;
    norm += w * w;
  }
  error = warpSum(error);
  norm = warpSum(norm);
  if (threadIdx.x % WARP == 0) {
    ofWarp[0][threadIdx.x / WARP] = error;
    ofWarp[1][threadIdx.x / WARP] = norm;
  }
  __syncthreads();
  FOR_LANES(j, 2) {
    float sum = 0;
    ROLLED for (int w = 0; w < blockDim.x / WARP; w++) sum += ofWarp[j][w];
    dst[blockIdx.x * dstStride + j] = sum;
  }
}
