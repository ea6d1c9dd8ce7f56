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

// a / b to the last bit, unless that is below 2^-100 (Markstein's correction). It has no branch, and elements that
// share b share all but the last two lines. A power of two first takes b to just under 1, or as near as it can.
__forceinline__ float divide_by_shared(float a, float b) {
  const int size = bit_cast<int>(b) & 0x7fffffff, power = 0x7e800000 - ((size - (size > 0)) & 0x7f800000);
  const float scale = copysignf(bit_cast<float>(power > 0 ? power : 0x800000), b), divisor = b * scale;
  const float guess = quick_reciprocal(divisor);
  const float inverse = fmaf(guess, fminf(fmaf(-divisor, guess, 1), 1), guess);
  const float dividend = a * scale, near = dividend * inverse, excess = fmaf(divisor, near, -dividend);
  return fabsf(excess) <= 0x1.fffffep127f ? fmaf(-excess, inverse, near) : near;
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

// The normal distribution's CDF.
template <class T> __forceinline__ T ndtr(T x) {
  if constexpr (sizeof(T) == 4) return fmaf(erff(x * 0.707106781f), 0.5f, 0.5f); else return 0.5 + 0.5 * erf(x * 0.7071067811865476);
}

// Reflected to x > 0, raised past 10 by its recurrence, and then from its asymptotic series.
template <class T> T digamma(T x) {
  if (x == 0) return -1 / x;
  T result = 0;
  if (x < 0) {
    const double fraction = x - trunc(double(x));
    result = fraction == 0 ? bit_cast<float>(0x7fc00000) : -3.141592653589793 / tan(3.141592653589793 * fraction);
    x = 1 - x;
  }
  for (; x < 10; x += 1) result -= 1 / x;
  const T z = 1 / (x * x);
  const T series = z * (T(1) / 12 - z * (T(1) / 120 - z * (T(1) / 252 - z * (T(1) / 240 - z * (T(1) / 132 - z * (T(691) / 32760 - z / 12))))));
  if constexpr (sizeof(T) == 4) return result + (logf(x) - 0.5f / x - series); else return result + (log(x) - 0.5 / x - series);
}

// The lowest coefficient comes first.
template <class... Higher> __forceinline__ float polynomial(float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return lowest; else return fmaf(polynomial(x, higher...), x, lowest);
}

// The coarse forms are enough for a tensor of 16 bits or fewer, and have no branches. docs/numerics.md has their bounds.
__forceinline__ float coarse_sigmoid(float x) { return 0.25f * quick_reciprocal(quick_exp2(fmaf(x, -1.44269504f, -2)) + 0.25f); }

// A square reaches the subnormals, which the quick power flushes.
__forceinline__ float coarse_exp(float x) {
  const float root = quick_exp2(x * 0.721347520f);
  return root * root;
}

// Here and below, a Taylor series takes over where the general formula cancels.
__forceinline__ float coarse_expm1(float x) {
  const float far = quick_exp2(x * 1.44269504f) - 1, near = x * polynomial(x, 1, 0.5f, 1.0f / 6);
  return fabsf(x) < 0x1p-5f ? near : far;
}

__forceinline__ float coarse_tanh(float x) {
  const float far = fmaf(quick_reciprocal(quick_exp2(x * 2.88539008f) + 1), -2, 1), near = x * polynomial(x * x, 1, -1.0f / 3);
  return fabsf(x) < 0x1p-4f ? near : far;
}

__forceinline__ float log_of_sum(float sum, float above_one) {
  const float far = quick_log2(sum) * 0.693147181f, near = above_one * polynomial(above_one, 1, -0.5f, 1.0f / 3);
  return fabsf(above_one) < 0x1p-5f ? near : far;
}

__forceinline__ float coarse_log(float x) { return log_of_sum(x, x - 1); }

__forceinline__ float coarse_log1p(float x) { return log_of_sum(x + 1, x); }

// The polynomial is a minimax fit of log2(erfc(x)). It falls for ever, so large inputs need no clamp.
__forceinline__ float coarse_erf(float x) {
  const float tail = quick_exp2(fabsf(x) * polynomial(fabsf(x), -1.62790823f, -0.918376505f, -0.148936942f, 0.0297972634f, -0.00299609918f));
  const float far = copysignf(1 - tail, x), near = x * polynomial(x * x, 1.12837917f, -0.376126389f);
  return fabsf(x) < 0x1p-4f ? near : far;
}

// Likewise for log2(ndtr(-x)). The fit is exact at 0.7518, where the terms of GELU's derivative cancel.
__forceinline__ float coarse_ndtr(float x) {
  const float tail = quick_exp2(polynomial(fabsf(x), -1, -1.15067899f, -0.460570425f, -0.0511188023f, 0.00676598074f, -0.000426178944f));
  return x > 0 ? 1 - tail : tail;
}

// An exact quotient stays exact, for a `floor` or a tie. Elements that share b share all but the last two lines.
// The inverse is a little short, so both terms have one sign, and zeros and infinities need no care.
__forceinline__ float coarse_div(float a, float b) {
  const float scale = fabsf(b) < 0x1p-100f ? 0x1p32f : 0.25f, divisor = b * scale;
  const float inverse = quick_reciprocal(divisor) * (1 - 0x1p-22f), shortfall = fmaxf(fmaf(-divisor, inverse, 1), 0x1p-60f);
  const float dividend = a * scale;
  return fmaf(dividend, inverse, dividend * inverse * shortfall);
}
