#include "common/threads.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace unghost {
namespace {

// A run of pieces that one thread starts on. It is the same from call to call, so that repeated
// passes find their data in that core's cache. A thread that is done helps with the others.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Job {
  int64_t count, grain;
  RangeFunction function;
  const void* context;
  std::vector<Share> shares;
  int (*place_in_team)() = nullptr;
  std::atomic<int> workers{0};
};

void do_piece(const Job& job, int worker, int64_t piece) {
  const int64_t begin = piece * job.grain;
  job.function(job.context, worker, begin, std::min(begin + job.grain, job.count));
}

void work(void* data) {
  Job& job = *static_cast<Job*>(data);
  const int worker = job.workers++;
  const size_t home = job.place_in_team ? job.place_in_team() : worker;
  for (size_t i = 0; i < job.shares.size(); ++i) {
    Share& share = job.shares[(home + i) % job.shares.size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      if (const int64_t piece = share.next++; piece < share.end) do_piece(job, worker, piece);
    }
  }
}

using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);

const pid_t kLoadedIn = getpid();

// The host's OpenMP workers spin for milliseconds after a matrix product, and would take the
// cores from threads of ours. So borrow them: GNU's, LLVM's and Intel's runtimes all have this
// entry point. They do not survive fork(), so a child must not wait for them.
OpenMpParallel host_team() {
  if (getpid() != kLoadedIn) return nullptr;
  static const auto entry = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return entry;
}

void run_on_new_threads(int threads, Job& job) {
  std::vector<std::thread> helpers;
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(work, &job);
  } catch (const std::exception&) {
    // Out of threads: those that started share the work.
  }
  work(&job);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void run_ranges(int threads, int64_t count, int64_t grain, RangeFunction function,
                const void* context) {
  Job job{count, std::max<int64_t>(grain, 1), function, context, {}};
  const int64_t pieces = (count + job.grain - 1) / job.grain;
  if (threads <= 1 || pieces <= 1) {
    for (int64_t piece = 0; piece < pieces; ++piece) do_piece(job, 0, piece);
    return;
  }
  const int64_t shares = std::min<int64_t>(threads, pieces);
  job.shares = std::vector<Share>(shares);
  for (int64_t i = 0; i < shares; ++i) {
    job.shares[i].next = pieces * i / shares;
    job.shares[i].end = pieces * (i + 1) / shares;
  }
  if (const OpenMpParallel parallel = host_team()) {
    static const auto place =
        reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
    job.place_in_team = place;
    // Ask for the whole team: libgomp ends the threads that a smaller one leaves out.
    parallel(work, &job, static_cast<unsigned>(threads), 0);
  } else {
    run_on_new_threads(static_cast<int>(shares), job);
  }
}

}  // namespace unghost
