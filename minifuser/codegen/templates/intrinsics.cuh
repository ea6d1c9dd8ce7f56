// Everything that needs the hardware. devices/host/twins.h has a twin of each for the emulator.

template <int BYTES> __forceinline__ void read_global(unsigned* words, const void* from) {
  if constexpr (BYTES == 16 && ONLY_TRANSPOSES) {  // a warp takes part of a line, and its neighbours the rest
    asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(__cvta_generic_to_global(from)) : "memory");
  } else if constexpr (BYTES == 16) {
    const uint4 loaded = *static_cast<const uint4*>(from);
    words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
  } else if constexpr (BYTES == 8) {
    const uint2 loaded = *static_cast<const uint2*>(from);
    words[0] = loaded.x, words[1] = loaded.y;
  } else if constexpr (BYTES == 4) {
    words[0] = *static_cast<const unsigned*>(from);
  } else if constexpr (BYTES == 2) {
    words[0] = *static_cast<const unsigned short*>(from);
  } else {
    words[0] = *static_cast<const unsigned char*>(from);
  }
}

template <int BYTES> __forceinline__ void write_global(void* to, const unsigned* words) {
  if constexpr (BYTES == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  } else if constexpr (BYTES == 8) {
    *static_cast<uint2*>(to) = make_uint2(words[0], words[1]);
  } else if constexpr (BYTES == 4) {
    *static_cast<unsigned*>(to) = words[0];
  } else if constexpr (BYTES == 2) {
    *static_cast<unsigned short*>(to) = words[0];
  } else {
    *static_cast<unsigned char*>(to) = words[0];
  }
}

__forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

__forceinline__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A copy that bypasses the L1 cache is slow if its warp starts in the middle of a sector, as in a shifted row.
template <int BYTES> __forceinline__ void copy_async(void* to, const void* from) {
  if constexpr (BYTES == 16 && !SHIFTED) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES) : "memory");
  }
}

__forceinline__ void warm_cache(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

__forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING> __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

template <class T> __forceinline__ T shuffle_xor(T value, int distance) {
  unsigned words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  #pragma unroll
  for (unsigned& word : words) word = __shfl_xor_sync(0xffffffff, word, distance);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Returns once every block of the cluster has set up its two barriers.
__forceinline__ void open_cluster_barriers(char* barriers) {
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barriers)) : "memory");
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barriers + 8)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes `value` at `to` in the shared memory of block `peer`, and counts its bytes on that block's `barrier`.
template <class T> __forceinline__ void send_to_peer(int peer, T* to, T value, char* barrier) {
  unsigned words[sizeof(T) / 4], remote, remote_barrier;
  memcpy(words, &value, sizeof(T));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(to)), "r"(peer));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote_barrier) : "r"(shared_address(barrier)), "r"(peer));
  #pragma unroll
  for (int n = 0; n < sizeof(T) / 4; ++n) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(remote + 4 * n), "r"(words[n]), "r"(remote_barrier) : "memory");
  }
}

// Every thread of the block calls this. `parity` flips with each use of `barrier`.
__forceinline__ void wait_for_peers(char* barrier, int bytes, int parity) {
  const unsigned address = shared_address(barrier);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  for (unsigned done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address), "r"(parity) : "memory");
  }
}

// A cooperative launch passes the address of a barrier word of its own in two environment registers.
// The arrivals add up to 2^31, so the last one flips the top bit and leaves the word ready for reuse.
__forceinline__ void grid_barrier() {
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned high, low, before, now;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    const unsigned long long word = ((unsigned long long)high << 32 | low) + 4;
    const unsigned share = blockIdx.x == 0 ? 0x80000001u - gridDim.x : 1;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(share) : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(word) : "memory");
    } while ((int)(now ^ before) >= 0);
  }
  __syncthreads();
}

// Other blocks may read and write the word at the same time, and see it whole or not at all.
__forceinline__ void post_word(unsigned long long* to, unsigned long long word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "l"(word) : "memory");
}

__forceinline__ unsigned long long peek_word(const unsigned long long* from) {
  unsigned long long word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(__cvta_generic_to_global(from)) : "memory");
  return word;
}

__forceinline__ void wait_a_little() { __nanosleep(64); }

// With programmatic dependent launch, the next kernel starts early and waits in wait_for_previous_kernel.
__forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__forceinline__ void index_out_of_range() {
  __assertfail("gather index is in range", "minifuser", 0, "gather", 1);
}

__forceinline__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__forceinline__ unsigned half_pair(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__forceinline__ unsigned bfloat_pair(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// A choice that never becomes a min or a max: ptxas drops a negation when it joins two of those in one.
__forceinline__ int opaque_choice(bool first, int a, int b) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b32 %0, %0, %1, p; }" : "+r"(a) : "r"(b), "r"(int(first)));
  return a;
}

// Within 2 ulp; a subnormal result is flushed to zero.
__forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp, for x from 2^-126 to 2^126.
__forceinline__ float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22 for x from 0.5 to 2, and elsewhere within 2 ulp.
__forceinline__ float quick_log2(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same in one instruction, not four; a subnormal counts as zero.
__forceinline__ float quick_log2_of_normal(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
