#include "common/linalg.h"
#include "common/threads.h"
#include "omp/fits.h"
#include "omp/omp.h"

namespace unghost::UNGHOST_ISA {
namespace {

constexpr int64_t kFloatsPerPiece = 1 << 15;
constexpr float kNaN = __builtin_nanf("");

// Where one thread's arrays lie in its part of the scratch.
struct Layout {
  Layout(int size, int dim, int max_atoms)
      : steps(omp_steps(size, dim, max_atoms)), stride(whole_lines(steps)) {
    residual = take(dim);
    basis = take(steps * whole_lines(dim));
    factor = take(steps * stride);
    vectors = take(Fit::kVectors * stride);
    cosines = take(size);
    scores = take(size);
  }

  int64_t take(int64_t floats) {
    const int64_t start = total;
    total += whole_lines(floats);
    return start;
  }

  int steps;
  int64_t stride, total = 0;
  int64_t residual, basis, factor, vectors, cosines, scores;
};

// The pursuit of one target. `threads` share its passes over all atoms.
class Pursuit {
 public:
  Pursuit(const OmpProblem& p, int64_t row, const Layout& layout, float* scratch, int threads)
      : p_(p),
        row_(row),
        threads_(threads),
        dim_(p.dim),
        size_(p.offsets ? static_cast<int>(p.offsets[row + 1] - p.offsets[row]) : p.size),
        steps_(layout.steps),
        rounding_(omp_rounding(p.dim, layout.steps)),
        start_{p.vectors + row * p.dim,
               p.atoms + (p.offsets ? p.offsets[row] * p.dim : 0),
               p.gram,
               size_,
               dim_,
               layout.stride,
               p.support + row * p.max_atoms,
               scratch + layout.residual,
               scratch + layout.basis,
               scratch + layout.factor,
               scratch + layout.vectors},
        cosines_(scratch + layout.cosines),
        scores_(scratch + layout.scores) {}

  void run() {
    if (steps_ > 0) filter();
    GramFit fit(start_);
    while (fit.chosen < steps_) {
      const int k = best_atom(fit);
      if (k < 0) break;
      if (!fit.add(k)) return go_on_with_a_basis(fit.chosen);
      cosines_[k] = kNaN;
    }
    finish(fit, false);
  }

 private:
  // Starts again from the atoms that a GramFit took, which are far from dependent.
  void go_on_with_a_basis(int chosen) {
    BasisFit fit(start_);
    for (int j = 0; j < chosen; ++j) fit.add(static_cast<int>(fit.support[j]));
    while (fit.chosen < steps_ && !fit.vanished()) {
      int k = best_atom(fit);
      // Many atoms in a row can be dependent, and one pass scores them all.
      for (bool scored_all = false; k >= 0; scored_all = true) {
        cosines_[k] = kNaN;
        if (fit.add(k)) break;
        if (!scored_all) correlate_all(fit.residual(), scores_);
        k = best_scored();
      }
      if (k < 0) break;
    }
    finish(fit, fit.vanished());
  }

  template <class AnyFit>
  void finish(AnyFit& fit, bool vanished) {
    float* coefficients = p_.coefficients + row_ * p_.max_atoms;
    fit.finish(coefficients);
    if (!vanished && fit.chosen > 0) {
      const float length = __builtin_sqrtf(dot(fit.remainder, fit.remainder, dim_));
      scale(fit.remainder, 1 / length, dim_, p_.vectors + row_ * dim_);
    }
    for (int j = fit.chosen; j < p_.max_atoms; ++j) {
      fit.support[j] = -1;
      coefficients[j] = 0;
    }
    p_.stop[row_] = vanished                            ? kVanished
                    : fit.chosen == p_.max_atoms        ? kMaxAtoms
                    : fit.chosen == 0 && all_filtered() ? kFiltered
                                                        : kExhausted;
  }

  const float* atom(int64_t k) const { return start_.atom(k); }
  bool is_usable(int k) const { return !__builtin_isnan(cosines_[k]); }

  void correlate_all(const float* x, float* out) const {
    const int64_t grain = (kFloatsPerPiece / dim_ / 4 + 1) * 4;
    // A pass over less than this is over before a second thread has joined in.
    const int threads = static_cast<int64_t>(size_) * dim_ > 4 * kFloatsPerPiece ? threads_ : 1;
    parallel_for(threads, size_, grain, [&](int, int64_t begin, int64_t end) {
      dots(atom(begin), dim_, end - begin, x, dim_, out + begin);
    });
  }

  void filter() {
    if (p_.cosines) {
      __builtin_memcpy(cosines_, p_.cosines + row_ * size_, size_ * sizeof(float));
    } else {
      correlate_all(start_.target, cosines_);
    }
    for_at_least(cosines_, p_.max_cosine - rounding_, [&](int k) {
      if (__builtin_fabsf(cosines_[k]) > p_.max_cosine + rounding_ ||
          __builtin_fabsf(dot(atom(k), start_.target, dim_)) >= p_.max_cosine) {
        cosines_[k] = kNaN;
      }
    });
  }

