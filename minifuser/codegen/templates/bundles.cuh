// How the rows of a bundle combine their states. Every block that has a part of those rows does it for itself.

// Merges the first COUNT states of each bundle into fewer, and so on down to one.
template <int COUNT, class State> __forceinline__ void fold_bundles(State* rows) {
  constexpr int LEFT = COUNT <= 12 ? 1 : (COUNT + 7) / 8;
  for (int job = threadIdx.x; job < TILE_ROWS / BUNDLE * LEFT; job += THREADS) {
    State* const first = rows + job / LEFT * BUNDLE + job % LEFT;
    *first = merge_tree<(COUNT + LEFT - 1) / LEFT>([&](int n) {
      return n < COUNT / LEFT || n * LEFT + job % LEFT < COUNT ? first[n * LEFT] : State::identity();
    });
  }
  __syncthreads();
  if constexpr (LEFT > 1) fold_bundles<LEFT>(rows);
}

// Two mailboxes take turns, as a team's do. Where it is cheap, all add for themselves, so one barrier is enough.
template <class State> __forceinline__ void bundle_reduce(State (&states)[ROW_VECTOR], int team, int lane, int& turn) {
  static_assert(SLOTS * sizeof(State) <= BUNDLES_BYTES);
  State* const rows = reinterpret_cast<State*>(shared_memory() + BUNDLES_OFFSET + turn++ % 2 * BUNDLES_BYTES);
  #pragma unroll
  for (int k = 0; k < ROW_VECTOR; ++k) if (lane == 0) rows[team * ROW_VECTOR + k] = states[k];
  __syncthreads();
  const auto own_bundle = [&](unsigned k) { return rows + (team * ROW_VECTOR < TILE_ROWS ? (team * ROW_VECTOR + k) / BUNDLE * BUNDLE : 0); };
  if constexpr (BUNDLE * ROW_VECTOR <= 8) {
    #pragma unroll
    for (int k = 0; k < ROW_VECTOR; ++k) states[k] = merge_tree<BUNDLE>([&](int n) { return own_bundle(k)[n]; });
  } else if constexpr (TILE_ROWS == BUNDLE && THREADS % 32 == 0 && BUNDLE <= 256) {
    State total = merge_tree<(BUNDLE + 31) / 32>([&](int n) {
      return n < BUNDLE / 32 || n * 32 + threadIdx.x % 32 < BUNDLE ? rows[n * 32 + threadIdx.x % 32] : State::identity();
    });
    warp_reduce<1, 32>(total);
    #pragma unroll
    for (int k = 0; k < ROW_VECTOR; ++k) states[k] = total;
  } else {
    fold_bundles<BUNDLE>(rows);
    #pragma unroll
    for (int k = 0; k < ROW_VECTOR; ++k) states[k] = *own_bundle(BUNDLE % ROW_VECTOR ? k : 0);
  }
}
