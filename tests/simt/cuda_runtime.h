// Stands in for CUDA's header of this name, so that the real kernels and their launch code
// compile as C++ and run on the CPU. It holds only what csrc uses or a like kernel would.
//
// It is stricter than a GPU in some ways: all 32 lanes must join a warp operation, and all threads
// a barrier. It is more lenient in one: a shuffle also orders a warp's memory accesses.
#pragma once

#include <sanitizer/asan_interface.h>

#include <cmath>
#include <cstring>
#include <set>
#include <string>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// All fibres are on one thread, so they share it. Only dynamic shared memory is poisoned.
#define __shared__ thread_local

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

namespace simt {

constexpr size_t kMostSharedBytes = 227 * 1024;
constexpr size_t kDefaultSharedBytes = 48 * 1024;

inline size_t shared_bytes = kMostSharedBytes;
inline std::set<const void*> kernels_with_large_shared;
inline void* expected_stream;

// The barrier that a mutation test has taken out.
inline std::string removed_file;
inline int removed_line;

inline bool is_removed(const char* file, int line) {
  return line == removed_line && file == removed_file;
}

// Posts this lane's value, waits for the warp, and returns where the others' values are.
template <class T>
int exchange(T value, unsigned mask, int line) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  if (mask != 0xffffffffu) fail("only warp operations of all lanes are emulated");
  const int turn = self->turn ^= 1;
  std::memcpy(&self->posted[turn], &value, sizeof value);
  wait_for(Wait::kWarp, line);
  return turn;
}

template <class T>
T posted_by(int lane, int turn) {
  T value;
  std::memcpy(&value, &own_warp[lane % kLanes]->posted[turn], sizeof value);
  return value;
}

inline int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % kLanes;
}

}  // namespace simt

namespace unghost::cuda {
__shared__ float4 dynamic_shared[simt::kMostSharedBytes / sizeof(float4)];
}

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!simt::is_removed(file, line)) simt::wait_for(simt::Wait::kBlock, line);
}

inline void __syncwarp(unsigned mask = 0xffffffffu, const char* file = __builtin_FILE(),
                       int line = __builtin_LINE()) {
  if (!simt::is_removed(file, line)) simt::exchange(0, mask, line);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int line = __builtin_LINE()) {
  return simt::posted_by<T>(source, simt::exchange(value, mask, line));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, simt::lane() ^ distance, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const int turn = simt::exchange<unsigned>(vote, mask, line);
  unsigned votes = 0;
  for (int lane = 0; lane < simt::kLanes; ++lane) {
    votes |= simt::posted_by<unsigned>(lane, turn) << lane;
  }
  return votes;
}

inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline int atomicOr(int* address, int bits) {
  const int old = *address;
  *address |= bits;
  return old;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int device) {
  return device ? cudaErrorInvalidValue : cudaSuccess;
}

// One multiprocessor, so that a few rows are enough to make a block take several.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 1 : static_cast<int>(simt::shared_bytes);
  return cudaSetDevice(device);
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute, int bytes) {
  if (static_cast<size_t>(bytes) != simt::shared_bytes) return cudaErrorInvalidValue;
  simt::kernels_with_large_shared.insert(reinterpret_cast<const void*>(kernel));
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  const int blocks = gridDim.x * gridDim.y * gridDim.z, size = blockDim.x * blockDim.y * blockDim.z;
  const size_t bytes = config->dynamicSmemBytes;
  const bool large = simt::kernels_with_large_shared.count(reinterpret_cast<const void*>(kernel));
  if (blocks <= 0 || size <= 0 || size > 1024 || bytes > simt::shared_bytes ||
      (bytes > simt::kDefaultSharedBytes && !large) || config->stream != simt::expected_stream) {
    return cudaErrorInvalidValue;
  }

  char* shared = reinterpret_cast<char*>(unghost::cuda::dynamic_shared);
  ASAN_POISON_MEMORY_REGION(shared + bytes, simt::kMostSharedBytes - bytes);
  simt::kernel_call = [&] { kernel(arguments...); };
  for (const int b : simt::shuffled(blocks)) {
    blockIdx = dim3(b % gridDim.x, b / gridDim.x % gridDim.y, b / gridDim.x / gridDim.y);
    std::memset(shared, 0xff, bytes);  // NaN as a float, -1 as an integer
    simt::run_block(size);
  }
  ASAN_UNPOISON_MEMORY_REGION(shared, simt::kMostSharedBytes);
  return cudaSuccess;
}
