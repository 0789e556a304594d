// Semi-NMF of a ragged batch of bags. python/unghost/ops/semi_nmf_twin.py is the specification.
//
// A row's codes depend on that row alone. So one pass over a bag updates them, and also sums what
// the next atoms need: codes' codes, and codes' residuals. The residuals are explicit because a
// large shared mean would cancel in any expansion of them. Each tile of rows has its own sums,
// added in a fixed order, so no result depends on which thread or block took a tile.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/cuda_device.h"
#include "common/isa.h"
#include "common/portability.h"

namespace unghost {

constexpr int kCodeUpdates = 8;  // per pass
constexpr float kSmallestCode = 1e-20f;
constexpr double kDependentCodes = 1e-6;
constexpr double kExactFit = 1e-8;

// All arrays are contiguous. Step 0 only takes the sums of the starting codes; step n is
// iteration n. The arrays carry a fit from one call to the next.
struct SemiNmfProblem {
  const float* rows;           // [rows, dim]
  const int64_t* row_starts;   // [batch + 1]
  const int64_t* tile_starts;  // [batch + 1]: a bag has at least one tile
  const int64_t* tile_bags;    // [tiles]
  const float* l1;             // [batch]
  float* codes;                // [rows, rank]
  float* atoms;                // [batch, rank, dim]: zero before step 0
  double* loss;                // [batch]
  int64_t* iterations;         // [batch]
  bool* converged;             // [batch]: false before step 0

  double* energy;     // [batch]: the bag's sum of squares
  float* lengths;     // [batch, rank]: what the atoms were divided by, which the codes make up for
  float* gram;        // [batch, rank, rank] of the atoms
  float* tile_pulls;  // [tiles, rank, dim]: codes' residuals
  double* tile_sums;  // [tiles, rank^2 + 1]: codes' codes, then the loss
  double* factor;     // [batch, rank^2 + 1 + rank]: see semi_nmf_factor
  double* exact_atoms;  // [batch, rank, dim]: before they are normalised
  float* work;          // CPU: [threads, 3, rank, 16]. CUDA: [rows, 2, rank]

  int64_t batch, tiles;
  int dim, rank;
  int first_step, last_step;
  double tol;
};

struct RowRange {
  int64_t begin, end;
};

UNGHOST_SHARED_FUNCTION RowRange semi_nmf_tile(const SemiNmfProblem& p, int64_t bag, int64_t tile) {
  const int64_t first = p.row_starts[bag], rows = p.row_starts[bag + 1] - first;
  const int64_t index = tile - p.tile_starts[bag];
  const int64_t tiles = p.tile_starts[bag + 1] - p.tile_starts[bag];
  return {first + rows * index / tiles, first + rows * (index + 1) / tiles};
}

UNGHOST_SHARED_FUNCTION double* semi_nmf_factor_of(const SemiNmfProblem& p, int64_t bag) {
  return p.factor + bag * (p.rank * p.rank + 1 + p.rank);
}

UNGHOST_SHARED_FUNCTION void semi_nmf_record(const SemiNmfProblem& p, int64_t bag, int step,
                                             double loss) {
  if (step == 0) {
    p.energy[bag] = loss;
  } else if (p.tol > 0) {
    const double previous = p.loss[bag];
    p.converged[bag] = fabs(previous - loss) <= p.tol * (previous + kExactFit * p.energy[bag]);
  }
  p.loss[bag] = loss;
  p.iterations[bag] = step;
}

// Cholesky's method on the summed tile_sums, in place below the diagonal. The diagonal's inverses
// go behind the loss, with 0 for a dependent column. `threads` callers share the work.
template <class Barrier>
UNGHOST_SHARED_FUNCTION void semi_nmf_factor(double* factor, int rank, int thread, int threads,
                                             const Barrier& barrier) {
  for (int k = 0; k < rank; ++k) {
    const double* top = factor + k * rank;
    double pivot = top[k];
    for (int j = 0; j < k; ++j) pivot -= top[j] * top[j];
    const double inverse = pivot > kDependentCodes * top[k] ? 1 / sqrt(pivot) : 0;
    if (thread == 0) factor[rank * rank + 1 + k] = inverse;
    for (int i = k + 1 + thread; i < rank; i += threads) {
      double* row = factor + i * rank;
      double value = row[k];
      for (int j = 0; j < k; ++j) value -= row[j] * top[j];
      row[k] = value * inverse;
    }
    barrier();
  }
}

// Turns columns [begin, end) of exact_atoms from the summed pulls into the least-squares atoms.
UNGHOST_SHARED_FUNCTION void semi_nmf_solve(const SemiNmfProblem& p, int64_t bag, int begin,
                                            int end) {
  const int64_t rank = p.rank, dim = p.dim;
  const double* factor = semi_nmf_factor_of(p, bag);
  double* x = p.exact_atoms + bag * rank * dim;
  const auto eliminate = [=](int64_t k, int64_t first, int64_t last) {
    for (int64_t j = first; j < last; ++j) {
      const double weight = j < k ? factor[k * rank + j] : factor[j * rank + k];
      for (int i = begin; i < end; ++i) x[k * dim + i] -= weight * x[j * dim + i];
    }
    const double inverse = factor[rank * rank + 1 + k];
    for (int i = begin; i < end; ++i) x[k * dim + i] *= inverse;
  };
  for (int64_t k = 0; k < rank; ++k) eliminate(k, 0, k);
  for (int64_t k = rank - 1; k >= 0; --k) eliminate(k, k + 1, rank);
  for (int64_t k = 0; k < rank; ++k) {
    for (int i = begin; i < end; ++i) x[k * dim + i] += p.atoms[(bag * rank + k) * dim + i];
  }
}

UNGHOST_DECLARE_KERNEL(void semi_nmf(const SemiNmfProblem& problem, int threads))

namespace cuda {

void semi_nmf(const SemiNmfProblem& problem, Queue queue);

}  // namespace cuda
}  // namespace unghost
