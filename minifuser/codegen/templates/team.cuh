// How the threads of a team combine their accumulators. A state is a struct of accumulators; a slot is one
// row of one team; a letter is one sender's state for one slot.

template <class State> __forceinline__ State read_state(const State* from) {
  constexpr int BYTES = sizeof(State) % 8 ? 4 : 8;
  unsigned words[sizeof(State) / 4];
  #pragma unroll
  for (int n = 0; n < sizeof(State) / 4; n += BYTES / 4) read_global<BYTES>(words + n, reinterpret_cast<const unsigned*>(from) + n);
  State state;
  memcpy(&state, words, sizeof(State));
  return state;
}

template <class State> __forceinline__ void write_state(State* to, State state) {
  constexpr int BYTES = sizeof(State) % 8 ? 4 : 8;
  unsigned words[sizeof(State) / 4];
  memcpy(words, &state, sizeof(State));
  #pragma unroll
  for (int n = 0; n < sizeof(State) / 4; n += BYTES / 4) write_global<BYTES>(reinterpret_cast<unsigned*>(to) + n, words + n);
}

// Merges states `first`, `first + step` and so on below `count`, which lie `pitch` apart in global memory.
template <class State> __forceinline__ State merge_strided(const State* from, long long pitch, int first, int step, index_t count) {
  constexpr int IN_FLIGHT = sizeof(State) <= 8 ? 12 : sizeof(State) <= 16 ? 8 : 2;
  State total = State::identity();
  for (index_t at = first; at < count; at += IN_FLIGHT * step) {
    State parts[IN_FLIGHT];
    reset(parts);
    #pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) if (at + n * step < count) parts[n] = read_state(from + (at + n * step) * pitch);
    total.merge(merge_tree<IN_FLIGHT>([&](int n) { return parts[n]; }));
  }
  return total;
}

// Afterwards all the lanes of a team that share a warp hold the same bits.
template <int STRIDE = ACROSS_ROWS ? TEAMS : 1, int COUNT = LANES_IN_WARP, class State> __forceinline__ void warp_reduce(State& state) {
  #pragma unroll
  for (int distance = STRIDE; distance < COUNT * STRIDE; distance *= 2) {
    State other = shuffle_xor(state, distance);
    if (!State::COMMUTES && threadIdx.x & distance) {
      const State own = state;
      state = other, other = own;
    }
    state.merge(other);
  }
}

// The two mailboxes take turns: nobody can write the one again before all have passed the other's barrier.
template <class State> __forceinline__ State* open_mailbox(int turn) {
  return reinterpret_cast<State*>(shared_memory() + MAILBOX_OFFSET + turn % 2 * MAILBOX_BYTES);
}

struct InBlock {
  template <class State> static __forceinline__ void post(const State* states, State* letter, int lane_in_warp, int) {
    #pragma unroll
    for (int k = 0; k < ROW_VECTOR; ++k) if (lane_in_warp == 0) letter[k * TEAMS] = states[k];
    __syncthreads();
  }
};

struct InCluster {
  template <class State> static __forceinline__ void post(const State* states, State* letter, int lane_in_warp, int turn) {
    char* barrier = shared_memory() + turn % 2 * 8;
    for (int peer = lane_in_warp; peer < CLUSTER; peer += LANES_IN_WARP) {
      #pragma unroll
      for (int k = 0; k < ROW_VECTOR; ++k) send_to_peer(peer, letter + k * TEAMS, states[k], barrier);
    }
    wait_for_peers(barrier, WARPS * CLUSTER * SLOTS * sizeof(State), turn / 2 % 2);
  }
};

// Every warp reads the letters of every other, so one barrier is enough. Lanes meet in one binary tree, wherever they
// lie: batch invariance counts on that.
template <class Scope, class State> __forceinline__ void team_reduce(State (&states)[ROW_VECTOR], int team, int lane, int& turn) {
  constexpr int SENDERS = WARPS * CLUSTER;
  #pragma unroll
  for (int k = 0; k < ROW_VECTOR; ++k) warp_reduce(states[k]);
  if constexpr (SENDERS > 1) {
    static_assert(SENDERS * SLOTS * sizeof(State) <= MAILBOX_BYTES);
    State* letters = open_mailbox<State>(turn) + team;
    Scope::post(states, letters + (blockIdx.x % CLUSTER * WARPS + lane / LANES_IN_WARP) * SLOTS, lane % LANES_IN_WARP, turn++);
    constexpr int READERS = SENDERS <= 4 ? 1 : LANES_IN_WARP;  // a few letters cost less than shuffles
    constexpr int SHARE = (SENDERS + READERS - 1) / READERS;
    #pragma unroll
    for (int k = 0; k < ROW_VECTOR; ++k) {
      states[k] = merge_tree<SHARE>([&](int n) {
        const int sender = lane % READERS * SHARE + n;
        return SENDERS % READERS == 0 || sender < SENDERS ? letters[sender * SLOTS + k * TEAMS] : State::identity();
      });
      if constexpr (READERS > 1) warp_reduce(states[k]);
    }
  }
}

