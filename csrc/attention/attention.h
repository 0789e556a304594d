// Cross-attention with key-space OSP and heat. python/unghost/ops/attention_twin.py is the
// specification.
//
// Per batch item and head, each target token's key k is replaced. With u = k / |k|:
//  - OMP: k - beta * (k - |k| r), where r is the pursuit's residual of u before it is normalised,
//    and zero if it vanished. So a vanished key becomes (1 - beta) k.
//  - sequential: for each of the first `max_atoms` non-zero atoms a with |a . u| < max_cosine, in
//    turn, k -= beta * (a . k) a.
// A key that is zero or not finite, or for which no atom is chosen, stays as it is.
#pragma once

#include <cstdint>

#include "common/cuda_device.h"
#include "common/isa.h"

namespace unghost {

enum class Dtype : int { kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2 };

// A [batch, heads, rows, dim] array of the problem's dtype. Strides count elements and may be 0;
// the last axis has stride 1. Nothing is aligned beyond its element size.
struct HeadArray {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
};

// Plain pointers are to contiguous arrays. `batch`, `heads`, `tokens` and `dim` are at least 1;
// `queries`, `words` and `size` may be 0. No axis is longer than 2^30.
struct AttentionProblem {
  HeadArray q, k, v, output;   // `queries` rows in q and output, `tokens` rows in k and v
  const bool* targets;         // [batch, tokens]: the keys to orthogonalise
  const bool* heat_tokens;     // [batch, words, tokens]
  const float* atoms;          // [batch or 1, heads, size, dim]: rows of unit length or zero
  int64_t atoms_batch_stride;  // 0 if all batch items share the atoms
  float* keys;                 // out, [batch, heads, tokens, dim]: all keys, as they were used
  float* head_heat;            // scratch, [batch, heads, words, queries], so no atomics are needed
  float* heat;  // out, [batch, words, queries]: mean over heads and a word's tokens, or 0 if none
  int batch, heads, queries, tokens, dim, words;
  int size;       // atoms per head. 0 if the keys stay as they are, as when beta or max_atoms is 0
  int max_atoms;  // at most `size`
  float max_cosine;  // above 1 if nothing is filtered
  float beta;
  float scale;  // of the logits
  bool sequential;
  Dtype dtype;
};

// `scratch` holds attention_scratch_floats(...) floats, which reads no pointer of the problem.
UNGHOST_DECLARE_KERNEL(int64_t attention_scratch_floats(const AttentionProblem& problem,
                                                        int threads))
UNGHOST_DECLARE_KERNEL(void cross_attention(const AttentionProblem& problem, float* scratch,
                                            int threads))

namespace cuda {

// -1 if the kernel cannot take the shape: too many tokens, or too little shared memory.
int64_t attention_scratch_floats(const AttentionProblem& problem, int device);
void cross_attention(const AttentionProblem& problem, float* scratch, Queue queue);

}  // namespace cuda
}  // namespace unghost
