// CUDA's keywords, and a host twin of each function in codegen/templates/intrinsics.cuh.
#define MINIFUSER_HOST
#include <math.h>
#include <string.h>

static Emulator* emulator;

#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define threadIdx (emulator->thread)
#define blockIdx (emulator->block)
#define blockDim (emulator->threads)
#define gridDim (emulator->blocks)
#define __syncthreads() emulator->block_barrier()
#define rsqrtf(x) (1 / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
#define erfinvf(x) float(erfinv(x))

// By bisection, since libm has none.
inline double erfinv(double y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y / 0 : (y - y) / 0;
  double x = 0;
  for (double step = 4; step > 1e-17; step /= 2) x += erf(x + step) <= fabs(y) ? step : 0;
  return copysign(x, y);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return ((unsigned long long)high << 32 | low) >> by % 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

template <int BYTES> void read_global(unsigned* words, const void* from) {
  emulator->check(from, BYTES, false);
  words[0] = 0;
  memcpy(words, from, BYTES);
}

template <int BYTES> void write_global(void* to, const unsigned* words) {
  emulator->check(to, BYTES, true);
  memcpy(to, words, BYTES);
}

template <class T> T shuffle_xor(T value, int distance) {
  emulator->shuffle(&value, sizeof(T), distance);
  return value;
}

inline char* shared_memory() { return emulator->shared; }
template <int BYTES> void copy_async(void* to, const void* from) { emulator->copy_async(to, from, BYTES); }
inline void warm_cache(const void* address) { emulator->check(address, 1, false); }
inline void commit_copies() { emulator->commit_copies(); }
template <int STILL_PENDING> void wait_for_copies() { emulator->wait_for_copies(STILL_PENDING); }
inline void open_cluster_barriers(char*) { emulator->cluster_barrier(); }
template <class T> void send_to_peer(int peer, T* to, T value, char* barrier) { emulator->send(peer, to, &value, sizeof(T), barrier); }
inline void wait_for_peers(char* barrier, int bytes, int parity) { emulator->receive(barrier, bytes, parity); }
inline void grid_barrier() { emulator->grid_barrier(); }
inline void post_word(unsigned long long* to, unsigned long long word) { emulator->check(to, 8, true), *to = word, emulator->announce(); }
inline unsigned long long peek_word(const unsigned long long* from) { return emulator->check(from, 8, false), *from; }
inline void wait_a_little() { emulator->await_news(); }
inline void release_next_kernel() {}
inline void wait_for_previous_kernel() {}
inline void index_out_of_range() { emulator->fail("a gather index is out of range"); }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
inline int opaque_choice(bool first, int a, int b) { return first ? a : b; }
inline float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float quick_reciprocal(float x) { return fabsf(x) > 0x1p126f ? copysignf(0, x) : 1 / x; }
inline float quick_log2(float x) { return log2f(x); }
inline float quick_log2_of_normal(float x) { return log2f(fabsf(x) < 0x1p-126f ? 0 : x); }

inline float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                     : exponent     ? ldexpf(1024 + mantissa, exponent - 25)
                                    : ldexpf(mantissa, -24);
  return bits & 0x8000 ? -size : size;
}

inline unsigned float_bits(float x) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  return bits;
}

inline unsigned half_bits(float x) {
  const unsigned sign = float_bits(x) >> 16 & 0x8000, size = float_bits(x) & 0x7fffffff;
  if (x != x) return 0x7fff;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | unsigned(rintf(fabsf(x) * 0x1p24f));
  return sign | (((size + 0xfff + (size >> 13 & 1)) >> 13) - (112 << 10));
}

inline unsigned bfloat_bits(float x) { return x != x ? 0x7fff : (float_bits(x) + 0x7fff + (float_bits(x) >> 16 & 1)) >> 16; }
inline unsigned half_pair(float low, float high) { return half_bits(low) | half_bits(high) << 16; }
inline unsigned bfloat_pair(float low, float high) { return bfloat_bits(low) | bfloat_bits(high) << 16; }

template <class Argument> void call_with(void (*kernel)(Argument), const void* bytes) { kernel(*static_cast<const Argument*>(bytes)); }

#define HOST_ENTRY(name) \
  extern "C" void host_##name(Emulator* running, const void* parameters) { \
    emulator = running; \
    call_with(name, parameters); \
  }
