// Two ways to keep the least-squares fit of a target by a growing set of atoms, on the CPU.
// The rules in simd.h apply here.
#pragma once

#include "common/linalg.h"
#include "omp/omp.h"

namespace unghost::UNGHOST_ISA {

constexpr int64_t kCacheLine = 16;  // in floats

inline int64_t whole_lines(int64_t floats) {
  return (floats + kCacheLine - 1) / kCacheLine * kCacheLine;
}

// One target's problem, and the memory that either fit works in.
struct Fit {
  const float* atom(int64_t k) const { return atoms + k * dim; }

  const float* target;
  const float* atoms;
  const float* gram;  // or null
  int size, dim;
  int64_t stride;  // whole_lines(steps)
  int64_t* support;
  float* remainder;  // [dim]: the residual
  float* basis;      // [steps, whole_lines(dim)]
  float* factor;     // [steps, stride], lower triangular
  float* vectors;    // [kVectors, stride]
  int chosen = 0;

  static constexpr int kVectors = 4;
};

// The fit from the chosen atoms' products alone: with a Gram matrix, adding an atom reads no other
// atom. That squares the condition number, so it refuses an atom that would make it inaccurate.
// `factor` is the inverse Cholesky factor: its rows combine the atoms into an orthonormal basis.
class GramFit : public Fit {
 public:
  explicit GramFit(const Fit& fit) : Fit(fit) {
    __builtin_memset(vectors, 0, kVectors * stride * sizeof(float));
  }

  bool add(int k) {
    support[chosen] = k;
    if (gram) {
      for (int j = 0; j <= chosen; ++j) products_[j] = gram[support[j] * size + k];
    } else {
      multiply_atoms(chosen + 1, atom(k));
    }
    const float correlation = dot(atom(k), target, dim) - dot(products_, solution_, width());

    // The new row is the atom less its fit by the others, over the distance between the two.
    float* row = factor + chosen * stride;
    __builtin_memset(row, 0, stride * sizeof(float));
    subtract_solution(row);
    row[chosen] = 1;
    const float squared = products_[chosen] - dot(coordinates_, coordinates_, width());
    if (!(squared > 0)) return false;
    const float inverse = 1 / __builtin_sqrtf(squared), coordinate = correlation * inverse;
    const float trace = trace_ + dot(row, row, stride) / squared;
    const float left = left_ - coordinate * coordinate;
    if (!(trace < kMostTrace && left > kLeastLeft)) return false;

    scale(row, inverse, stride, row);
    const float weight = -coordinate;
    subtract_combination(solution_, stride, &weight, 1, row, 0);
    trace_ = trace, left_ = left, ++chosen;
    return true;
  }

  const float* coefficients() const { return solution_; }

  // How far a correlation estimated from coefficients() can be off, if a product can by `rounding`.
  // The products' errors are independent, and reach it directly and through the coefficients.
  float uncertainty(float rounding) const {
    const float spread = __builtin_sqrtf(1 + dot(solution_, solution_, width()));
    return (rounding + 5e-7f * __builtin_sqrtf(trace_)) * spread;
  }

  // With one round of refinement. That stays out of solution_, which must not depend on how often
  // the residual was asked for.
  const float* residual() {
    subtract_atoms(target, solution_);
    multiply_atoms(chosen, remainder);
    __builtin_memset(correction_, 0, stride * sizeof(float));
    subtract_solution(correction_);
    scale(correction_, -1, stride, correction_);
    subtract_atoms(remainder, correction_);
    return remainder;
  }

  // Leaves the final residual in `remainder`.
  void finish(float* out) {
    residual();
    for (int j = 0; j < chosen; ++j) out[j] = solution_[j] + correction_[j];
  }

 private:
  // Of the chosen atoms' inverse Gram matrix, which multiplies the products' rounding errors.
  static constexpr float kMostTrace = 1e4f;
  // The residual's squared length. Below this, the errors are no longer small next to it.
  static constexpr float kLeastLeft = 1e-3f;

  // The factor's rows, solution_ and coordinates_ are zero from `chosen` on.
  int64_t width() const { return whole_lines(chosen); }

  // products_ = the first `count` chosen atoms times x, rounded as the Gram matrix is.
  void multiply_atoms(int count, const float* x) {
    const auto emit = [&](int64_t, int64_t j, float value) { products_[j] = value; };
    row_products<1, 8>([&](int64_t) { return x; }, 0, 1,
                       [&](int64_t j) { return atom(support[j]); }, 0, count, dim, emit);
  }

