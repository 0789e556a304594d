// The Python module. It only dispatches: unghost.ops checks the arguments, owns the memory, and
// passes addresses as integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <tuple>

#include "attention/attention.h"
#include "descend/descend.h"
#include "gelu/gelu.h"
#include "omp/omp.h"
#include "semi_nmf/semi_nmf.h"
#include "unit_rows/unit_rows.h"

namespace py = pybind11;

namespace unghost {
namespace {

using Address = std::uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

void bind_problems(py::module_& module) {
  py::class_<UnitRowsProblem>(module, "UnitRowsProblem")
      .def(py::init([](Address source, Address result, int64_t rows, int64_t dim, int64_t stride) {
        return UnitRowsProblem{at<float>(source), at<float>(result), rows, dim, stride};
      }));
  module.attr("ROW_IS_ZERO") = static_cast<int>(kRowIsZero);
  module.attr("ROW_IS_NOT_FINITE") = static_cast<int>(kRowIsNotFinite);

  py::class_<OmpProblem>(module, "OmpProblem")
      .def(py::init([](Address vectors, Address atoms, Address offsets, Address gram,
                       Address cosines, Address support, Address coefficients, Address stop,
                       int64_t batch, int size, int dim, int max_atoms, float max_cosine) {
        return OmpProblem{at<float>(vectors),
                          at<float>(atoms),
                          at<int64_t>(offsets),
                          at<float>(gram),
                          at<float>(cosines),
                          at<int64_t>(support),
                          at<float>(coefficients),
                          at<int64_t>(stop),
                          batch,
                          size,
                          dim,
                          max_atoms,
                          max_cosine};
      }));

  py::class_<SemiNmfProblem>(module, "SemiNmfProblem")
      .def(py::init([](const std::array<Address, 18>& a, int64_t batch, int64_t tiles, int dim,
                       int rank, int first_step, int last_step, double tol) {
        return SemiNmfProblem{at<float>(a[0]),
                              at<int64_t>(a[1]),
                              at<int64_t>(a[2]),
                              at<int64_t>(a[3]),
                              at<float>(a[4]),
                              at<float>(a[5]),
                              at<float>(a[6]),
                              at<double>(a[7]),
                              at<int64_t>(a[8]),
                              at<bool>(a[9]),
                              at<double>(a[10]),
                              at<float>(a[11]),
                              at<float>(a[12]),
                              at<float>(a[13]),
                              at<double>(a[14]),
                              at<double>(a[15]),
                              at<double>(a[16]),
                              at<float>(a[17]),
                              batch,
                              tiles,
                              dim,
                              rank,
                              first_step,
                              last_step,
                              tol};
      }));

  py::class_<DescendProblem>(module, "DescendProblem")
      .def(py::init([](Address slopes, Address grams, Address owners, Address codes, int64_t rows,
                       int rank, int max_sweeps, float tol) {
        return DescendProblem{at<float>(slopes),
                              at<float>(grams),
                              at<int64_t>(owners),
                              at<float>(codes),
                              rows,
                              rank,
                              max_sweeps,
                              tol};
      }));
}

void bind_attention_problem(py::module_& module) {
  py::enum_<Dtype>(module, "Dtype")
      .value("FLOAT32", Dtype::kFloat32)
      .value("FLOAT16", Dtype::kFloat16)
      .value("BFLOAT16", Dtype::kBfloat16);
  using Strided = std::tuple<Address, int64_t, int64_t, int64_t>;
  py::class_<AttentionProblem>(module, "AttentionProblem")
      .def(py::init([](const std::array<Strided, 4>& arrays, Address targets, Address heat_tokens,
                       Address atoms, int64_t atoms_batch_stride, Address keys, Address head_heat,
                       Address heat, const std::array<int, 6>& shape, int size, int max_atoms,
                       float max_cosine, float beta, float scale, bool sequential, Dtype dtype) {
        const auto array = [&](int index) {
          const auto [data, batch_stride, head_stride, row_stride] = arrays[index];
          return HeadArray{at<void>(data), batch_stride, head_stride, row_stride};
        };
        const auto [batch, heads, queries, tokens, dim, words] = shape;
        return AttentionProblem{array(0),
                                array(1),
                                array(2),
                                array(3),
                                at<bool>(targets),
                                at<bool>(heat_tokens),
                                at<float>(atoms),
                                atoms_batch_stride,
                                at<float>(keys),
                                at<float>(head_heat),
                                at<float>(heat),
                                batch,
                                heads,
                                queries,
                                tokens,
                                dim,
                                words,
                                size,
                                max_atoms,
                                max_cosine,
                                beta,
                                scale,
                                sequential,
                                dtype};
      }));
}

void bind_cpu(py::module_& module) {
  py::enum_<Isa>(module, "Isa")
      .value("PORTABLE", Isa::kPortable)
      .value("AVX2", Isa::kAvx2)
      .value("AVX512", Isa::kAvx512);
  module.def("cpu_supports", is_supported);
  module.def(
      "cpu_unit_rows",
      [](const UnitRowsProblem& problem, Isa isa, int threads) {
        return UNGHOST_KERNEL_FOR(isa, unit_rows)(problem, threads);
      },
      WithoutGil());
  module.def(
      "cpu_tanh_gelu",
      [](Address values, int64_t count, Isa isa, int threads) {
        UNGHOST_KERNEL_FOR(isa, tanh_gelu)(at<float>(values), count, threads);
      },
      WithoutGil());
  module.def(
      "cpu_omp_gram",
      [](Address atoms, int size, int dim, Address gram, Isa isa, int threads) {
        UNGHOST_KERNEL_FOR(isa, omp_gram)(at<float>(atoms), size, dim, at<float>(gram), threads);
      },
      WithoutGil());
  module.def("cpu_omp_scratch_floats", [](int64_t batch, int size, int dim, int max_atoms, Isa isa,
                                          int threads) {
    return UNGHOST_KERNEL_FOR(isa, omp_scratch_floats)(batch, size, dim, max_atoms, threads);
  });
  module.def(
      "cpu_omp",
      [](const OmpProblem& problem, Address scratch, Isa isa, int threads) {
        UNGHOST_KERNEL_FOR(isa, omp)(problem, at<float>(scratch), threads);
      },
      WithoutGil());
  module.def(
      "cpu_semi_nmf",
      [](const SemiNmfProblem& problem, Isa isa, int threads) {
        UNGHOST_KERNEL_FOR(isa, semi_nmf)(problem, threads);
      },
      WithoutGil());
  module.def(
      "cpu_descend",
      [](const DescendProblem& problem, Isa isa, int threads) {
        UNGHOST_KERNEL_FOR(isa, descend)(problem, threads);
      },
      WithoutGil());
  module.def("cpu_attention_scratch_floats",
             [](const AttentionProblem& problem, Isa isa, int threads) {
               return UNGHOST_KERNEL_FOR(isa, attention_scratch_floats)(problem, threads);
             });
  module.def(
      "cpu_cross_attention",
      [](const AttentionProblem& problem, Address scratch, Isa isa, int threads) {
        UNGHOST_KERNEL_FOR(isa, cross_attention)(problem, at<float>(scratch), threads);
      },
      WithoutGil());
}

#ifdef UNGHOST_CUDA_VERSION
void bind_cuda(py::module_& module) {
  module.attr("CUDA_VERSION") = UNGHOST_CUDA_VERSION;
#ifdef UNGHOST_CUDA_ARCHITECTURES
  module.attr("CUDA_ARCHITECTURES") = UNGHOST_CUDA_ARCHITECTURES;
#endif
  module.def("cuda_why_unusable", cuda::why_unusable, WithoutGil());
  module.def(
      "cuda_unit_rows",
      [](const UnitRowsProblem& problem, Address flags, int device, Address stream) {
        cuda::unit_rows(problem, at<int32_t>(flags), {device, at<void>(stream)});
      },
      WithoutGil());
  module.def("cuda_omp_scratch_floats", cuda::omp_scratch_floats);
  module.def(
      "cuda_omp",
      [](const OmpProblem& problem, Address scratch, int device, Address stream) {
        cuda::omp(problem, at<float>(scratch), {device, at<void>(stream)});
      },
      WithoutGil());
  module.def(
      "cuda_semi_nmf",
      [](const SemiNmfProblem& problem, int device, Address stream) {
        cuda::semi_nmf(problem, {device, at<void>(stream)});
      },
      WithoutGil());
  module.def(
      "cuda_descend",
      [](const DescendProblem& problem, int device, Address stream) {
        cuda::descend(problem, {device, at<void>(stream)});
      },
      WithoutGil());
  module.def("cuda_attention_scratch_floats", cuda::attention_scratch_floats);
  module.def(
      "cuda_cross_attention",
      [](const AttentionProblem& problem, Address scratch, int device, Address stream) {
        cuda::cross_attention(problem, at<float>(scratch), {device, at<void>(stream)});
      },
      WithoutGil());
}
#else
void bind_cuda(py::module_& module) { module.attr("CUDA_VERSION") = py::none(); }
#endif

}  // namespace
}  // namespace unghost

PYBIND11_MODULE(_native, module) {
  unghost::bind_problems(module);
  unghost::bind_attention_problem(module);
  unghost::bind_cpu(module);
  unghost::bind_cuda(module);
}
