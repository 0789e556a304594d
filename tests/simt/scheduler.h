// Runs one CUDA block, a fibre per thread, in an order meant to expose missing barriers.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "fibre.h"

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

constexpr int kLanes = 32;

inline std::minstd_rand order;

[[noreturn]] inline void fail(const char* message) {
  std::fprintf(stderr, "simt: %s\n", message);
  std::_Exit(1);
}

inline std::vector<int> shuffled(int count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  std::shuffle(values.begin(), values.end(), order);
  return values;
}

enum class Wait { kWarp, kBlock, kExit };

struct Thread {
  explicit Thread(void (*body)()) : fibre(body) {}
  Fibre fibre;
  dim3 index;
  Wait wait = Wait::kExit;
  int line = 0;  // of the call that it waits in
  int turn = 0;  // which of `posted` is in use; with two, an exchange needs only one wait
  uint64_t posted[2] = {};
};

inline std::deque<Thread> threads;
inline Thread* self;
inline Thread* own_warp[kLanes];
inline std::function<void()> kernel_call;

inline void wait_for(Wait wait, int line) {
  self->wait = wait;
  self->line = line;
  Fibre::yield();
}

inline void thread_body() {
  self->turn = 0;
  kernel_call();
  self->wait = Wait::kExit;
  self->line = 0;
}

inline bool wait_together(const Thread& a, const Thread& b) {
  return a.wait == b.wait && a.line == b.line;
}

// A warp runs alone, all the way to its next block barrier: the greatest skew that a GPU allows.
inline void run_warp(int warp) {
  for (int lane = 0; lane < kLanes; ++lane) own_warp[lane] = &threads[warp * kLanes + lane];
  do {
    const int first = order() % kLanes, step = order() % kLanes | 1;  // odd: visits every lane
    for (int i = 0; i < kLanes; ++i) {
      self = own_warp[(first + i * step) % kLanes];
      threadIdx = self->index;
      self->fibre.resume();
    }
    for (const Thread* thread : own_warp) {
      if (!wait_together(*thread, *own_warp[0])) fail("a warp's lanes wait at different places");
    }
  } while (own_warp[0]->wait == Wait::kWarp);
}

inline void run_block(int size) {
  if (size % kLanes != 0) fail("only blocks of whole warps are emulated");
  while (static_cast<int>(threads.size()) < size) threads.emplace_back(thread_body);
  for (int t = 0; t < size; ++t) {
    threads[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
  }
  do {
    for (const int warp : shuffled(size / kLanes)) run_warp(warp);
    for (int t = 0; t < size; t += kLanes) {
      if (!wait_together(threads[t], threads[0])) fail("a block's warps wait at different places");
    }
  } while (threads[0].wait == Wait::kBlock);
}

}  // namespace simt
