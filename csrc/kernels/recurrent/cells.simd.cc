#include "kernels/recurrent/cells.h"

#include "runtime/activation_simd.h"

namespace jax_mkl::recurrent {
namespace {

using namespace simd;

// A row's units within each kind of array. An array that is not there stays null.
template <class T>
struct Places {
  JAX_MKL_INLINE Places(const Problem& problem, const Row& row)
      : hidden(problem.hidden),
        first(row.units.begin),
        size(row.units.size()),
        state(row.example * hidden + first),
        narrow(row.position * hidden + first),
        wide(row.position * problem.width() + first) {}

  template <class U>
  static JAX_MKL_INLINE auto At(U* array, int64_t offset) {
    using Typed = std::conditional_t<std::is_const_v<U>, const T, T>;
    using Element = std::conditional_t<std::is_void_v<U>, Typed, U>;
    return array ? static_cast<Element*>(array) + offset : nullptr;
  }
  JAX_MKL_INLINE auto State(auto* array) const { return At(array, state); }
  JAX_MKL_INLINE auto Narrow(auto* array) const { return At(array, narrow); }
  JAX_MKL_INLINE auto Wide(auto* array) const { return At(array, wide); }

  int64_t hidden, first, size, state, narrow, wide;
};

// These move between an array of the call and a row of scratch memory, which has whole vectors.
template <class T>
JAX_MKL_INLINE void Write(const float* from, int64_t size, T* to) {
  if (!to) return;
  ForVectors(size, [=](int64_t at, int count)
                       JAX_MKL_INLINE_LAMBDA { Store(to + at, Load(from + at), count); });
}

template <class T>
JAX_MKL_INLINE void Read(const T* from, int64_t size, float* to, bool adds = false) {
  if (!from) return;
  ForVectors(size, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    const F32 value = Load(from + at, count);
    Store(to + at, adds ? Load(to + at) + value : value);
  });
}

template <class T>
JAX_MKL_INLINE void Add(const T* from, int64_t size, float* to) {
  Read(from, size, to, true);
}

template <class T>
void Clear(T* to, int64_t size, int64_t runs = 1, int64_t stride = 0) {
  for (int64_t run = 0; to && run < runs; ++run) {
    std::memset(to + run * stride, 0, size * sizeof(T));
  }
}

JAX_MKL_INLINE F32 SigmoidSlope(F32 value) { return value * (1.0f - value); }
JAX_MKL_INLINE F32 TanhSlope(F32 value) { return (1.0f - value) * (1.0f + value); }

template <class T>
void ForwardStep(const Problem& problem, const ForwardArrays& arrays, const Row& row) {
  const Places<T> places(problem, row);
  const int64_t hidden = places.hidden, size = places.size, gate_stride = row.gate_stride;
  const T* x = places.Wide(arrays.projected);
  const T* bias = places.At(arrays.bias, row.instance * problem.width() + places.first);
  const float *product = row.product, *h = row.factor + places.first;
  float *next_h = row.next_factor + places.first, *c = row.c + places.first;
  float *gates = places.Wide(arrays.gates), *extra = places.Narrow(arrays.extra);
  T *y = places.Narrow(arrays.y), *cell_states = places.Narrow(arrays.cell_states);
  T* previous = places.Narrow(arrays.previous);

  if (!row.live) {
    Read(h, size, next_h);
    problem.holds ? Write(h, size, y) : Clear(y, size);
    problem.holds ? Write(c, size, cell_states) : Clear(cell_states, size);
    Clear(gates, size, problem.gates, hidden);
    Clear(extra, size);
    return Clear(previous, size);
  }
  const auto input = [=](int gate, int64_t at, int count)
                         JAX_MKL_INLINE_LAMBDA { return Load(x + gate * hidden + at, count); };
  const auto recurrent = [=](int gate, int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    return Load(product + gate * gate_stride + at) + Load(bias + gate * hidden + at, count);
  };
  const auto sum = [=](int gate, int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    return input(gate, at, count) + recurrent(gate, at, count);
  };
  if (problem.cell == Cell::kLstm) {
    ForVectors(size, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 i = Sigmoid(sum(0, at, count)), f = Sigmoid(sum(1, at, count));
      const F32 g = Tanh(sum(2, at, count)), o = Sigmoid(sum(3, at, count));
      const F32 old = Load(c + at);
      Store(c + at, f * old + i * g);
      Store(next_h + at, o);
      if (!gates) return;
      Store(gates + at, i, count);
      Store(gates + hidden + at, f, count);
      Store(gates + 2 * hidden + at, g, count);
      Store(gates + 3 * hidden + at, o, count);
      Store(extra + at, old, count);
    });
    // A pass of its own, since the processor cannot overlap chains as long as two activations.
    ForVectors(size, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 output = Load(next_h + at) * Tanh(Load(c + at));
      Store(next_h + at, output);
      Store(y + at, output, count);
    });
    Write(c, size, cell_states);
  } else {
    // Likewise. A GRU has no cell state, so its place holds the sum of n.
    ForVectors(size, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 r = Sigmoid(sum(0, at, count)), z = Sigmoid(sum(1, at, count));
      const F32 hn = recurrent(2, at, count);
      Store(c + at, input(2, at, count) + r * hn);
      Store(next_h + at, z);
      if (!gates) return;
      Store(gates + at, r, count);
      Store(gates + hidden + at, z, count);
      Store(extra + at, hn, count);
    });
    ForVectors(size, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 n = Tanh(Load(c + at)), z = Load(next_h + at);
      const F32 output = (1.0f - z) * n + z * Load(h + at);
      Store(next_h + at, output);
      Store(y + at, output, count);
      if (gates) Store(gates + 2 * hidden + at, n, count);
    });
  }
  Write(h, size, previous);
}

