// Batched orthogonal matching pursuit. python/unghost/ops/omp_twin.py is the specification.
//
// The CUDA kernel keeps the residual and an orthonormal basis of the chosen atoms explicitly. The
// atoms' coordinates in that basis are the Cholesky factor of their Gram matrix, found without
// squaring its condition number. The CPU kernel does so only where it must: see fits.h.
//
// `gram` and `cosines` screen: they estimate every atom's correlation with the residual, and the
// few atoms within rounding error of the best are scored directly. So a row's result is the same
// with and without them.
#pragma once

#include <cstdint>

#include "common/cuda_device.h"
#include "common/isa.h"
#include "common/portability.h"

namespace unghost {

enum Stop : int { kMaxAtoms = 0, kExhausted = 1, kFiltered = 2, kVanished = 3 };

constexpr float kUncorrelated = 2e-7f;  // an atom's |correlation| with the residual
constexpr float kDependent = 1e-3f;     // an atom's distance from the span of the chosen ones
constexpr float kVanishedLength = 1e-5f;
constexpr float kUnusable = -1;  // the score of an atom that is filtered, chosen or dependent

// All arrays are contiguous. `size` and `dim` are at most 2^30.
struct OmpProblem {
  float* vectors;          // [batch, dim]: unit targets on entry, unit residuals on return
  const float* atoms;      // [any, dim]: rows of unit length or zero
  const int64_t* offsets;  // [batch + 1]: each target's rows of `atoms`; null if all share all
  const float* gram;       // [size, size] of shared atoms, or null
  const float* cosines;    // [batch, size] of targets with shared atoms, or null
  int64_t* support;        // [batch, max_atoms]
  float* coefficients;     // [batch, max_atoms]
  int64_t* stop;           // [batch]
  int64_t batch;
  int size;  // atoms in the largest dictionary
  int dim;
  int max_atoms;
  float max_cosine;
};

UNGHOST_SHARED_FUNCTION int omp_steps(int size, int dim, int max_atoms) {
  const int rank = size < dim ? size : dim;
  return max_atoms < rank ? max_atoms : rank;
}

// How far a Gram-space correlation can lie from the direct one, per unit of 1 + |coefficients|_1.
// Rounding errors add up like a random walk; this is some thirty times their spread.
static inline float omp_rounding(int dim, int steps) {
  return 2.4e-7f * (__builtin_sqrtf(dim) + __builtin_sqrtf(steps) + 4);
}

// Fills `gram` [size, size]. On the CPU, `omp` needs this one, rounded as its own products are.
UNGHOST_DECLARE_KERNEL(void omp_gram(const float* atoms, int size, int dim, float* gram,
                                     int threads))

// `scratch` holds omp_scratch_floats(...) floats.
UNGHOST_DECLARE_KERNEL(int64_t omp_scratch_floats(int64_t batch, int size, int dim, int max_atoms,
                                                  int threads))
UNGHOST_DECLARE_KERNEL(void omp(const OmpProblem& problem, float* scratch, int threads))

namespace cuda {

// Enough for any batch up to `batch`, and 0 if shared memory holds everything.
int64_t omp_scratch_floats(int64_t batch, int size, int dim, int max_atoms, int device);
void omp(const OmpProblem& problem, float* scratch, Queue queue);

}  // namespace cuda
}  // namespace unghost
