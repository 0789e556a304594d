// A thread takes a tile of one head's queries, and puts a query in each vector lane. The softmax
// and the heat then need no sums across lanes and no padding of the tokens, and a query's result
// does not depend on its neighbours or on the thread count.
#include "attention/attention.h"
#include "attention/elements.h"
#include "attention/keys.h"
#include "common/threads.h"

namespace unghost::UNGHOST_ISA {
namespace {

constexpr int kBlockRows = 6;  // times two vectors: 12 sums, and their operands, in 16 registers
constexpr int kTile = kBlockRows * kLanes;  // queries
constexpr int64_t kWorkPerPiece = 1 << 19;  // multiply-adds
constexpr float kLog2E = 1.44269504f;

// All heads' values as floats come first, then each thread's arrays.
struct Layout {
  explicit Layout(const AttentionProblem& p)
      : stride(padded(p.dim)),
        values(int64_t{p.batch} * p.heads * p.tokens * stride),
        columns(4 * stride),
        weights(columns + stride * kTile),
        per_thread(padded(weights + int64_t{p.tokens} * kTile)) {
    const int64_t editor = KeyEditor::scratch_floats(p);
    if (editor > per_thread) per_thread = editor;
  }

  int64_t stride, values, columns, weights, per_thread;
};

// The product of a matrix read by elements and one read by vectors.
struct Product {
  const float* left;
  int64_t row_step, depth_step;
  const float* right;
  int64_t right_step, depth;
};

// Calls emit(row, column, vector) for rows from `row` up to `end`, and kVectors from `column`.
template <int kVectors, int kRows = kBlockRows, class Emit>
inline void multiply_rows(const Product& m, int64_t row, int64_t end, int64_t column,
                          const Emit& emit) {
  for (; row + kRows <= end; row += kRows) {
    Vec sums[kRows][kVectors] = {};
    const float* left = m.left + row * m.row_step;
    const float* right = m.right + column;
    for (int64_t i = 0; i < m.depth; ++i, left += m.depth_step, right += m.right_step) {
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const Vec factor = splat(left[r * m.row_step]);
#pragma GCC unroll 2
        for (int c = 0; c < kVectors; ++c) {
          sums[r][c] = multiply_add(factor, load(right + c * kLanes), sums[r][c]);
        }
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 2
      for (int c = 0; c < kVectors; ++c) emit(row + r, column + c * kLanes, sums[r][c]);
    }
  }
  if constexpr (kRows > 1) multiply_rows<kVectors, kRows - 1>(m, row, end, column, emit);
}

// `right` must be readable up to the next whole vector.
template <class Emit>
inline void multiply(const Product m, int64_t rows, int64_t columns, const Emit emit) {
  int64_t column = 0;
  for (; column + kLanes < columns; column += 2 * kLanes) {
    multiply_rows<2>(m, 0, rows, column, emit);
  }
  if (column < columns) multiply_rows<1>(m, 0, rows, column, emit);
}

inline void transpose_4x4(const float* source, int64_t source_step, float* target,
                          int64_t target_step) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad in[4];
  for (int r = 0; r < 4; ++r) __builtin_memcpy(in + r, source + r * source_step, sizeof(Quad));
#ifdef __clang__
#define UNGHOST_PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
  typedef int32_t Picks __attribute__((vector_size(16)));
#define UNGHOST_PICK(a, b, ...) __builtin_shuffle(a, b, Picks{__VA_ARGS__})
#endif
  const auto low = [](Quad a, Quad b) { return UNGHOST_PICK(a, b, 0, 4, 1, 5); };
  const auto high = [](Quad a, Quad b) { return UNGHOST_PICK(a, b, 2, 6, 3, 7); };
#undef UNGHOST_PICK
  const Quad a = low(in[0], in[2]), b = low(in[1], in[3]);
  const Quad c = high(in[0], in[2]), d = high(in[1], in[3]);
  const Quad out[4] = {low(a, b), high(a, b), low(c, d), high(c, d)};
  for (int r = 0; r < 4; ++r) __builtin_memcpy(target + r * target_step, out + r, sizeof(Quad));
}

// Writes whole vectors, the last one filled up with zeros.
template <Dtype kDtype>
inline void read_row(const void* source, int64_t dim, float* target) {
  for_vectors(dim,
              [=](int64_t i, int lanes) { store(target + i, load_as(kDtype, source, i, lanes)); });
}

template <Dtype kDtype>
class Tile {
 public:
  // `head` counts through all batch items.
  Tile(const AttentionProblem& p, const Layout& layout, int64_t head, int64_t first, float* scratch)
      : p_(p),
        stride_(layout.stride),
        head_(head),
        item_(head / p.heads),
        first_(first),
        count_(p.queries - first < kTile ? static_cast<int>(p.queries - first) : kTile),
        rows_(scratch),
        columns_(scratch + layout.columns),
        weights_(scratch + layout.weights) {}

