// Storage types, and moving runs of them between memory and registers.

template <class To, class From> __forceinline__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

struct float16 {
  unsigned short bits;
  float value() const { return half_to_float(bits); }
  static unsigned pair(float low, float high) { return half_pair(low, high); }
};

struct bfloat16 {
  unsigned short bits;
  float value() const { return bit_cast<float>(unsigned(bits) << 16); }
  static unsigned pair(float low, float high) { return bfloat_pair(low, high); }
};

// Rounds to nearest even, and saturates at `largest`.
template <int MANTISSA, int BIAS> unsigned float8_bits(float x, float largest) {
  const unsigned sign = bit_cast<unsigned>(x) >> 31 << 7;
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), largest);
  if (size * (1 << (BIAS - 1)) < 1) return sign | unsigned(rintf(size * (1 << (BIAS - 1 + MANTISSA))));
  unsigned bits = bit_cast<unsigned>(size);
  bits += (1 << (22 - MANTISSA)) - 1 + (bits >> (23 - MANTISSA) & 1);
  return sign | ((bits >> (23 - MANTISSA)) - ((127 - BIAS) << MANTISSA));
}

// A value that is still to be clamped to the range of e4m3. The conversion does that for free.
struct Saturated {
  float value;
  Saturated() = default;
  Saturated(float value) : value(value) {}
};

struct float8_e4m3fn {
  unsigned char bits;
  float value() const {
#if __CUDA_ARCH__ >= 890
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)bits));
    return half_to_float(halves);
#else
    return (bits & 0x7f) == 0x7f ? half_to_float(0x7fff) : half_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
#endif
  }
  static unsigned pair(Saturated low, Saturated high) {
#if __CUDA_ARCH__ >= 890
    unsigned short both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high.value), "f"(low.value));
    return both;
#else
    return float8_bits<3, 7>(low.value, 448) | float8_bits<3, 7>(high.value, 448) << 8;
#endif
  }
  static unsigned pair(float low, float high) {
    const unsigned both = pair(Saturated(low), Saturated(high));
    return E4M3_SATURATES ? both : both | (fabsf(low) > 464 ? 0x7f : 0) | (fabsf(high) > 464 ? 0x7f00 : 0);
  }
};

struct float8_e5m2 {
  unsigned char bits;
  float value() const { return half_to_float(bits << 8); }
  static unsigned pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short both;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    return both + (fabsf(low) >= 61440 ? 1 : 0) + (fabsf(high) >= 61440 ? 0x100 : 0);  // infinity is the next code
#else
    return float8_bits<2, 15>(low, 65536) | float8_bits<2, 15>(high, 65536) << 8;  // 65536 has infinity's code
#endif
  }
};

// A bare exponent. As in torch, the sign is dropped, ties round up but for a subnormal's, and infinity becomes NaN.
struct float8_e8m0fnu {
  unsigned char bits;
  float value() const { return bit_cast<float>(bits ? unsigned(bits) << 23 | (bits == 0xff) : 0x400000u); }
  static unsigned one(float x) {
    const unsigned size = bit_cast<unsigned>(x) & 0x7fffffff;
    return size >= 0x7f800000 ? 0xff : (size + 0x3fffff + (size >= 0x800000)) >> 23;
  }
  static unsigned pair(float low, float high) { return one(low) | one(high) << 8; }
};

// Element `at` of packed words, in the type that kernels compute in.
template <class T> __forceinline__ auto unpack(const unsigned* words, int at) {
  if constexpr (sizeof(T) == 8) {
    return bit_cast<T>((unsigned long long)words[2 * at + 1] << 32 | words[2 * at]);
  } else if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(words[at]);
  } else {
    const unsigned bits = words[at * sizeof(T) / 4] >> (at * sizeof(T) % 4 * 8) & ((1 << 8 * sizeof(T)) - 1);
    if constexpr (__is_class(T)) {
      return T{decltype(T::bits)(bits)}.value();
    } else {
      return T(bits);
    }
  }
}

template <class T> __forceinline__ float round_to(float x) {
  const unsigned word = T::pair(x, 0);
  return unpack<T>(&word, 0);
}
template <> __forceinline__ float round_to<bfloat16>(float x) { return bit_cast<float>(bfloat_pair(0, x)); }  // no shift

