// The GPU's pass over the rows: a block per tile, so that even one bag is spread over the device.
#pragma once

#include "common/block.cuh"
#include "semi_nmf/semi_nmf.h"

namespace unghost::cuda {

constexpr int kMostPairThreads = 512;
constexpr int kPassRows = 8;  // and as many warps, in the kernel for any rank

__device__ inline float lifted_code(const float* codes, int k, float product, const float* cosines,
                                    int rank, float l1) {
  float slope = product - l1;
  for (int j = 0; j < rank; ++j) slope = fmaf(codes[j], -cosines[j], slope);
  return fmaxf(codes[k], slope / rank);
}

__device__ inline float updated_code(const float* codes, int k, float product, const float* cosines,
                                     int rank, float l1) {
  float up = fmaxf(product, 0), down = fmaxf(-product, 0) + l1;
  for (int j = 0; j < rank; ++j) {
    up = fmaf(codes[j], fmaxf(-cosines[j], 0), up);
    down = fmaf(codes[j], fmaxf(cosines[j], 0), down);
  }
  const float code = codes[k] * sqrtf(up / fmaxf(down, kSmallestCode));
  return code < kSmallestCode ? 0 : code;
}

__device__ inline void write_tile_sums(const SemiNmfProblem& p, RowRange range, float loss) {
  const int rank = p.rank;
  double* sums = p.tile_sums + static_cast<int64_t>(blockIdx.x) * (rank * rank + 1);
  const double total = block_reduce<double>(loss, Sum(), shared_floats());
  if (threadIdx.x == 0) sums[rank * rank] = total;
  for (int entry = warp_index(); entry < rank * rank; entry += warp_count()) {
    double sum = 0;
    for (int64_t row = range.begin + lane_index(); row < range.end; row += kWarpSize) {
      const float* codes = p.codes + row * rank;
      sum += static_cast<double>(codes[entry / rank]) * codes[entry % rank];
    }
    sum = warp_reduce(sum, Sum());
    if (lane_index() == 0) sums[entry] = sum;
  }
}

// The shared memory of pair_pass_kernel: reductions, codes, and each warp's part of the products.
constexpr int kPairFloats = kReduceFloats + 2 * kPassRows * (1 + kMostPairThreads / kWarpSize);

// Rank 2. A thread keeps kColumns columns of the atoms, the pulls and kRows rows in registers, so
// each value is loaded once, and kColumns * kRows loads per thread are in flight together.
template <int kColumns, int kRows>
__global__ void __launch_bounds__(kMostPairThreads)
    pair_pass_kernel(SemiNmfProblem p, bool update) {
  const int64_t tile = blockIdx.x, bag = p.tile_bags[tile];
  if (p.converged[bag]) return;
  const RowRange range = semi_nmf_tile(p, bag, tile);
  float *codes = shared_floats() + kReduceFloats, *parts = codes + 2 * kRows;
  // A warp's columns are adjacent, so that the offsets between a thread's loads are constants.
  const int column = warp_index() * kColumns * kWarpSize + lane_index();
  const auto has = [&](int c) { return column + c * kWarpSize < p.dim; };

  float atoms[2][kColumns], pulls[2][kColumns] = {}, loss = 0;
#pragma unroll
  for (int n = 0; n < 2 * kColumns; ++n) {
    const int k = n / kColumns, c = n % kColumns;
    atoms[k][c] = has(c) ? p.atoms[(bag * 2 + k) * p.dim + column + c * kWarpSize] : 0;
  }

  for (int64_t first = range.begin; first < range.end; first += kRows) {
    const int count = range.end - first < kRows ? static_cast<int>(range.end - first) : kRows;
    // Loaded with the rows, or the whole block would wait for memory again between its barriers.
    float code = static_cast<int>(threadIdx.x) < 2 * count ? p.codes[first * 2 + threadIdx.x] : 0;
    float rows[kRows][kColumns];
#pragma unroll
    for (int n = 0; n < kRows * kColumns; ++n) {
      const int r = n / kColumns, c = n % kColumns;
      rows[r][c] = r < count && has(c) ? p.rows[(first + r) * p.dim + column + c * kWarpSize] : 0;
    }
#pragma unroll
    for (int n = 0; n < 2 * kRows; ++n) {
      float part = 0;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) part = fmaf(rows[n / 2][c], atoms[n % 2][c], part);
      part = warp_reduce(part, Sum());
      if (lane_index() == 0) parts[warp_index() * 2 * kRows + n] = part;
    }
    __syncthreads();

    if (warp_index() == 0) {  // a lane per code, with the row's other code next door
      const int n = lane_index(), k = n % 2;
      if (update) {
        float product = 0;
        for (int warp = 0; warp < warp_count(); ++warp) {
          product += parts[warp * 2 * kRows + n % (2 * kRows)];
        }
        const float cosines[2] = {p.gram[bag * 4 + 3 * k], p.gram[bag * 4 + 1]}, l1 = p.l1[bag];
        code *= p.lengths[bag * 2 + k];
        for (int turn = 0; turn <= kCodeUpdates; ++turn) {
          const float pair[2] = {code, __shfl_xor_sync(kAllLanes, code, 1)};
          code = turn ? updated_code(pair, 0, product, cosines, 2, l1)
                      : lifted_code(pair, 0, product, cosines, 2, l1);
        }
      }
      if (n < 2 * count) p.codes[first * 2 + n] = code;
      if (n < 2 * kRows) codes[n] = code;
    }
    __syncthreads();

#pragma unroll
    for (int n = 0; n < kRows * kColumns; ++n) {
      const int r = n / kColumns, c = n % kColumns;
      const float left = codes[2 * r], right = codes[2 * r + 1];
      const float residual = fmaf(-right, atoms[1][c], fmaf(-left, atoms[0][c], rows[r][c]));
      loss = fmaf(residual, residual, loss);
      pulls[0][c] = fmaf(left, residual, pulls[0][c]);
      pulls[1][c] = fmaf(right, residual, pulls[1][c]);
    }
  }

#pragma unroll
  for (int n = 0; n < 2 * kColumns; ++n) {
    const int k = n / kColumns, c = n % kColumns;
    if (has(c)) p.tile_pulls[(tile * 2 + k) * p.dim + column + c * kWarpSize] = pulls[k][c];
  }
  write_tile_sums(p, range, loss);
}