  void run(const float* values) {
    read_queries();
    const float* keys = p_.keys + head_ * p_.tokens * p_.dim;
    multiply({keys, p_.dim, 1, columns_, kTile, p_.dim}, p_.tokens, count_,
             [weights = weights_](int64_t token, int64_t query, Vec logits) {
               store(weights + token * kTile + query, logits);
             });
    for (int query = 0; query < count_; query += kLanes) {
      prefetch_queries(kTile + query);
      exponentiate(query);
    }
    write_heat();
    write_output(values + head_ * p_.tokens * stride_);
  }

 private:
  void* row(const HeadArray& array, int64_t query) const {
    return row_of(array, kDtype, item_, head_ - item_ * p_.heads, first_ + query);
  }

  // A vector's worth: a head's rows usually lie too far apart for the CPU to foresee them.
  // Inlined by force, as GCC can drop a call that only prefetches.
  __attribute__((always_inline)) void prefetch_queries(int query) const {
    const int64_t bytes = int64_t{p_.dim} * (kDtype == Dtype::kFloat32 ? 4 : 2);
    for (int r = query; r < query + kLanes && first_ + r < p_.queries; ++r) {
      const char* start = static_cast<const char*>(row(p_.q, r));
      for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(start + i, 0, 2);
    }
  }

  // Lanes beyond the last query repeat it, so that they hold ordinary numbers.
  void read_queries() {
    const int64_t dim = p_.dim, stride = stride_;
    float *rows = rows_, *columns = columns_;
    for (int query = 0; query < (count_ + kLanes - 1) / kLanes * kLanes; query += 4) {
      for (int r = 0; r < 4; ++r) {
        const int source = query + r < count_ ? query + r : count_ - 1;
        read_row<kDtype>(row(p_.q, source), dim, rows + r * stride);
      }
      for (int64_t i = 0; i < dim; i += 4) {
        transpose_4x4(rows + i, stride, columns + i * kTile + query, kTile);
      }
    }
  }

  // The softmax of one vector of queries, but for the division, which is cheaper on the results.
  void exponentiate(int query) {
    float* const begin = weights_ + query;
    const int64_t end = int64_t{p_.tokens} * kTile;
    // Two chains, as one would wait for each comparison.
    Vec peak = load(begin), other = load(begin + end - kTile), sum{};
    for (int64_t i = kTile; i + kTile < end; i += 2 * kTile) {
      peak = max(peak, load(begin + i));
      other = max(other, load(begin + i + kTile));
    }
    peak = max(peak, other);
    const Vec factor = splat(p_.scale * kLog2E);
    for (int64_t i = 0; i < end; i += kTile) {
      const Vec weight = exp2_of_negative((load(begin + i) - peak) * factor);
      store(begin + i, weight);
      sum += weight;
    }
    store(inverses_ + query, 1 / sum);
  }

  void write_heat() const {
    for (int64_t word = 0; word < p_.words; ++word) {
      const bool* wanted = p_.heat_tokens + (item_ * p_.words + word) * p_.tokens;
      Vec sums[kTile / kLanes] = {};
      int tokens = 0;
      for (int64_t token = 0; token < p_.tokens; ++token) {
        if (!wanted[token]) continue;
        ++tokens;
        for (int i = 0; i < count_; i += kLanes) {
          sums[i / kLanes] += load(weights_ + token * kTile + i);
        }
      }
      const float share = tokens ? 1.f / tokens : 0;
      float* heat = p_.head_heat + (head_ * p_.words + word) * p_.queries + first_;
      for_vectors(count_, [&](int64_t i, int lanes) {
        store(heat + i, sums[i / kLanes] * load(inverses_ + i) * share, lanes);
      });
    }
  }

