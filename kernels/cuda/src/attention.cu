// Operations on heads, in plain float32. One warp takes one head of one row.
#include "common.cuh"

// head returns where this block's head starts.
template <class T> INLINE T* head(T* x, i64 stride, i64 step) { return x + blockIdx.x * stride + blockIdx.y * step; }

KERNEL rmsNorm(float* dst, i64 dstStride, i64 dstStep, const float* x, i64 xStride, i64 xStep, const float* weight,
               i64, i64 width, float eps) {
  dst = head(dst, dstStride, dstStep);
  x = head(x, xStride, xStep);
  float sum = 0;
  FOR_LANES(j, width) sum += x[j] * x[j];
  float scale = 1 / sqrtf(warpSum(sum) / width + eps);
  FOR_LANES(j, width) dst[j] = x[j] * scale * (weight ? weight[j] : 1);
}

KERNEL rotate(float* x, i64 xStride, i64 xStep, const float* cosines, i64 cosStride, const float* sines,
              i64 sinStride, i64 length, i64 pairs, i64 interleaved) {
  x = head(x, xStride, xStep);
  int position = blockIdx.x % int(length);
  FOR_LANES(j, pairs) {
    int first = interleaved ? 2 * j : j, second = first + (interleaved ? 1 : pairs);
    float a = x[first], b = x[second], c = cosines[position * cosStride + j], s = sines[position * sinStride + j];
    x[first] = a * c - b * s;
    x[second] = b * c + a * s;
  }
}

// partialDot returns this lane's share of a dot product.
INLINE float partialDot(const float* a, const float* b, int n) {
  float sum = 0;
#pragma unroll 4
  for (int j = threadIdx.x; j < n; j += WARP) sum += a[j] * b[j];
  return sum;
}

// Keys are taken 32 at a time with a running softmax, and the weighted values gather in dst.
KERNEL attend(float* __restrict__ dst, i64 dstStride, i64 dstStep, const float* q, i64 qStride, i64 qStep,
              const float* k, i64 kStride, i64 kStep, const float* v, i64 vStride, i64 vStep, const float* sharedKey,
              i64 sharedStride, const float* sinks, i64, i64 queriesPerKey, i64 kWidth, i64 sharedWidth, i64 vWidth,
              i64 length, i64 window, i64 chunk, float scale) {
  __shared__ float shares[WARP];
  dst = head(dst, dstStride, dstStep);
  q = head(q, qStride, qStep);
  k += blockIdx.y / int(queriesPerKey) * kStep;
  v += blockIdx.y / int(queriesPerKey) * vStep;

  int row = blockIdx.x, position = row % int(length), earlier = position;
  if (window > 0) earlier = min(i64(earlier), window - 1);
  if (chunk > 0 && chunk <= position) earlier = min(earlier, position % int(chunk));

  float top = sinks ? sinks[blockIdx.y] : -INFINITY, sum = sinks ? 1 : 0;
  FOR_LANES(j, vWidth) dst[j] = 0;
  ROLLED for (int first = row - earlier; first <= row; first += WARP) {
    int n = min(WARP, row + 1 - first);
    float logit = -INFINITY;
    ROLLED for (int i = 0; i < n; i++) {
      float dot = warpSum(partialDot(q, k + (first + i) * kStride, kWidth) +
                          partialDot(q + kWidth, sharedKey + (first + i) * sharedStride, sharedWidth));
      if (i == threadIdx.x) logit = dot * scale;
    }
    float newTop = fmaxf(top, warpMax(logit)), fade = expf(top - newTop), share = expf(logit - newTop);
    top = newTop;
    sum = sum * fade + warpSum(share);
    shares[threadIdx.x] = share;
    __syncwarp();
    FOR_LANES(j, vWidth) {
      float value = 0;
#pragma unroll 4
      for (int i = 0; i < n; i++) value += shares[i] * v[(first + i) * vStride + j];
      dst[j] = dst[j] * fade + value;
    }
    __syncwarp();
  }
  FOR_LANES(j, vWidth) dst[j] /= sum;
}
