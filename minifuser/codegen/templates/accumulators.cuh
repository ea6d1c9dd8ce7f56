// Accumulators. Each starts as its `identity()`. `add` takes one vector of terms, and `merge` another accumulator.
// None has default member initialisers: in an array of arrays, NVRTC applies those to the first row only.

template <class State> __forceinline__ void reset(State& state) { state = State::identity(); }
template <class State, int N> __forceinline__ void reset(State (&states)[N]) {
  #pragma unroll
  for (int n = 0; n < N; ++n) reset(states[n]);
}

template <class T> __forceinline__ T lowest() {
  if constexpr (is_float<T>) return -bit_cast<float>(0x7f800000); else return T(T(-1) < 0 ? 1ull << (8 * sizeof(T) - 1) : 0);
}

template <class T> __forceinline__ T highest() {
  if constexpr (is_float<T>) return -lowest<T>(); else return ~lowest<T>();
}

// Merges `state(first)` and those after it in pairs, so that few merges wait for one another.
template <int COUNT, class Source> __forceinline__ auto merge_tree(Source state, int first = 0) {
  if constexpr (COUNT == 1) {
    return state(first);
  } else {
    auto total = merge_tree<COUNT / 2>(state, first);
    total.merge(merge_tree<COUNT - COUNT / 2>(state, first + COUNT / 2));
    return total;
  }
}

// Terms meet each other before they meet a total that may be far larger.
template <class Accumulator, class T, int N> __forceinline__ void add_terms(Accumulator& total, const T (&terms)[N]) {
  Accumulator part{terms[0]};
  #pragma unroll
  for (int j = 1; j < N; ++j) part.merge({terms[j]});
  total.merge(part);
}

template <class Accumulator, class T> __forceinline__ void add_one(Accumulator& total, T term) {
  const T terms[1] = {term};
  total.add(terms);
}
template <class Accumulator, class T> __forceinline__ void add_one(Accumulator& total, T term, long long index) {
  const T terms[1] = {term};
  total.add(terms, &index);
}

// The terms whose bits are set in `real`.
template <class Accumulator, class T, int N> __forceinline__ void add_some(Accumulator& total, const T (&terms)[N], unsigned real) {
  if (real == (1 << N) - 1) return total.add(terms);
  Accumulator part = Accumulator::identity();
  #pragma unroll
  for (int j = 0; j < N; ++j) if (real >> j & 1) add_one(part, terms[j]);
  total.merge(part);
}

template <class T> struct alignas(4) alignas(T) Sum {
  T value;
  static Sum identity() { return {0}; }
  template <int N> void add(const T (&terms)[N]) { add_terms(*this, terms); }
  void merge(Sum other) { value = plus(value, other.value); }
};

// In pairs, equal terms add up exactly.
template <class T, int N> __forceinline__ T sum_in_pairs(const T (&terms)[N]) {
  return merge_tree<N>([&](int j) { return Sum<T>{terms[j]}; }).value;
}

// Beside `Moments`, with which it shares the sum of each vector.
template <class T> struct PairSum {
  T value;
  static PairSum identity() { return {0}; }
  template <int N> void add(const T (&terms)[N]) { value += sum_in_pairs(terms); }
  void merge(PairSum other) { value += other.value; }
};

// A sum of half values, times 2^-16. That scaling is exact, and 2^16 terms then cannot overflow.
template <class T> struct ScaledSum {
  T value;
  ScaledSum() = default;
  ScaledSum(T term) : value(term * 0x1p-16f) {}
  static ScaledSum identity() { return {0}; }
  template <int N> void add(const T (&terms)[N]) {
    T part = N == 1 ? value : 0;
    #pragma unroll
    for (int j = 0; j < N; ++j) part = fmaf(terms[j], 0x1p-16f, part);
    value = N == 1 ? part : value + part;
  }
  void merge(ScaledSum other) { value += other.value; }
};

// A sum, and the bits that are set in any and in all of its terms. Those agree only if the terms are equal.
template <class T> struct Mean {
  static auto bits_of(T x) {
    if constexpr (sizeof(T) == 4) return bit_cast<unsigned>(x); else return bit_cast<unsigned long long>(x);
  }
  using Bits = decltype(bits_of(0));
  T value;
  Bits any, all;
  Mean() = default;
  Mean(T value, Bits any, Bits all) : value(value), any(any), all(all) {}
  Mean(T term) : Mean(term, bits_of(term), bits_of(term)) {}
  static Mean identity() { return {0, 0, ~Bits(0)}; }
  template <int N> void add(const T (&terms)[N]) { add_terms(*this, terms); }
  void merge(Mean other) { value += other.value, any |= other.any, all &= other.all; }
  T common() const { return bit_cast<T>(any == all ? any : ~Bits(0)); }  // the terms' one value, or else NaN
};

template <class T> struct alignas(4) alignas(T) Product {
  T value;
  static Product identity() { return {1}; }
  template <int N> void add(const T (&terms)[N]) { add_terms(*this, terms); }
  void merge(Product other) { value = times(value, other.value); }
};

