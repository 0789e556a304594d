// Non-negative codes against fixed atoms, by coordinate descent on each row.
// `descend` in python/unghost/ops/semi_nmf_twin.py is the specification.
#pragma once

#include <cstdint>

#include "common/cuda_device.h"
#include "common/isa.h"

namespace unghost {

struct DescendProblem {
  float* slopes;          // [rows, rank]: the products with the unit atoms less l1; overwritten
  const float* grams;     // [any, rank, rank] of the unit atoms
  const int64_t* owners;  // [rows]: which of `grams`; null if there is only one
  float* codes;           // [rows, rank]: zero on entry
  int64_t rows;
  int rank, max_sweeps;
  float tol;
};

UNGHOST_DECLARE_KERNEL(void descend(const DescendProblem& problem, int threads))

namespace cuda {

void descend(const DescendProblem& problem, Queue queue);

}  // namespace cuda
}  // namespace unghost