  void write_output(const float* values) const {
    multiply({weights_, 1, kTile, values, stride_, p_.tokens}, count_, p_.dim,
             [output = row(p_.output, 0), step = p_.output.row_stride, dim = p_.dim,
              inverses = inverses_](int64_t query, int64_t i, Vec sum) {
               const int lanes = dim - i < kLanes ? static_cast<int>(dim - i) : kLanes;
               store_as(kDtype, output, query * step + i, sum * inverses[query], lanes);
             });
  }

  const AttentionProblem& p_;
  const int64_t stride_, head_, item_, first_;
  const int count_;
  float* const rows_;      // [4, stride]: queries on their way to `columns_`
  float* const columns_;   // [stride, kTile]: the queries, transposed
  float* const weights_;   // [tokens, kTile]: logits, then their exponentials
  float inverses_[kTile];  // of each query's sum of weights
};

template <Dtype kDtype>
void prepare_token(const AttentionProblem& p, int64_t index, float* value, float* scratch) {
  const int64_t token = index % p.tokens, head = index / p.tokens % p.heads;
  const int64_t item = index / p.tokens / p.heads;
  read_row<kDtype>(row_of(p.v, kDtype, item, head, token), p.dim, value);
  const void* source = row_of(p.k, kDtype, item, head, token);
  float* key = p.keys + index * p.dim;
  for_vectors(p.dim, [&](int64_t i, int lanes) {
    store(key + i, load_as(kDtype, source, i, lanes), lanes);
  });
  if (p.size > 0 && p.targets[item * p.tokens + token]) {
    const float* atoms = p.atoms + item * p.atoms_batch_stride + head * p.size * p.dim;
    KeyEditor(p, scratch).orthogonalise(key, atoms);
  }
}

// `map` counts through all items' words.
void average_heads(const AttentionProblem& p, int64_t map) {
  const int64_t step = int64_t{p.words} * p.queries;
  const float* heads = p.head_heat + map / p.words * p.heads * step + map % p.words * p.queries;
  for_vectors(p.queries, [&](int64_t i, int lanes) {
    Vec sum{};
    for (int64_t head = 0; head < p.heads; ++head) sum += load(heads + head * step + i, lanes);
    store(p.heat + map * p.queries + i, sum / static_cast<float>(p.heads), lanes);
  });
}

template <Dtype kDtype>
void attend(const AttentionProblem& p, float* scratch, int threads) {
  const Layout layout(p);
  const auto own = [&](int worker) { return scratch + layout.values + worker * layout.per_thread; };
  const int64_t heads = int64_t{p.batch} * p.heads;
  parallel_for(threads, heads * p.tokens, p.tokens, [&](int worker, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      prepare_token<kDtype>(p, i, scratch + i * layout.stride, own(worker));
    }
  });
  if (p.queries == 0) return;

  const int64_t tiles = (p.queries + kTile - 1) / kTile;
  const int64_t grain = kWorkPerPiece / kTile / p.tokens / p.dim;
  parallel_for(threads, heads * tiles, grain, [&](int worker, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Tile<kDtype>(p, layout, i / tiles, i % tiles * kTile, own(worker)).run(scratch);
    }
  });
  parallel_for(threads, int64_t{p.batch} * p.words, kWorkPerPiece / p.heads / p.queries,
               [&](int, int64_t begin, int64_t end) {
                 for (int64_t map = begin; map < end; ++map) average_heads(p, map);
               });
}

}  // namespace

int64_t attention_scratch_floats(const AttentionProblem& p, int threads) {
  const Layout layout(p);
  return layout.values + threads * layout.per_thread;
}

void cross_attention(const AttentionProblem& p, float* scratch, int threads) {
  switch (p.dtype) {
    case Dtype::kFloat32:
      return attend<Dtype::kFloat32>(p, scratch, threads);
    case Dtype::kFloat16:
      return attend<Dtype::kFloat16>(p, scratch, threads);
    case Dtype::kBfloat16:
      return attend<Dtype::kBfloat16>(p, scratch, threads);
  }
}

}  // namespace unghost::UNGHOST_ISA