__device__ inline void update_row(const SemiNmfProblem& p, int64_t bag, int64_t row) {
  const int rank = p.rank;
  float *products = p.work + row * 2 * rank, *from = products + rank, *to = p.codes + row * rank;
  for (int k = 0; k < rank; ++k) {
    const float product = warp_dot(p.atoms + (bag * rank + k) * p.dim, p.rows + row * p.dim, p.dim);
    if (k % kWarpSize != lane_index()) continue;
    products[k] = product;
    from[k] = to[k] * p.lengths[bag * rank + k];
  }
  static_assert(kCodeUpdates % 2 == 0, "the last update must land in p.codes");
  for (int turn = 0; turn <= kCodeUpdates; ++turn) {
    __syncwarp();
    for (int k = lane_index(); k < rank; k += kWarpSize) {
      const float* cosines = p.gram + (bag * rank + k) * rank;
      to[k] = turn ? updated_code(from, k, products[k], cosines, rank, p.l1[bag])
                   : lifted_code(from, k, products[k], cosines, rank, p.l1[bag]);
    }
    float* const written = to;
    to = from;
    from = written;
  }
}

// Any rank and width: a warp per row for the codes, then a thread per column, reading from cache.
__global__ void __launch_bounds__(kPassRows* kWarpSize) pass_kernel(SemiNmfProblem p, bool update) {
  const int64_t tile = blockIdx.x, bag = p.tile_bags[tile], rank = p.rank, dim = p.dim;
  if (p.converged[bag]) return;
  const RowRange range = semi_nmf_tile(p, bag, tile);
  const float* atoms = p.atoms + bag * rank * dim;
  float *pulls = p.tile_pulls + tile * rank * dim, loss = 0;
  for (int i = threadIdx.x; i < dim; i += blockDim.x) {
    for (int k = 0; k < rank; ++k) pulls[k * dim + i] = 0;
  }

  for (int64_t first = range.begin; first < range.end; first += kPassRows) {
    const int64_t count = range.end - first;
    if (update && warp_index() < count) update_row(p, bag, first + warp_index());
    __syncthreads();
    const auto code = [&](int r, int k) { return r < count ? p.codes[(first + r) * rank + k] : 0; };
    for (int i = threadIdx.x; i < dim; i += blockDim.x) {
      float residual[kPassRows];
#pragma unroll
      for (int r = 0; r < kPassRows; ++r)
        residual[r] = r < count ? p.rows[(first + r) * dim + i] : 0;
      for (int k = 0; k < rank; ++k) {
        const float atom = atoms[k * dim + i];
#pragma unroll
        for (int r = 0; r < kPassRows; ++r) residual[r] = fmaf(-code(r, k), atom, residual[r]);
      }
#pragma unroll
      for (int r = 0; r < kPassRows; ++r) loss = fmaf(residual[r], residual[r], loss);
      for (int k = 0; k < rank; ++k) {
        float pull = pulls[k * dim + i];
#pragma unroll
        for (int r = 0; r < kPassRows; ++r) pull = fmaf(code(r, k), residual[r], pull);
        pulls[k * dim + i] = pull;
      }
    }
  }
  write_tile_sums(p, range, loss);
}

}  // namespace unghost::cuda
