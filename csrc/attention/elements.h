// Vectors of floats from and to arrays of any Dtype. The rules in simd.h apply here.
//
// Integer arithmetic converts the half types, so that no level needs F16C or a half type.
#pragma once

#include "attention/attention.h"
#include "common/simd.h"

namespace unghost::UNGHOST_ISA {

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kBiasGap = (127 - 15) << 23;  // between float32's and float16's exponents

inline Vec from_float16(Bits half) {
  const Bits shifted = (half & 0x7fff) << 13;
  const Vec normal = (Vec)(shifted + kBiasGap);
  const Vec subnormal = (Vec)(shifted + kBiasGap + (1 << 23)) - 0x1p-14f;
  const Vec finite = select(normal < 0x1p-14f, subnormal, normal);
  const Vec size = select(normal >= 0x1p16f, (Vec)(shifted | 0x7f800000), finite);
  return (Vec)((Bits)size | (half << 16 & kSignBit));
}

// Both round to nearest, ties to even.
inline Bits to_float16(Vec v) {
  const Vec size = abs(v);
  const Bits bits = (Bits)size;
  const Bits normal = (bits - kBiasGap + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)(size + 0.5f) & 0x7ff;  // the sum's last place is 2^-24
  const Bits beyond = 0x7c00 | ((Bits)(size != size) & 0x200);
  const Vec finite = select(size < 0x1p-14f, (Vec)subnormal, (Vec)normal);
  return (Bits)select(size < 0x1p16f, finite, (Vec)beyond) | ((Bits)v & kSignBit) >> 16;
}

inline Bits to_bfloat16(Vec v) {
  const Bits bits = (Bits)v;
  const Bits rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (Bits)select(v != v, splat(__builtin_nanf("")), (Vec)rounded) >> 16;
}

inline void* row_of(const HeadArray& array, Dtype dtype, int64_t item, int64_t head, int64_t row) {
  const int64_t at = item * array.batch_stride + head * array.head_stride + row * array.row_stride;
  return static_cast<char*>(array.data) + at * (dtype == Dtype::kFloat32 ? 4 : 2);
}

// As load() and store(), at element `at` of `row`.
inline Vec load_as(Dtype dtype, const void* row, int64_t at, int count) {
  if (dtype == Dtype::kFloat32) return load(static_cast<const float*>(row) + at, count);
  Halves halves{};
  if (count == kLanes) {
    __builtin_memcpy(&halves, static_cast<const uint16_t*>(row) + at, sizeof halves);
  } else {
    for (int i = 0; i < count; ++i) halves[i] = static_cast<const uint16_t*>(row)[at + i];
  }
  const Bits bits = __builtin_convertvector(halves, Bits);
  return dtype == Dtype::kFloat16 ? from_float16(bits) : (Vec)(bits << 16);
}

inline void store_as(Dtype dtype, void* row, int64_t at, Vec v, int count) {
  if (dtype == Dtype::kFloat32) return store(static_cast<float*>(row) + at, v, count);
  const Bits bits = dtype == Dtype::kFloat16 ? to_float16(v) : to_bfloat16(v);
  const Halves halves = __builtin_convertvector(bits, Halves);
  if (count == kLanes) {
    __builtin_memcpy(static_cast<uint16_t*>(row) + at, &halves, sizeof halves);
  } else {
    for (int i = 0; i < count; ++i) static_cast<uint16_t*>(row)[at + i] = halves[i];
  }
}

}  // namespace unghost::UNGHOST_ISA
