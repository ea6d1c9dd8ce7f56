// Column reductions: each block writes a row of partial sums, and a second kernel adds those up.

// Where a team leaves the sums of one of the block's columns.
template <class State> __forceinline__ State& team_sum(int team, int at) {
  return reinterpret_cast<State*>(shared_memory() + SCRATCH_OFFSET)[team * COLUMN_PITCH + at + at / 32];
}

// Adds up the teams of a block, through shared memory, into one row of partial sums. A row's vectors cover the
// columns from `head` to `end`. Where teams may start at different columns, their sums are left by column.
template <class State> __forceinline__ void write_partials(
    State* partials, const State (&sums)[ITEMS][VECTOR], int team, int lane, int head, index_t end, index_t width) {
  constexpr int STEP = LANES * VECTOR;
  constexpr bool BY_COLUMN = TEAMS > 1 && CLUSTER == 1;
  #pragma unroll
  for (int n = 0; n < ITEMS * VECTOR; ++n) {
    const int at = n / VECTOR * STEP + lane * VECTOR + n % VECTOR + (BY_COLUMN ? head : 0);
    if (!BY_COLUMN || n < (ITEMS - 1) * VECTOR || at < end) team_sum<State>(team, at) = sums[n / VECTOR][n % VECTOR];
  }
  __syncthreads();
  for (int at = threadIdx.x; at < (BY_COLUMN ? width : ITEMS * STEP); at += LANES * TEAMS) {
    const int column = BY_COLUMN ? at : (at / STEP * CLUSTER + blockIdx.x % CLUSTER) * STEP + at % STEP + head;
    if (!BY_COLUMN && column >= end) continue;
    State total = team_sum<State>(0, at);
    #pragma unroll 16
    for (int other = 1; other < TEAMS; ++other) total.merge(team_sum<State>(other, at));
    write_state(partials + column, total);
  }
}

// One column of `count` rows of partial sums, in a fixed order. Slice 0 gets the result.
template <class State> __forceinline__ State finish_column(const State* column, index_t count, index_t width, int slices) {
  const int columns = blockDim.x / slices, slice = threadIdx.x / columns;
  State* scratch = reinterpret_cast<State*>(shared_memory());
  State total = merge_strided(column, width, slice, slices, count);
  #pragma unroll
  for (int readers = 8; readers > 0; readers /= 8) {  // at most 64 slices: to 8, and then to 1
    if (slices <= readers) continue;
    __syncthreads();
    scratch[threadIdx.x] = total;
    __syncthreads();
    #pragma unroll
    for (int n = 1; n < 8; ++n) {
      if (slice < readers && n * readers < slices) total.merge(scratch[threadIdx.x + n * readers * columns]);
    }
    slices = readers;
  }
  return total;
}