template <class T>
void ForwardPhase(const Problem& problem, const ForwardArrays& arrays, const Row& row) {
  const Places<T> places(problem, row);
  float *h = row.next_factor + places.first, *c = row.c + places.first;
  if (row.step >= 0) {
    ForwardStep<T>(problem, arrays, row);
  } else {
    Read(places.State(arrays.first[0]), places.size, h);
    Read(places.State(arrays.first[1]), places.size, c);
  }
  if (row.step == problem.steps - 1) {
    Write(h, places.size, places.State(arrays.last[0]));
    Write(c, places.size, places.State(arrays.last[1]));
  }
}

// Takes the cotangent of the state after a live step. Leaves that of the state before it, but for
// the part that comes through the next product.
template <class T>
void BackwardStep(const Problem& problem, const BackwardArrays& arrays, const Row& row) {
  const Places<T> places(problem, row);
  const int64_t hidden = places.hidden;
  const float *gates = places.Wide(arrays.gates), *extra = places.Narrow(arrays.extra);
  const T* previous = places.Narrow(arrays.previous);
  T *dinput = places.Wide(arrays.drives[0]), *dhidden = places.Wide(arrays.drives[1]);
  float *dh = row.h + places.first, *dc = row.c + places.first;
  float* factor = row.next_factor + places.first;
  const auto gate = [=](int index, int64_t at, int count)
                        JAX_MKL_INLINE_LAMBDA { return Load(gates + index * hidden + at, count); };
  const auto put = [=](auto* to, int64_t at, int count, auto... values) JAX_MKL_INLINE_LAMBDA {
    ((Store(to + at, values, count), at += hidden), ...);
  };
  if (problem.cell == Cell::kLstm) {
    return ForVectors(places.size, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 i = gate(0, at, count), f = gate(1, at, count);
      const F32 g = gate(2, at, count), o = gate(3, at, count);
      const F32 c = Load(extra + at, count), squashed = Tanh(f * c + i * g);
      const F32 doutput = Load(dh + at);
      const F32 dcell = Load(dc + at) + doutput * o * TanhSlope(squashed);
      const F32 di = dcell * g * SigmoidSlope(i), df = dcell * c * SigmoidSlope(f);
      const F32 dg = dcell * i * TanhSlope(g), d_o = doutput * squashed * SigmoidSlope(o);
      put(dinput, at, count, di, df, dg, d_o);
      put(factor, at, count, di, df, dg, d_o);
      Store(dh + at, F32{});
      Store(dc + at, dcell * f);
    });
  }
  ForVectors(places.size, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    const F32 r = gate(0, at, count), z = gate(1, at, count), n = gate(2, at, count);
    const F32 doutput = Load(dh + at), dn = doutput * (1.0f - z) * TanhSlope(n);
    const F32 dr = dn * Load(extra + at, count) * SigmoidSlope(r);
    const F32 dz = doutput * (Load(previous + at, count) - n) * SigmoidSlope(z);
    put(dinput, at, count, dr, dz, dn);
    put(dhidden, at, count, dr, dz, dn * r);
    put(factor, at, count, dr, dz, dn * r);
    Store(dh + at, doutput * z);
  });
}

template <class T>
void BackwardPhase(const Problem& problem, const BackwardArrays& arrays, const Row& row) {
  const Places<T> places(problem, row);
  const int64_t size = places.size;
  float *dh = row.h + places.first, *dc = row.c + places.first;
  if (row.step == problem.steps - 1) {
    Read(places.State(arrays.dlast[0]), size, dh);
    Read(places.State(arrays.dlast[1]), size, dc);
  }
  Add(row.product, size, dh);
  if (row.step < 0) {
    Write(dh, size, places.State(arrays.dfirst[0]));
    return Write(dc, size, places.State(arrays.dfirst[1]));
  }
  if (row.live || problem.holds) {
    Add(places.Narrow(arrays.dy), size, dh);
    Add(places.Narrow(arrays.dcell_states), size, dc);
  }
  if (row.live) return BackwardStep<T>(problem, arrays, row);
  for (void* drive : arrays.drives) Clear(places.Wide(drive), size, problem.gates, places.hidden);
}

}  // namespace

template <Isa kTarget>
void CellLoops<kTarget>::Forward(const Problem& problem, const ForwardArrays& arrays,
                                 const Row& row) {
  WithFloatType(problem.dtype, [&]<class T>(T) { ForwardPhase<T>(problem, arrays, row); });
}

template <Isa kTarget>
void CellLoops<kTarget>::Backward(const Problem& problem, const BackwardArrays& arrays,
                                  const Row& row) {
  WithFloatType(problem.dtype, [&]<class T>(T) { BackwardPhase<T>(problem, arrays, row); });
}

template struct CellLoops<kIsa>;

}  // namespace jax_mkl::recurrent