// For a team that spans `blocks` neighbouring blocks of a cooperative grid.
template <class State> __forceinline__ void grid_reduce(
    State (&states)[ROW_VECTOR], int team, int lane, int& turn, char* scratch, int blocks) {
  team_reduce<InBlock>(states, team, lane, turn);
  State* letters = reinterpret_cast<State*>(scratch) + team;
  #pragma unroll
  for (int k = 0; k < ROW_VECTOR; ++k) {
    if (lane == 0) write_state(letters + blockIdx.x * SLOTS + k * TEAMS, states[k]);
    reset(states[k]);
  }
  grid_barrier();
  for (int rank = lane; rank < blocks; rank += LANES) {
    #pragma unroll
    for (int k = 0; k < ROW_VECTOR; ++k) {
      states[k].merge(read_state(letters + (blockIdx.x / blocks * blocks + rank) * SLOTS + k * TEAMS));
    }
  }
  team_reduce<InBlock>(states, team, lane, turn);
}

// With many slots it is cheaper for each to have one owner, a thread that reads its letters for all the
// others. The owner leaves the total in the place of the first letter.
template <int COUNT, class State> __forceinline__ void own_totals(State* letters) {
  constexpr int HELPERS = COUNT <= 16 ? 1 : THREADS / SLOTS < 8 ? THREADS / SLOTS : 8;  // each first takes a share
  if (threadIdx.x < HELPERS * SLOTS) {
    letters[threadIdx.x] = merge_tree<(COUNT + HELPERS - 1) / HELPERS>([&](int n) {
      const int at = n * HELPERS * SLOTS + threadIdx.x;
      return n < COUNT / HELPERS || at < COUNT * SLOTS ? letters[at] : State::identity();
    });
  }
  if constexpr (HELPERS > 1) {
    __syncthreads();
    own_totals<HELPERS>(letters);
  }
}

template <class State> __forceinline__ State* block_totals(State (&states)[ROW_VECTOR], int team, int lane, int turn) {
  #pragma unroll
  for (int k = 0; k < ROW_VECTOR; ++k) warp_reduce(states[k]);
  State* letters = open_mailbox<State>(turn);
  InBlock::post(states, letters + lane / LANES_IN_WARP * SLOTS + team, lane % LANES_IN_WARP, turn);
  own_totals<WARPS>(letters);
  return letters;
}

template <class State> __forceinline__ void read_totals(State (&states)[ROW_VECTOR], State* totals, int team) {
  __syncthreads();
  #pragma unroll
  for (int k = 0; k < ROW_VECTOR; ++k) states[k] = totals[k * TEAMS + team];
}

template <class State> __forceinline__ void owners_reduce(State (&states)[ROW_VECTOR], int team, int lane, int& turn) {
  read_totals(states, block_totals(states, team, lane, turn++), team);
}

template <class State> __forceinline__ void owners_cluster_reduce(State (&states)[ROW_VECTOR], int team, int lane, int& turn) {
  State* const own = block_totals(states, team, lane, turn);
  State* const letters = own + WARPS * SLOTS;
  char* barrier = shared_memory() + turn % 2 * 8;
  if (threadIdx.x < SLOTS) {
    #pragma unroll
    for (int peer = 0; peer < CLUSTER; ++peer) {
      send_to_peer(peer, letters + blockIdx.x % CLUSTER * SLOTS + threadIdx.x, own[threadIdx.x], barrier);
    }
  }
  wait_for_peers(barrier, CLUSTER * SLOTS * sizeof(State), turn++ / 2 % 2);
  own_totals<CLUSTER>(letters);
  if (threadIdx.x < SLOTS) own[threadIdx.x] = letters[threadIdx.x];  // peers may write `letters` again before all have read
  read_totals(states, own, team);
}

template <class State> __forceinline__ void owners_grid_reduce(
    State (&states)[ROW_VECTOR], int team, int lane, int& turn, char* scratch, int blocks) {
  State* const own = block_totals(states, team, lane, turn++);
  State* const letters = reinterpret_cast<State*>(scratch) + threadIdx.x % SLOTS;
  if (threadIdx.x < SLOTS) write_state(letters + blockIdx.x * SLOTS, own[threadIdx.x]);
  grid_barrier();
  constexpr int READERS = THREADS / SLOTS;
  if (threadIdx.x < READERS * SLOTS) {
    own[threadIdx.x] = merge_strided(letters + blockIdx.x / blocks * blocks * SLOTS, SLOTS, threadIdx.x / SLOTS, READERS, blocks);
  }
  __syncthreads();
  own_totals<READERS>(own);
  read_totals(states, own, team);
}
