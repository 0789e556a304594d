// Vectorised dot products and linear combinations. The rules in simd.h apply here.
#pragma once

#include "common/simd.h"

namespace unghost::UNGHOST_ISA {

// out[r] = rows[r] . x for N rows. A row's sum is rounded alike for every N, so equal rows give
// equal results wherever they stand.
template <int N>
inline void dot_block(const float* rows, int64_t stride, const float* x, int64_t size, float* out) {
  // Without the pragmas, GCC keeps the sums in memory and clears them with a slow instruction.
  Vec even[N], odd[N];
#pragma GCC unroll 4
  for (int r = 0; r < N; ++r) even[r] = odd[r] = Vec{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    const Vec x0 = load(x + i), x1 = load(x + i + kLanes);
#pragma GCC unroll 4
    for (int r = 0; r < N; ++r) {
      even[r] = multiply_add(load(rows + r * stride + i), x0, even[r]);
      odd[r] = multiply_add(load(rows + r * stride + i + kLanes), x1, odd[r]);
    }
  }
  for (; i < size; i += kLanes) {
    const int lanes = size - i < kLanes ? static_cast<int>(size - i) : kLanes;
    const Vec x0 = load(x + i, lanes);
#pragma GCC unroll 4
    for (int r = 0; r < N; ++r) {
      even[r] = multiply_add(load(rows + r * stride + i, lanes), x0, even[r]);
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < N; ++r) out[r] = sum_lanes(even[r] + odd[r]);
}

inline float dot(const float* a, const float* b, int64_t size) {
  float result;
  dot_block<1>(a, 0, b, size, &result);
  return result;
}

// out[r] = rows[r] . x for `count` rows.
inline void dots(const float* rows, int64_t stride, int64_t count, const float* x, int64_t size,
                 float* out) {
  int64_t r = 0;
  for (; r + 4 <= count; r += 4) dot_block<4>(rows + r * stride, stride, x, size, out + r);
  for (; r < count; ++r) dot_block<1>(rows + r * stride, stride, x, size, out + r);
}

// Calls emit(i, j, left(i) . right(j)) for i from `i` up to `i_end`, and j likewise, in tiles whose
// sums stay in registers. A product is rounded alike in every tile and either order.
template <int kLeft, int kRight, class Left, class Right, class Emit>
inline void row_products(const Left& left, int64_t i, int64_t i_end, const Right& right, int64_t j,
                         int64_t j_end, int64_t size, const Emit& emit) {
  const int64_t j_begin = j;
  for (; i + kLeft <= i_end; i += kLeft) {
    for (j = j_begin; j + kRight <= j_end; j += kRight) {
      Vec sums[kLeft][kRight];
#pragma GCC unroll 12
      for (int n = 0; n < kLeft * kRight; ++n) sums[n / kRight][n % kRight] = Vec{};
      for_vectors(size, [&](int64_t at, int lanes) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int l = 0; l < kLeft; ++l) {
          const Vec x = load(left(i + l) + at, lanes);
#pragma GCC unroll 8
          for (int r = 0; r < kRight; ++r) {
            sums[l][r] = multiply_add(x, load(right(j + r) + at, lanes), sums[l][r]);
          }
        }
      });
#pragma GCC unroll 8
      for (int l = 0; l < kLeft; ++l) {
#pragma GCC unroll 8
        for (int r = 0; r < kRight; ++r) emit(i + l, j + r, sum_lanes(sums[l][r]));
      }
    }
    if constexpr (kRight > 1) {
      row_products<kLeft, kRight / 2>(left, i, i + kLeft, right, j, j_end, size, emit);
    }
  }
  if constexpr (kLeft > 1) {
    row_products<1, kRight>(left, i, i_end, right, j_begin, j_end, size, emit);
  }
}

// out = factor * x
inline void scale(const float* x, float factor, int64_t size, float* out) {
  for_vectors(size, [=](int64_t i, int lanes) {
    store(out + i, load(x + i, lanes) * splat(factor), lanes);
  });
}

// Computes x - sum over j < count of weights[j] * row(j), and hands each vector of it to
// emit(offset, vector, lanes). kBlock vectors stay in registers while the rows go by.
template <int kBlock = 8, class Row, class Emit>
inline void subtract_rows(const float* x, int64_t size, const float* weights, int64_t count,
                          const Row& row, const Emit& emit, int64_t i = 0) {
  for (; i + kBlock * kLanes <= size; i += kBlock * kLanes) {
    Vec sums[kBlock];
#pragma GCC unroll 8
    for (int b = 0; b < kBlock; ++b) sums[b] = load(x + i + b * kLanes);
    for (int64_t j = 0; j < count; ++j) {
      const float* source = row(j) + i;
      const Vec weight = splat(-weights[j]);
#pragma GCC unroll 8
      for (int b = 0; b < kBlock; ++b) {
        sums[b] = multiply_add(load(source + b * kLanes), weight, sums[b]);
      }
    }
#pragma GCC unroll 8
    for (int b = 0; b < kBlock; ++b) emit(i + b * kLanes, sums[b], kLanes);
  }
  if constexpr (kBlock > 1) {
    subtract_rows<kBlock / 2>(x, size, weights, count, row, emit, i);
  } else if (i < size) {
    const int lanes = static_cast<int>(size - i);
    Vec sum = load(x + i, lanes);
    for (int64_t j = 0; j < count; ++j) {
      sum = multiply_add(load(row(j) + i, lanes), splat(-weights[j]), sum);
    }
    emit(i, sum, lanes);
  }
}

// x -= sum over j < count of weights[j] * rows[j]
inline void subtract_combination(float* x, int64_t size, const float* weights, int64_t count,
                                 const float* rows, int64_t stride) {
  subtract_rows(
      x, size, weights, count, [=](int64_t j) { return rows + j * stride; },
      [=](int64_t i, Vec v, int lanes) { store(x + i, v, lanes); });
}

}  // namespace unghost::UNGHOST_ISA