// N elements as they lie in memory, filled RUN at a time. Half types stay packed, to save registers.
template <class T, int N, int RUN> struct Pack {
  static constexpr int BYTES = RUN * sizeof(T);
  struct alignas(BYTES < 4 ? 4 : BYTES) Run { unsigned words[(BYTES + 3) / 4]; } runs[N / RUN];
  __forceinline__ void load(int at, const T* from) { read_global<BYTES>(runs[at / RUN].words, from); }
  __forceinline__ auto operator[](int at) const { return unpack<T>(runs[at / RUN].words, at % RUN); }
  template <class Bits> __forceinline__ Bits bits(int at) const { return unpack<Bits>(runs[at / RUN].words, at % RUN); }
};

// A pack in shared memory. Its runs lie far apart, each beside those of the next thread, against bank conflicts.
template <class Packed> struct Slot {
  static constexpr int RUNS = sizeof(Packed) / sizeof(typename Packed::Run), PITCH = STAGES * ITEMS * THREADS;
  typename Packed::Run first;
  template <class T> __forceinline__ void prefetch(int at, const T* from) {
    copy_async<Packed::BYTES>(this + at * sizeof(T) / Packed::BYTES * PITCH, from);
  }
  __forceinline__ void keep(const Packed& pack) {
    #pragma unroll
    for (int n = 0; n < RUNS; ++n) this[n * PITCH].first = pack.runs[n];
  }
  __forceinline__ Packed take() const {
    Packed pack;
    #pragma unroll
    for (int n = 0; n < RUNS; ++n) pack.runs[n] = this[n * PITCH].first;
    return pack;
  }
};

// Cuts a run of 16 bytes out of the two aligned ones around it.
template <class T> __forceinline__ void cut_run(unsigned* run, unsigned (&words)[8], unsigned skipped) {
  #pragma unroll
  for (int n = 0; n < 6; ++n) words[n] = skipped & 8 ? words[n + 2] : words[n];
  #pragma unroll
  for (int n = 0; n < 5; ++n) words[n] = skipped & 4 ? words[n + 1] : words[n];
  #pragma unroll
  for (int n = 0; n < 4; ++n) run[n] = sizeof(T) >= 4 ? words[n] : __funnelshift_r(words[n], words[n + 1], skipped * 8);
}

// An aligned run is read only if it holds an element that is wanted, and so lies on a page of the tensor.
template <class T, int N, int RUN> __forceinline__ void load_unaligned(Pack<T, N, RUN>& pack, int at, const T* from) {
  const unsigned skipped = reinterpret_cast<unsigned long long>(from) % 16;
  const char* aligned = reinterpret_cast<const char*>(from) - skipped;
  unsigned words[8];
  read_global<16>(words, aligned);
  read_global<16>(words + 4, aligned + (skipped ? 16 : 0));
  cut_run<T>(pack.runs[at / RUN].words, words, skipped);
}

// The same, for the elements whose bits are set in `live`.
template <class T, int N, int RUN> __forceinline__ void load_unaligned_part(Pack<T, N, RUN>& pack, int at, const T* from, unsigned live) {
  const unsigned skipped = reinterpret_cast<unsigned long long>(from) % 16, in_first = (16 - skipped) / sizeof(T);
  const char* aligned = reinterpret_cast<const char*>(from) - skipped;
  unsigned words[8] = {};
  if (live & ((1 << in_first) - 1)) read_global<16>(words, aligned);
  if ((live & ((1 << RUN) - 1)) >> in_first) read_global<16>(words + 4, aligned + 16);
  cut_run<T>(pack.runs[at / RUN].words, words, skipped);
}

template <class T> __forceinline__ auto load_one(const T* from) {
  Pack<T, 1, 1> pack;
  pack.load(0, from);
  return pack[0];
}

