// A span is all the rows of a tile, which lie end to end in memory. The whole block moves it to or from shared
// memory in aligned vectors, whatever the rows' width, and each team finds its elements there.

// The teams of a warp take rows that start a multiple of LANES apart, and so fall in different banks.
__forceinline__ int spaced_team(unsigned width) {
  const int warp = threadIdx.x / 32;
  int spacing = 1;
  #pragma unroll
  for (int next = 2; next <= LANES && THREADS / 32 % next == 0; next *= 2) if (width * next / 2 % LANES) spacing = next;
  return (warp & -spacing) * (32 / LANES) + threadIdx.x % 32 / LANES * spacing + (warp & (spacing - 1));
}

template <class T> __forceinline__ void fetch_span(T* to, const T* from, int count) {
  constexpr int RUN = 16 / sizeof(T);
  #pragma unroll
  for (int n = 0; n < ITEMS; n += RUN) {
    const int at = n * THREADS + threadIdx.x * RUN;
    if (at < count) copy_async<16>(to + at, from + at);
  }
}

template <class T> __forceinline__ Pack<T, 1, 1> take_from_span(const T* from) {
  const T element = *from;
  Pack<T, 1, 1> pack = {};
  memcpy(&pack, &element, sizeof(T));
  return pack;
}

template <class T, class Held> __forceinline__ void put_in_span(T* to, const Held* value) {
  unsigned words[2] = {};
  encode<1, T>(words, value);
  T element;
  memcpy(&element, words, sizeof(T));
  *to = element;
}

template <class T> __forceinline__ void flush_span(const T* from, T* to, int count) {
  constexpr int RUN = 16 / sizeof(T);
  #pragma unroll
  for (int n = 0; n < ITEMS; n += RUN) {
    const int at = n * THREADS + threadIdx.x * RUN;
    if (at + RUN <= count) {
      const auto vector = *reinterpret_cast<const Pack<T, RUN, RUN>*>(from + at);
      write_global<16>(to + at, vector.runs[0].words);
    }
  }
  const int last = count / RUN * RUN + threadIdx.x;
  if (last < count) write_global<sizeof(T)>(to + last, take_from_span(from + last).runs[0].words);
}
