// Elementwise ops whose meaning in torch is not that of a C++ operator.

template <class T> constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);

// Signed integers wrap around, as they do in torch.
template <class T> __forceinline__ T plus(T a, T b) {
  if constexpr (is_float<T>) return a + b; else return T((unsigned long long)a + b);
}

template <class T> __forceinline__ T minus(T a, T b) {
  if constexpr (is_float<T>) return a - b; else return T((unsigned long long)a - b);
}

template <class T> __forceinline__ T times(T a, T b) {
  if constexpr (is_float<T>) return a * b; else return T((unsigned long long)a * b);
}

template <class T> __forceinline__ T negate(T a) {
  if constexpr (is_float<T>) return -a; else return T(0ull - a);
}

template <class T> __forceinline__ T magnitude(T a) {
  if constexpr (!is_float<T>) return a < 0 ? negate(a) : a; else if constexpr (sizeof(T) == 4) return fabsf(a); else return fabs(a);
}

template <class T> __forceinline__ T invert(T a) {
  if constexpr (T(2) == T(1)) return !a; else return ~a;
}

template <class T> __forceinline__ T choose(bool first, T a, T b) {
  if constexpr (T(0.5) == T(0) && sizeof(T) <= 4) return T(opaque_choice(first, a, b)); else return first ? a : b;
}

template <class T> __forceinline__ T maximum(T a, T b) {
  if constexpr (is_float<T> && sizeof(T) == 4) return max_or_nan(a, b); else return choose(a > b || a != a, a, b);
}

template <class T> __forceinline__ T minimum(T a, T b) {
  if constexpr (is_float<T> && sizeof(T) == 4) return min_or_nan(a, b); else return choose(a < b || a != a, a, b);
}

template <class T> __forceinline__ T shift_left(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? T((unsigned long long)a << b) : T(0);
}

template <class T> __forceinline__ T shift_right(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0);
}

// Threads outside the tensor compute on zeros, so an integer division by zero must not fault. The divisor
// is replaced, since NVRTC takes minutes over a hundred branches around a division.
template <class T> __forceinline__ T trunc_divide(T a, T b) {
  if constexpr (!is_float<T>) {
    const bool faults = (b == 0) | ((long long)b == -1);
    const T quotient = a / (faults ? T(1) : b);
    return b == 0 ? T(-1) : faults ? negate(a) : quotient;
  } else if constexpr (sizeof(T) == 4) return truncf(a / b); else return trunc(a / b);
}

template <class T> __forceinline__ T trunc_remainder(T a, T b) {
  if constexpr (!is_float<T>) return minus(a, times(trunc_divide(a, b), b));
  else if constexpr (sizeof(T) == 4) return fmodf(a, b); else return fmod(a, b);
}

template <class T> __forceinline__ T floor_remainder(T a, T b) {
  const T rest = trunc_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

// As in Python, the float quotient comes from the exact remainder, not from a rounded a / b.
template <class T> __forceinline__ T floor_divide(T a, T b) {
  const T rest = trunc_remainder(a, b);
  const T borrow = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    const T near = (a - rest) / b - borrow, below = floor(near);
    return near == 0 ? T(copysign(T(0), a / b)) : near - below > T(0.5) ? below + 1 : below;
  } else {
    return trunc_divide(a, b) - borrow;
  }
}

// Unlike a / count it has no branch, so the rows of a thread overlap, and they share the reciprocal.
__forceinline__ float divide_by_count(float a, float count) {
  const float inverse = 1 / count, near = a * inverse, rest = fmaf(-count, near, a);
  return fabsf(rest) > 0 ? fmaf(rest, inverse, near) : near;
}

template <class T> T power(T base, T exponent) {
  if constexpr (is_float<T>) {
    if constexpr (sizeof(T) == 4) return powf(base, exponent); else return pow(base, exponent);
  } else {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    T result = 1;
    for (; exponent; exponent >>= 1, base = times(base, base)) if (exponent & 1) result = times(result, base);
    return result;
  }
}

// Scaled by a quarter, the divisor stays in the range of the quick reciprocal.
template <class T> __forceinline__ T sigmoid(T x) {
  if constexpr (sizeof(T) == 4) return 0.25f * quick_reciprocal(fmaf(expf(-x), 0.25f, 0.25f)); else return 1 / (1 + exp(-x));
}

// In half the instructions, and within 2^-16: enough for a tensor of 16 bits or fewer.
__forceinline__ float coarse_sigmoid(float x) { return 0.25f * quick_reciprocal(quick_exp2(fmaf(x, -1.44269504f, -2)) + 0.25f); }