template <int RUN, class T, class Held> __forceinline__ void encode(unsigned* words, const Held* values) {
  constexpr bool ROUNDS = sizeof(Held) > sizeof(T);  // or else `values` are the bits already
  #pragma unroll
  for (int at = 0; at < RUN; at += ROUNDS ? 2 : 1) {
    const int word = at * sizeof(T) / 4, shift = at * sizeof(T) % 4 * 8;
    if constexpr (ROUNDS) {
      words[word] |= T::pair(values[at], RUN > 1 ? values[at + 1] : Held(0)) << shift;
    } else if constexpr (sizeof(T) >= 4) {
      memcpy(&words[word], &values[at], sizeof(T));
    } else {
      words[word] |= (unsigned(values[at]) & ((1 << 8 * sizeof(T)) - 1)) << shift;
    }
  }
}

template <int RUN, class T, class Held> __forceinline__ void store(T* to, const Held* values) {
  unsigned words[(RUN * sizeof(T) + 3) / 4] = {};
  encode<RUN, T>(words, values);
  write_global<RUN * sizeof(T)>(to, words);
}

// The elements whose bits are set in `real`.
template <int RUN, class T, class Held> __forceinline__ void store_some(T* to, const Held* values, unsigned real) {
  unsigned words[(RUN * sizeof(T) + 3) / 4] = {};
  encode<RUN, T>(words, values);
  if (~real % (1 << RUN) == 0) return write_global<RUN * sizeof(T)>(to, words);
  #pragma unroll
  for (int j = 0; j < RUN; ++j) {
    const unsigned part = words[j * sizeof(T) / 4] >> j * sizeof(T) % 4 * 8;
    if (real >> j & 1) write_global<sizeof(T)>(to + j, sizeof(T) < 4 ? &part : words + j * sizeof(T) / 4);
  }
}

// Bit j, below 16, says whether `first + SLOPE * j` is at least 0.
template <int SLOPE> __forceinline__ unsigned not_negative(index_t first) {
  if constexpr (SLOPE > 0) return first >= 0 ? ~0u : first < -16 ? 0 : ~0u << -first;
  else return first < 0 ? 0 : first > 16 ? ~0u : (2u << first) - 1;
}

// Division of a number below 2^31 by a multiplication and a shift (Granlund and Montgomery).
struct Divisor {
  unsigned multiplier, shift;
  int divide(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

__forceinline__ index_t checked_index(long long index, index_t size, bool live) {
  const bool valid = index >= 0 && index < size;
  if (live && !valid) index_out_of_range();
  return valid ? index : 0;
}

// Philox 4x32-10 (Salmon and others): the floats for counters 4 * block to 4 * block + 3, as words.
__forceinline__ void philox(unsigned (&words)[4], long long seed, unsigned long long block) {
  unsigned key0 = seed, key1 = seed >> 32, a = block, b = block >> 32, c = 0, d = 0;
  #pragma unroll
  for (int round = 0; round < 10; ++round) {
    const unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
    a = unsigned(second >> 32) ^ b ^ key0, b = second, c = unsigned(first >> 32) ^ d ^ key1, d = first;
    key0 += 0x9E3779B9, key1 += 0xBB67AE85;
  }
  const unsigned drawn[4] = {a, b, c, d};
  #pragma unroll
  for (int n = 0; n < 4; ++n) words[n] = bit_cast<unsigned>(float(drawn[n] >> 8) * 0x1p-24f);
}

template <int N, int RUN> __forceinline__ void draw(Pack<float, N, RUN>& pack, int at, long long seed, index_t counter) {
  unsigned words[4];
  philox(words, seed, counter >> 2);
  #pragma unroll
  for (int n = 0; n < RUN; ++n) {
    const int pick = RUN == 4 ? n : (counter + n) & 3;
    pack.runs[at / RUN].words[n] = pick == 0 ? words[0] : pick == 1 ? words[1] : pick == 2 ? words[2] : words[3];
  }
}

__forceinline__ float draw_one(long long seed, index_t counter) {
  Pack<float, 1, 1> pack;
  draw(pack, 0, seed, counter);
  return pack[0];
}

// The position of the last of some rising numbers that is at most `x`. N is a power of two.
template <int N> __forceinline__ int last_at_most(const unsigned (&rising)[N], unsigned x) {
  int found = 0;
  #pragma unroll
  for (int step = N / 2; step > 0; step /= 2) found += rising[found + step] <= x ? step : 0;
  return found;
}
