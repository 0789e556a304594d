// The pursuit of one target by one block. Any kernel can call it: every pointer may be to shared
// or to global memory. See omp.h for the method.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/block.cuh"
#include "omp/omp.h"

namespace unghost::cuda {

struct PursuitInput {
  const float* atoms;  // [size, dim]: rows of unit length or zero, `stride` floats apart
  int64_t stride;
  const float* gram;     // [size, size], or null
  const float* cosines;  // [size], the atoms' with the target, or null
  int size, dim, max_atoms;
  float max_cosine;
  float rounding;  // omp_rounding(dim, steps)
};

// A pursuit's working memory, in three parts that can each be placed on their own. `steps` and
// `size` are at least omp_steps(...) and the size of each pursuit that uses it.
struct PursuitMemory {
  // Each is a multiple of 4, so that parts laid end to end stay aligned.
  __host__ __device__ static int64_t factor_floats(int64_t steps) {
    return (steps * (steps + 4) + 3) / 4 * 4;
  }
  __host__ __device__ static int64_t vector_floats(int64_t steps, int64_t dim) {
    return ((steps + 1) * dim + 3) / 4 * 4;
  }
  __host__ __device__ static int64_t score_floats(int64_t size) { return (size + 3) / 4 * 4; }

  // `reduce_part` holds kReduceFloats.
  __device__ PursuitMemory(int steps, int dim, float* reduce_part, float* factor_part,
                           float* vector_part, float* score_part)
      : reduce(reduce_part),
        support(reinterpret_cast<int*>(factor_part)),
        coefficients(factor_part + steps),
        coordinates(coefficients + steps),
        weights(coordinates + steps),
        factor(weights + steps),
        residual(vector_part),
        basis(vector_part + dim),
        scores(score_part) {}

  float* reduce;
  int* support;
  float* coefficients;
  float* coordinates;  // of the target in the basis
  float* weights;
  float* factor;  // [steps, steps], lower triangular, its diagonal inverted
  float* residual;
  float* basis;   // [steps, dim], orthonormal
  float* scores;  // |correlation| with the residual, or kUnusable
};

struct PursuitResult {
  int chosen;
  Stop stop;
  float length;  // of the residual
};

// Every thread of the block calls run(), after thread t has written the unit target's elements
// t, t + blockDim.x, ... to memory.residual. On return, all threads can read the residual (not
// normalised), the support and the coefficients. The next pursuit can follow at once if each
// thread has read only its own elements of the residual; any other reuse needs a barrier first.
//
// Every branch around a barrier depends only on values that a reduction gave to all threads.
class Pursuit {
 public:
  __device__ Pursuit(const PursuitInput& input, const PursuitMemory& memory)
      : in_(input), m_(memory), steps_(omp_steps(input.size, input.dim, input.max_atoms)) {}

  __device__ __forceinline__ PursuitResult run() {
    for (int k = threadIdx.x; k < in_.size; k += blockDim.x) {
      m_.scores[k] = in_.cosines ? fabsf(in_.cosines[k]) : 0;
    }
    __syncthreads();  // the target and the scores are complete
    if (steps_ > 0 && in_.max_cosine <= 1) filter();

    bool vanished = false;
    for (float before = 1; chosen_ < steps_ && !vanished && choose();) {
      float squared = squared_length(m_.residual);
      // What cancellation leaves along the basis would tip near-ties between coherent atoms.
      if (2 * squared < before) {
        project_out(m_.residual, m_.coordinates, true);
        squared = squared_length(m_.residual);
      }
      vanished = squared <= kVanishedLength * kVanishedLength;
      before = squared;
    }

    // The residual's rounding errors are small next to the target, but not next to itself.
    project_out(m_.residual, m_.coordinates, true);
    const float length = sqrtf(squared_length(m_.residual));
    solve();
    const Stop stop = vanished                         ? kVanished
                      : chosen_ == in_.max_atoms       ? kMaxAtoms
                      : chosen_ == 0 && all_filtered() ? kFiltered
                                                       : kExhausted;
    return {chosen_, stop, length};
  }

 private:
  __device__ const float* atom(int k) const { return in_.atoms + k * in_.stride; }
  __device__ float* basis_row(int j) const { return m_.basis + static_cast<int64_t>(j) * in_.dim; }
  __device__ float* factor_row(int j) const { return m_.factor + static_cast<int64_t>(j) * steps_; }