  // x -= the solution of the normal equations whose right side is products_.
  void subtract_solution(float* x) {
    dots(factor, stride, chosen, products_, width(), coordinates_);
    subtract_combination(x, width(), coordinates_, chosen, factor, stride);
  }

  // remainder = x - weights . the chosen atoms
  void subtract_atoms(const float* x, const float* weights) {
    subtract_rows(
        x, dim, weights, chosen, [&](int64_t j) { return atom(support[j]); },
        [out = remainder](int64_t i, Vec v, int lanes) { store(out + i, v, lanes); });
  }

  float* const solution_ = vectors;
  float* const products_ = vectors + stride;
  float* const coordinates_ = vectors + 2 * stride;
  float* const correction_ = vectors + 3 * stride;
  float trace_ = 0, left_ = 1;
};

// The fit from an explicit orthonormal basis, which is accurate however close the atoms are.
// `factor` is the Cholesky factor, with its diagonal inverted.
class BasisFit : public Fit {
 public:
  explicit BasisFit(const Fit& fit) : Fit(fit) {
    __builtin_memcpy(remainder, target, dim * sizeof(float));
  }

  // Grows the basis and the factor by atom `k`, unless it depends on the chosen ones.
  bool add(int k) {
    float* direction = basis + chosen * basis_stride_;
    float* row = factor + chosen * stride;
    __builtin_memcpy(direction, atom(k), dim * sizeof(float));
    __builtin_memset(row, 0, chosen * sizeof(float));

    // A pass that removes more than it leaves has cancelled, and needs a second. Coherent atoms
    // cancel mostly along the first basis vector, so taking that out first tends to save it.
    if (chosen > 1) project_out(direction, 1, row);
    const float removed = project_out(direction, chosen, row);
    float squared = dot(direction, direction, dim);
    if (squared < removed) {
      project_out(direction, chosen, row);
      squared = dot(direction, direction, dim);
    }
    if (!(squared > kDependent * kDependent)) return false;

    row[chosen] = 1 / __builtin_sqrtf(squared);
    scale(direction, row[chosen], dim, direction);
    coordinates_[chosen] = dot(direction, remainder, dim);
    subtract_combination(remainder, dim, coordinates_ + chosen, 1, direction, 0);
    support[chosen++] = k;

    const float left = dot(remainder, remainder, dim);
    // What cancellation leaves along the basis would tip near-ties between coherent atoms.
    if (2 * left < left_) project_out(remainder, chosen, coordinates_);
    left_ = left;
    return true;
  }

  bool vanished() const { return left_ <= kVanishedLength * kVanishedLength; }

  const float* coefficients() {
    solve(solution_);
    return solution_;
  }

  // As GramFit's, after coefficients().
  float uncertainty(float rounding) const {
    float spread = 1;
    for (int j = 0; j < chosen; ++j) spread += __builtin_fabsf(solution_[j]);
    return rounding * spread;
  }

  const float* residual() const { return remainder; }

  void finish(float* out) {
    // The residual's rounding errors are small next to the target, but not next to itself.
    project_out(remainder, chosen, coordinates_);
    solve(out);
  }

 private:
  // Takes the first `count` basis vectors out of `x`, and adds how much of each to `sums`.
  // Returns the squared length that went.
  float project_out(float* x, int count, float* sums) {
    dots(basis, basis_stride_, count, x, dim, weights_);
    subtract_combination(x, dim, weights_, count, basis, basis_stride_);
    for (int j = 0; j < count; ++j) sums[j] += weights_[j];
    return dot(weights_, weights_, count);
  }

  // Back substitution: from coordinates in the basis to coefficients of the atoms.
  void solve(float* __restrict x) const {
    for (int j = 0; j < chosen; ++j) x[j] = coordinates_[j];
    for (int j = chosen - 1; j >= 0; --j) {
      const float* __restrict row = factor + j * stride;
      const float value = x[j] *= row[j];
      for (int i = 0; i < j; ++i) x[i] -= value * row[i];
    }
  }

  const int64_t basis_stride_ = whole_lines(dim);
  float* const solution_ = vectors;
  float* const coordinates_ = vectors + stride;  // of the target in the basis
  float* const weights_ = vectors + 2 * stride;
  float left_ = 1;  // the residual's squared length
};

}  // namespace unghost::UNGHOST_ISA