  bool all_filtered() const {
    bool dropped = false;
    for (int k = 0; k < size_; ++k) {
      if (!is_usable(k)) {
        dropped = true;
      } else if (dot(atom(k), atom(k), dim_) > 0) {
        return false;
      }
    }
    return dropped;
  }

  // Calls body(k), in order, for each atom whose |values[k]| is at least `floor`.
  template <class Body>
  void for_at_least(const float* values, float floor, const Body& body) const {
    constexpr int kGroup = 8 * kLanes;  // few groups hold such an atom
    for (int64_t first = 0; first < size_; first += kGroup) {
      const bool whole = first + kGroup <= size_;
      if (whole) {
        Vec highest{};
        for (int i = 0; i < kGroup; i += kLanes) {
          highest = max(abs(load(values + first + i)), highest);
        }
        if (!lanes_at_least(highest, floor)) continue;
      }
      for_vectors(whole ? kGroup : size_ - first, [&](int64_t i, int lanes) {
        unsigned in = lanes_at_least(abs(load(values + first + i, lanes)), floor);
        for (in &= (1u << lanes) - 1; in; in &= in - 1) {
          body(static_cast<int>(first + i) + __builtin_ctz(in));
        }
      });
    }
  }

  // The usable atom that correlates best with the residual, or -1.
  template <class AnyFit>
  int best_atom(AnyFit& fit) {
    const float floor = fit.chosen == 0 || p_.gram ? screen(fit) : 0;
    if (!(floor > 0)) {
      correlate_all(fit.residual(), scores_);
      return best_scored();
    }
    int best = -1, count = 0;
    for_at_least(scores_, floor, [&](int k) { best = k, ++count; });
    if (count == 1) return best;  // the usual case, which needs no residual

    const float* residual = fit.residual();
    float highest = kUncorrelated;
    best = -1;
    for_at_least(scores_, floor, [&](int k) {
      const float score = __builtin_fabsf(dot(atom(k), residual, dim_));
      if (score > highest) best = k, highest = score;
    });
    return best;
  }

  // Estimates the scores in Gram space, and returns the least estimate that can be the best's.
  template <class AnyFit>
  float screen(AnyFit& fit) {
    const float* coefficients = fit.coefficients();
    const float margin = 2 * fit.uncertainty(rounding_);
    if (!(margin < 1)) return 0;
    const auto gram_row = [gram = p_.gram, support = fit.support, size = size_](int64_t j) {
      return gram + support[j] * size;
    };
    Vec highest{};
    const auto emit = [&highest, scores = scores_](int64_t i, Vec v, int lanes) {
      store(scores + i, v, lanes);
      highest = max(abs(v), highest);
    };
    subtract_rows(cosines_, size_, coefficients, fit.chosen, gram_row, emit);
    return max_lane(highest) - margin;
  }

  int best_scored() const {
    int best = -1;
    float highest = kUncorrelated;
    for (int k = 0; k < size_; ++k) {
      const float score = __builtin_fabsf(scores_[k]);
      if (score > highest && is_usable(k)) best = k, highest = score;
    }
    return best;
  }

  const OmpProblem& p_;
  const int64_t row_;
  const int threads_, dim_, size_, steps_;
  const float rounding_;
  const Fit start_;
  // With the target. NaN, which wins no comparison, marks an atom as filtered, chosen or dependent.
  float* const cosines_;
  float* const scores_;  // correlations with the residual
};

// With fewer targets than threads, the threads share each target instead.
int row_workers(int64_t batch, int threads) { return batch < threads ? 1 : threads; }

}  // namespace

void omp_gram(const float* atoms, int size, int dim, float* gram, int threads) {
  constexpr int64_t kBlock = 48;  // atoms, which stay in the L2 cache while the others go by
  const auto atom = [=](int64_t k) { return atoms + k * dim; };
  const auto emit = [=](int64_t i, int64_t j, float value) {
    gram[i * size + j] = gram[j * size + i] = value;
  };
  parallel_for(threads, size, kBlock, [&](int, int64_t begin, int64_t end) {
    row_products<4, 3>(atom, 0, end, atom, begin, end, dim, emit);
  });
}

int64_t omp_scratch_floats(int64_t batch, int size, int dim, int max_atoms, int threads) {
  return row_workers(batch, threads) * Layout(size, dim, max_atoms).total;
}

void omp(const OmpProblem& p, float* scratch, int threads) {
  const Layout layout(p.size, p.dim, p.max_atoms);
  const int workers = row_workers(p.batch, threads);
  const int64_t floats_per_row = (p.size + int64_t{1}) * p.dim;
  parallel_for(
      workers, p.batch, kFloatsPerPiece / floats_per_row,
      [&](int worker, int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          Pursuit(p, row, layout, scratch + worker * layout.total, threads / workers).run();
        }
      });
}

}  // namespace unghost::UNGHOST_ISA