template <class T> struct alignas(4) alignas(T) Max {
  T value;
  static Max identity() { return {lowest<T>()}; }
  template <int N> void add(const T (&terms)[N]) { add_terms(*this, terms); }
  void merge(Max other) { value = maximum(value, other.value); }
};

template <class T> struct alignas(4) alignas(T) Min {
  T value;
  static Min identity() { return {highest<T>()}; }
  template <int N> void add(const T (&terms)[N]) { add_terms(*this, terms); }
  void merge(Min other) { value = minimum(value, other.value); }
};

// As in torch, NaN beats any number, and the first of equals wins.
template <class T, bool LARGEST> struct Extreme {
  T value;
  long long index;
  static Extreme identity() { return {LARGEST ? lowest<T>() : highest<T>(), highest<long long>()}; }
  template <int N> void add(const T (&terms)[N], const long long* indices) {
    #pragma unroll
    for (int j = 0; j < N; ++j) merge({terms[j], indices[j]});
  }
  void merge(Extreme other) {
    const bool ours_nan = value != value, theirs_nan = other.value != other.value;
    const bool tie = other.value == value || (ours_nan && theirs_nan);
    if (tie ? other.index < index : theirs_nan || (LARGEST ? other.value > value : other.value < value)) *this = other;
  }
};

template <class T> using ArgMax = Extreme<T, true>;

template <class T> using ArgMin = Extreme<T, false>;

// `squares` is the sum of squared distances from `mean`.
template <class T> struct Moments {
  T count, mean, squares;
  static Moments identity() { return {0, 0, 0}; }
  static T inverse(T count) {
    if constexpr (sizeof(T) == 4) return quick_reciprocal(count); else return 1 / count;
  }
  template <int N> __forceinline__ void add(const T (&terms)[N]) {
    if constexpr (N == 1) {
      const T gap = terms[0] - mean;
      mean = fma(gap, inverse(count += 1), mean);
      squares = fma(gap, terms[0] - mean, squares);
    } else {
      const T sum = sum_in_pairs(terms);
      // Terms whose sum overflows are equal, or else their squares overflow too.
      Moments part{N, magnitude(sum) == highest<T>() ? terms[0] : sum * (T(1) / N), 0};
      #pragma unroll
      for (int j = 0; j < N; ++j) part.squares = fma(terms[j] - part.mean, terms[j] - part.mean, part.squares);
      merge(part);
    }
  }
  __forceinline__ void merge(Moments other) {
    const T gap = other.mean - mean, theirs = count == 0 ? 1 : other.count * inverse(count + other.count);
    mean = fma(gap, theirs, mean);
    squares += fma(gap * (count * theirs), gap, other.squares);
    count += other.count;
  }
};

// `total` is the sum of exp(term - peak). The peak stays finite, so that infinite terms do not make NaN.
template <class T> struct ExpSum {
  static constexpr T LIMIT = sizeof(T) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
  T peak, total;
  static ExpSum identity() { return {-LIMIT, 0}; }
  // Exponents are at most 0 here, so the rounding of the product does not show in the total.
  static T decay(T x) {
    if constexpr (sizeof(T) == 4) return quick_exp2(x * 1.44269504f); else return exp(x);
  }
  template <int N> __forceinline__ void add(const T (&terms)[N]) {
    T top = terms[0], part = 0;
    if constexpr (N == 1) {
      const T finite = fmin(fmax(top, -LIMIT), LIMIT);
      return merge({finite, finite == top ? 1 : top < 0 ? 0 : top});
    }
    #pragma unroll
    for (int j = 1; j < N; ++j) top = maximum(top, terms[j]);  // as `Max` does, so that the two share it
    top = fmin(fmax(top, peak), LIMIT);
    #pragma unroll
    for (int j = 0; j < N; ++j) part += decay(terms[j] - top);
    total = fma(total, decay(peak - top), part), peak = top;
  }
  __forceinline__ void merge(ExpSum other) {
    const T scale = decay(-fabs(peak - other.peak));
    const bool is_higher = peak >= other.peak;
    total = fma(is_higher ? other.total : total, scale, is_higher ? total : other.total), peak = fmax(peak, other.peak);
  }
};

// The same for a scan, where each term is a total of its own and so must cost nothing to make. Here the peak carries
// infinities and NaN. `fmin` drops the NaN that is the gap between equal infinities.
template <class T> struct LogSum {
  T peak, total;
  LogSum() = default;
  LogSum(T peak, T total = 1) : peak(peak), total(total) {}
  static LogSum identity() { return {lowest<T>(), 0}; }
  __forceinline__ void merge(LogSum other) {
    const T gap = peak - other.peak, scale = ExpSum<T>::decay(fmin(-fabs(gap), T(0)));
    total = gap > 0 ? fma(other.total, scale, total) : fma(total, scale, other.total), peak = maximum(peak, other.peak);
  }
  T value() const {
    if constexpr (sizeof(T) == 4) return fmaf(quick_log2_of_normal(total), 0.693147181f, peak); else return peak + log(total);
  }
};
