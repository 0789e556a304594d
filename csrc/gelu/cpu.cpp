#include "common/simd.h"
#include "common/threads.h"
#include "gelu/gelu.h"

namespace unghost::UNGHOST_ISA {

// x (1 + tanh u) / 2 is x sigmoid(2u), for u = sqrt(2 / pi) (x + 0.044715 x^3).
void tanh_gelu(float* values, int64_t count, int threads) {
  constexpr float kLinear = 2.30220819f;  // 2 sqrt(2 / pi) log2(e)
  constexpr float kCubic = 0.044715f * kLinear;
  constexpr int64_t kFloatsPerPiece = 1 << 15;
  parallel_for(threads, count, kFloatsPerPiece, [&](int, int64_t begin, int64_t end) {
    for_vectors(end - begin, [&](int64_t offset, int lanes) {
      const Vec x = load(values + begin + offset, lanes);
      const Vec power = x * multiply_add(x * x, splat(kCubic), splat(kLinear));
      const Vec odds = exp2_of_negative(-abs(power));
      store(values + begin + offset, select(x < 0.f, x * odds, x) / (1.f + odds), lanes);
    });
  });
}

}  // namespace unghost::UNGHOST_ISA
