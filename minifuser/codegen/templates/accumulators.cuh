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

// Terms meet each other before they meet a total that may be far larger.
template <class Accumulator, class T, int N> __forceinline__ void add_terms(Accumulator& total, const T (&terms)[N]) {
  Accumulator part{terms[0]};
  #pragma unroll
  for (int j = 1; j < N; ++j) part.merge({terms[j]});
  total.merge(part);
}

template <class T> struct alignas(4) alignas(T) Sum {
  T value;
  static Sum identity() { return {0}; }
  template <int N> void add(const T (&terms)[N]) { add_terms(*this, terms); }
  void merge(Sum other) { value = plus(value, other.value); }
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
      auto sum = Sum<T>::identity();
      sum.add(terms);
      Moments part{N, sum.value * (T(1) / N), 0};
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
    T top = peak, part = 0;
    #pragma unroll
    for (int j = 0; j < N; ++j) top = fmax(top, terms[j]);
    top = fmin(top, LIMIT);
    #pragma unroll
    for (int j = 0; j < N; ++j) part += decay(terms[j] - top);
    total = fma(total, decay(peak - top), part), peak = top;
  }
  __forceinline__ void merge(ExpSum other) {
    const T top = fmax(peak, other.peak);
    total = total * decay(peak - top) + other.total * decay(other.peak - top), peak = top;
  }
};
