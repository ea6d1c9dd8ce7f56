// A scan along one step of a team's columns.

// Each of `terms` becomes the total of itself and all before it. `carry` has those of the earlier steps. A run is
// a thread's terms that are neighbours: one item, or across rows all of them.
template <bool REVERSE, class State> __forceinline__ void team_scan(
    State (&terms)[ROW_VECTOR][ITEMS * VECTOR], State (&carry)[ROW_VECTOR], int team, int lane, int& turn) {
  constexpr int RUNS = ACROSS_ROWS ? 1 : ITEMS, RUN = ITEMS * VECTOR / RUNS, STRIDE = ACROSS_ROWS ? TEAMS : 1;
  static_assert(WARPS == 1 || RUNS * WARPS * SLOTS * sizeof(State) <= MAILBOX_BYTES);
  const auto term = [&](int k, int n) -> State& { return terms[k][REVERSE ? ITEMS * VECTOR - 1 - n : n]; };
  const int warp = REVERSE ? WARPS - 1 - lane / LANES_IN_WARP : lane / LANES_IN_WARP;
  // A merge with the identity is not free, and the compiler may not leave it out.
  const auto extend = [](State& total, State more, bool is_empty) { if (is_empty) total = more; else total.merge(more); };
  State* const letters = open_mailbox<State>(turn) + team * ROW_VECTOR;
  State before[RUNS][ROW_VECTOR], totals[RUNS][ROW_VECTOR];
  reset(before);
  #pragma unroll
  for (int at = 0; at < RUNS * ROW_VECTOR; ++at) {
    const int run = at / ROW_VECTOR, k = at % ROW_VECTOR;
    #pragma unroll
    for (int n = run * RUN + 1; n < (run + 1) * RUN; ++n) term(k, n).merge(term(k, n - 1));
    totals[run][k] = term(k, (run + 1) * RUN - 1);
    #pragma unroll
    for (int distance = STRIDE; distance < LANES_IN_WARP * STRIDE; distance *= 2) {
      const State other = shuffle_xor(totals[run][k], distance);
      if (bool(threadIdx.x & distance) != REVERSE) extend(before[run][k], other, distance == STRIDE);
      totals[run][k].merge(other);
    }
    if (WARPS > 1 && lane % LANES_IN_WARP == 0) letters[(run * WARPS + warp) * SLOTS + k] = totals[run][k];
  }
  if constexpr (WARPS > 1) __syncthreads(), ++turn;
  #pragma unroll
  for (int at = 0; at < RUNS * ROW_VECTOR; ++at) {
    const int run = at / ROW_VECTOR, k = at % ROW_VECTOR;
    State earlier = State::identity(), all = State::identity();
    #pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      if (other == warp) earlier = all;
      extend(all, WARPS > 1 ? letters[(run * WARPS + other) * SLOTS + k] : totals[run][k], other == 0);
    }
    if (WARPS > 1) extend(before[run][k], earlier, LANES_IN_WARP == 1);
    extend(before[run][k], carry[k], LANES == 1);
    carry[k].merge(all);
    #pragma unroll
    for (int n = run * RUN; n < (run + 1) * RUN; ++n) term(k, n).merge(before[run][k]);
  }
}
