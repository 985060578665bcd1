// Attention over chosen keys, what scores and pools those keys, and hyper-connections, in plain float32.
#include "common.cuh"

// listed reads a float as the number of one of n rows, or as -1 if it is none.
INLINE int listed(float v, i64 n) { return v >= 0 && v < n && v == truncf(v) ? int(v) : -1; }

// warpDot returns a dot product to every lane of a warp.
INLINE float warpDot(const float* a, const float* b, int n) {
  float sum = 0;
#pragma unroll 4
  for (int j = threadIdx.x % WARP; j < n; j += WARP) sum += a[j] * b[j];
  return warpSum(sum);
}

// One warp takes one head of one row. Keys are taken 32 at a time with a running softmax.
KERNEL attendChosen(float* __restrict__ dst, i64 dstStride, i64 dstStep, const float* q, i64 qStride, i64 qStep,
                    const float* k, i64 kStride, i64 kStep, const float* v, i64 vStride, i64 vStep,
                    const float* sharedKey, i64 sharedStride, const float* sinks, i64, const float* chosen,
                    i64 chosenStride, i64 queriesPerKey, i64 kWidth, i64 sharedWidth, i64 vWidth, i64 count, i64 keys,
                    float scale) {
  __shared__ float shares[WARP];
  __shared__ int rows[WARP];
  dst += blockIdx.x * dstStride + blockIdx.y * dstStep;
  q += blockIdx.x * qStride + blockIdx.y * qStep;
  k += blockIdx.y / int(queriesPerKey) * kStep;
  v += blockIdx.y / int(queriesPerKey) * vStep;
  chosen += blockIdx.x * chosenStride;

  float top = sinks ? sinks[blockIdx.y] : -INFINITY, sum = sinks ? 1 : 0;
  FOR_LANES(j, vWidth) dst[j] = 0;
  ROLLED for (int first = 0; first < count; first += WARP) {
    int row = first + threadIdx.x < count ? listed(chosen[first + threadIdx.x], keys) : -1;
    u32 valid = __ballot_sync(ALL_LANES, row >= 0);
    int n = __popc(valid);
    if (n == 0) continue;
    if (row >= 0) rows[__popc(valid & ((1u << threadIdx.x) - 1))] = row;
    __syncwarp();
    float logit = -INFINITY;
    ROLLED for (int i = 0; i < n; i++) {
      float dot = warpDot(q, k + rows[i] * kStride, kWidth) +
                  warpDot(q + kWidth, sharedKey + rows[i] * sharedStride, sharedWidth);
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
      for (int i = 0; i < n; i++) value += shares[i] * v[rows[i] * vStride + j];
      dst[j] = dst[j] * fade + value;
    }
    __syncwarp();
  }
  FOR_LANES(j, vWidth) dst[j] /= sum;
}

// One block takes one query, and each of its warps one key at a time.
KERNEL indexScores(float* dst, i64 dstStride, const float* q, i64 qStride, i64 qStep, const float* keys,
                   i64 keysStride, const float* weights, i64 weightsStride, i64 count, i64 heads, i64 width,
                   i64 length) {
  q += blockIdx.x * qStride;
  keys += blockIdx.x / length * count * keysStride;
  ROLLED for (int j = threadIdx.x / WARP; j < count; j += blockDim.x / WARP) {
    float score = 0;
    ROLLED for (int h = 0; h < heads; h++) {
      float dot = warpDot(q + h * qStep, keys + j * keysStride, width);
      score += weights[blockIdx.x * weightsStride + h] * (dot < 0 ? 0 : dot);  // fmaxf would drop NaN
    }
    if (threadIdx.x % WARP == 0) dst[blockIdx.x * dstStride + j] = score;
  }
}

// One block takes one pool, and each thread one column at a time.
KERNEL pool(float* dst, i64 dstStride, const float* values, i64 valuesStride, const float* gates, i64 gatesStride,
            const float* bias, i64 biasStride, const float* chosen, i64 chosenStride, i64 cols, i64 count, i64 rows) {
  chosen += blockIdx.x * chosenStride;
  FOR_LANES(c, cols) {
    float top = -INFINITY, sum = 0, mixed = 0;
    ROLLED for (int j = 0; j < count; j++) {
      int row = listed(chosen[j], rows);
      if (row >= 0) top = fmaxf(top, gates[row * gatesStride + c] + bias[j * biasStride + c]);
    }
    ROLLED for (int j = 0; j < count; j++) {
      int row = listed(chosen[j], rows);
      if (row < 0) continue;
      float share = expf(gates[row * gatesStride + c] + bias[j * biasStride + c] - top);
      sum += share;
      mixed += share * values[row * valuesStride + c];
    }
    dst[blockIdx.x * dstStride + c] = sum == 0 ? 0 : mixed / sum;
  }
}

// One warp takes one row.
KERNEL layerNorm(float* x, i64 xStride, const float* weight, i64, const float* bias, i64, i64 cols, float eps) {
  x += blockIdx.x * xStride;
  float sum = 0, squares = 0;
  FOR_LANES(j, cols) sum += x[j];
  float mean = warpSum(sum) / cols;
  FOR_LANES(j, cols) squares += (x[j] - mean) * (x[j] - mean);
  float scale = 1 / sqrtf(warpSum(squares) / cols + eps);
  FOR_LANES(j, cols) x[j] = (x[j] - mean) * scale * weight[j] + bias[j];
}

// divideLines divides each row, or each column, of an n x n matrix by its sum. A lane takes whole lines.
INLINE void divideLines(float* m, int n, int lineStep, int step, float eps) {
  __syncwarp();
  FOR_LANES(line, n) {
    float sum = eps;
    ROLLED for (int i = 0; i < n; i++) sum += m[line * lineStep + i * step];
    ROLLED for (int i = 0; i < n; i++) m[line * lineStep + i * step] /= sum;
  }
  __syncwarp();
}

// One warp takes one token.
KERNEL connect(float* x, i64 xStride, const float* scales, i64, const float* bias, i64, i64 cols, i64 streams,
               i64 iterations, float eps) {
  x += blockIdx.x * xStride;
  int n = streams;
  FOR_LANES(j, cols) {
    float logit = x[j] * scales[min(j / n, 2)] + bias[j];
    x[j] = j < n ? sigmoid(logit) + eps : j < 2 * n ? 2 * sigmoid(logit) : logit;
  }
  if (cols == n) return;
  __syncwarp();
  float* mixing = x + 2 * n;
  FOR_LANES(row, n) {
    float top = -INFINITY;
    ROLLED for (int i = row * n; i < (row + 1) * n; i++) top = fmaxf(top, mixing[i]);
    ROLLED for (int i = row * n; i < (row + 1) * n; i++) mixing[i] = expf(mixing[i] - top);
  }
  divideLines(mixing, n, n, 1, 0);
  FOR_LANES(i, n * n) mixing[i] += eps;
  ROLLED for (int round = 0; round < iterations; round++) {
    if (round > 0) divideLines(mixing, n, n, 1, eps);
    divideLines(mixing, n, 1, n, eps);
  }
}
