// The vector type of the instruction set that this translation unit is compiled for.
//
// CMake compiles a CPU kernel once per instruction set, with UNGHOST_ISA naming its namespace.
// Keep all of a kernel's code in that namespace, and call no inline function or template from
// outside it, std:: included: the linker keeps one copy of those, and it may be the AVX-512 one.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace unghost::UNGHOST_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));  // what comparing Vecs gives
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

inline Vec splat(float x) { return x - Vec{}; }

// Loads the first `count` lanes and zeroes the rest, without touching the memory behind them.
inline Vec load(const float* source, int count = kLanes) {
  Vec v{};
  if (count == kLanes) {
    __builtin_memcpy(&v, source, sizeof v);
    return v;
  }
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), source);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(source, (__m256i)(Mask{0, 1, 2, 3, 4, 5, 6, 7} < count));
#else
  for (int i = 0; i < count; ++i) v[i] = source[i];
  return v;
#endif
}

inline void store(float* target, Vec v, int count = kLanes) {
  if (count == kLanes) {
    __builtin_memcpy(target, &v, sizeof v);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, static_cast<__mmask16>((1u << count) - 1), v);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(target, (__m256i)(Mask{0, 1, 2, 3, 4, 5, 6, 7} < count), v);
#else
  for (int i = 0; i < count; ++i) target[i] = v[i];
#endif
}

// a * b + c. The build forbids implicit fusing, so that one expression always rounds one way.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// c - a * b, rounded as multiply_add(-a, b, c) is.
inline Vec multiply_subtract(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fnmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fnmadd_ps(a, b, c);
#else
  return multiply_add(-a, b, c);
#endif
}

inline Vec select(Mask mask, Vec yes, Vec no) {
  return (Vec)((mask & (Mask)yes) | (~mask & (Mask)no));
}
inline Vec abs(Vec v) { return (Vec)((Mask)v & 0x7fffffff); }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b if either is NaN

inline Vec square_root(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// 2^x for x <= 0, within 3e-7 of its value. Below 2^-100 it is 0, which keeps out slow denormals.
inline Vec exp2_of_negative(Vec x) {
  const Vec shifted = x + (0x1.8p23f + 127);  // rounds x, and leaves 2^x's exponent in the low bits
  const Vec fraction = x - (shifted - (0x1.8p23f + 127));
  Vec series = splat(1.54035304e-4f);  // ln(2)^n / n!, from n = 6 down
  series = multiply_add(series, fraction, splat(1.33335581e-3f));
  series = multiply_add(series, fraction, splat(9.61812911e-3f));
  series = multiply_add(series, fraction, splat(5.55041087e-2f));
  series = multiply_add(series, fraction, splat(2.40226507e-1f));
  series = multiply_add(series, fraction, splat(6.93147181e-1f));
  series = multiply_add(series, fraction, splat(1));
  return select(x < -100.f, Vec{}, series * (Vec)((Bits)shifted << 23));
}

// Bit i is set if lane i is at least `floor`.
inline unsigned lanes_at_least(Vec v, float floor) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(v, splat(floor), _CMP_GE_OQ);
#elif defined(__AVX2__)
  return static_cast<unsigned>(_mm256_movemask_ps((Vec)(v >= splat(floor))));
#else
  const Mask bits = (v >= splat(floor)) & Mask{1, 2, 4, 8};
  return static_cast<unsigned>(bits[0] | bits[1] | bits[2] | bits[3]);
#endif
}

inline float sum_lanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &v, sizeof v);
  for (int half = kLanes / 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) quads[i] += quads[i + half];
  }
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

inline float max_lane(Vec v) {
  float best = v[0];
  for (int i = 1; i < kLanes; ++i) best = v[i] > best ? v[i] : best;
  return best;
}

// Calls body(offset, lanes) on each vector of an array of `size` floats.
template <class Body>
inline void for_vectors(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, static_cast<int>(size - i));
}

}  // namespace unghost::UNGHOST_ISA