  // A thread reads only the elements that it writes itself elsewhere, so no barrier comes first.
  __device__ float block_dot(const float* a, const float* b) const {
    float sum = 0;
    for (int i = threadIdx.x; i < in_.dim; i += blockDim.x) sum = fmaf(a[i], b[i], sum);
    return block_reduce(sum, Sum(), m_.reduce);
  }
  __device__ float squared_length(const float* x) const { return block_dot(x, x); }

  // Replaces each score of at least `floor` by the direct one, and other usable ones by 0.
  __device__ __forceinline__ void score_directly(float floor) const {
    constexpr int kAtOnce = 4;
    // Neighbouring atoms go to different warps, so that a small dictionary keeps all busy.
    for (int first = warp_index(); first < in_.size; first += blockDim.x) {
      const int own = first + lane_index() * warp_count();
      const float old = own < in_.size ? m_.scores[own] : kUnusable;
      float score = 0;
      for (unsigned todo = __ballot_sync(kAllLanes, old >= floor); todo;) {
        int lanes[kAtOnce];
        const float* rows[kAtOnce];
#pragma unroll
        for (int r = 0; r < kAtOnce; ++r, todo &= todo - 1) {
          lanes[r] = r == 0 || todo ? __ffs(todo) - 1 : lanes[0];
          rows[r] = atom(first + lanes[r] * warp_count());
        }
        float correlations[kAtOnce];
        warp_dots(rows, m_.residual, in_.dim, correlations);
#pragma unroll
        for (int r = 0; r < kAtOnce; ++r) {
          if (lanes[r] == lane_index()) score = fabsf(correlations[r]);
        }
      }
      if (old >= 0) m_.scores[own] = score;
    }
    __syncthreads();  // other threads than their writers read the scores
  }

  __device__ __forceinline__ void filter() const {
    score_directly(in_.cosines ? fmaxf(in_.max_cosine - in_.rounding, 0) : 0);
    for (int k = threadIdx.x; k < in_.size; k += blockDim.x) {
      if (m_.scores[k] >= in_.max_cosine) m_.scores[k] = kUnusable;
    }
    __syncthreads();  // other threads than their writers read the marks
  }

  __device__ bool all_filtered() const {
    enum { kNothing, kDropped, kSurvivor };
    int found = kNothing;
    for (int k = threadIdx.x; k < in_.size && found != kSurvivor; k += blockDim.x) {
      if (m_.scores[k] == kUnusable) {
        found = kDropped;
        continue;
      }
      for (int i = 0; i < in_.dim && found != kSurvivor; ++i) {
        if (atom(k)[i] != 0) found = kSurvivor;
      }
    }
    return block_reduce(found, Max(), m_.reduce) == kDropped;
  }

  // Estimates the scores in Gram space, and returns the least estimate that can be the best's.
  __device__ __forceinline__ float screen() const {
    constexpr int kAtOnce = 4;  // atoms per thread, to keep more loads in flight
    solve();
    float spread = 1;
    for (int j = 0; j < chosen_; ++j) spread += fabsf(m_.coefficients[j]);
    const float margin = 2 * in_.rounding * spread;

    float highest = 0;
    for (int first = threadIdx.x; first < in_.size; first += kAtOnce * blockDim.x) {
      int columns[kAtOnce];
      float sums[kAtOnce];
#pragma unroll
      for (int r = 0; r < kAtOnce; ++r) {
        const int k = first + r * blockDim.x;
        columns[r] = k < in_.size ? k : first;
        sums[r] = in_.cosines[columns[r]];
      }
#pragma unroll 4
      for (int j = 0; j < chosen_; ++j) {
        const float* row = in_.gram + static_cast<int64_t>(m_.support[j]) * in_.size;
        const float weight = -m_.coefficients[j];
#pragma unroll
        for (int r = 0; r < kAtOnce; ++r) sums[r] = fmaf(weight, row[columns[r]], sums[r]);
      }
#pragma unroll
      for (int r = 0; r < kAtOnce; ++r) {
        if (m_.scores[columns[r]] == kUnusable) continue;
        const float score = fminf(fabsf(sums[r]), 2);  // never NaN, even if the sum overflowed
        m_.scores[columns[r]] = score;
        highest = fmaxf(highest, score);
      }
    }
    return fmaxf(block_reduce(highest, Max(), m_.reduce) - margin, 0);
  }

  // Returns the atom with the highest score, or -1 if none correlates.
  __device__ int best_scored() const {
    // Positive floats order like their bits, and the inverted index gives ties to the lowest.
    unsigned long long best = 0;
    for (int k = threadIdx.x; k < in_.size; k += blockDim.x) {
      const float score = m_.scores[k];
      const unsigned long long bits = __float_as_uint(score);
      if (score > kUncorrelated) best = Max()(best, bits << 32 | ~static_cast<unsigned>(k));
    }
    best = block_reduce(best, Max(), m_.reduce);
    return best ? static_cast<int>(~static_cast<unsigned>(best)) : -1;
  }

  // Adds the best independent atom, if there is one.
  __device__ __forceinline__ bool choose() {
    float floor = in_.cosines && (chosen_ == 0 || in_.gram) ? screen() : 0;
    for (bool scored_all = false;; floor = 0) {
      if (!scored_all) score_directly(floor);
      scored_all = floor == 0;
      const int k = best_scored();
      if (k < 0) return false;
      if (threadIdx.x == 0) m_.scores[k] = kUnusable;  // the barriers in extend() publish it
      if (extend(k)) return true;
    }
  }

  // Takes the basis out of `x`, which is complete, and puts or adds how much of each in `sums`.
  __device__ __forceinline__ void project_out(float* x, float* sums, bool add) const {
    for (int j = warp_index(); j < chosen_; j += warp_count()) {
      const float weight = warp_dot(basis_row(j), x, in_.dim);
      if (lane_index() == 0) {
        m_.weights[j] = weight;
        sums[j] = add ? sums[j] + weight : weight;
      }
    }
    __syncthreads();  // the weights are complete, and no warp still reads `x`
    for (int i = threadIdx.x; i < in_.dim; i += blockDim.x) {
      float value = x[i];
      for (int j = 0; j < chosen_; ++j) value = fmaf(-m_.weights[j], basis_row(j)[i], value);
      x[i] = value;
    }
  }

  // Grows the basis and the factor by atom `k`, unless it depends on the chosen ones. A barrier
  // must follow a success.
  __device__ __forceinline__ bool extend(int k) {
    float* direction = basis_row(chosen_);
    for (int i = threadIdx.x; i < in_.dim; i += blockDim.x) direction[i] = atom(k)[i];
    for (int pass = 0; pass < 2; ++pass) {  // coherent atoms cancel, and once is not enough
      __syncthreads();                      // `direction` is complete
      project_out(direction, factor_row(chosen_), pass > 0);
    }
    const float squared = squared_length(direction);
    if (!(squared > kDependent * kDependent)) return false;

    const float inverse = 1 / sqrtf(squared);
    const float coordinate = block_dot(direction, m_.residual) * inverse;
    for (int i = threadIdx.x; i < in_.dim; i += blockDim.x) {
      direction[i] *= inverse;
      m_.residual[i] = fmaf(-coordinate, direction[i], m_.residual[i]);
    }
    if (threadIdx.x == 0) {
      factor_row(chosen_)[chosen_] = inverse;
      m_.coordinates[chosen_] = coordinate;
      m_.support[chosen_] = k;
    }
    ++chosen_;
    return true;
  }

  // Back substitution by one warp: from coordinates in the basis to coefficients of the atoms.
  // Lane l alone touches coefficients l, l + 32, ... The 32 in work stay in registers, since the
  // whole block waits for this chain.
  __device__ __forceinline__ void solve() const {
    if (warp_index() == 0) {
      float* x = m_.coefficients;
      for (int i = lane_index(); i < chosen_; i += kWarpSize) x[i] = m_.coordinates[i];
      for (int j = chosen_ - 1; j >= 0;) {
        const int first = j / kWarpSize * kWarpSize, own = first + lane_index();
        float left = own <= j ? x[own] : 0;
#pragma unroll 1
        for (; j >= first; --j) {
          const float* row = factor_row(j);
          const float entry = row[own < j ? own : j];
          const float value = __shfl_sync(kAllLanes, left * entry, j - first);
          left = own < j ? fmaf(-value, entry, left) : own == j ? value : left;
#pragma unroll 1
          for (int i = lane_index(); i < first; i += kWarpSize) x[i] = fmaf(-value, row[i], x[i]);
        }
        if (own < chosen_) x[own] = left;
      }
    }
    __syncthreads();  // the coefficients are complete
  }

  const PursuitInput in_;
  const PursuitMemory m_;
  const int steps_;
  int chosen_ = 0;
};

}  // namespace unghost::cuda
