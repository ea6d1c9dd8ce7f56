// How blocks that do not wait for each other exchange totals. Each word of a letter travels with a mark, so a
// reader sees by the letter itself that it has come, and neither side needs a fence.

template <class State> struct Letter {
  static constexpr int WORDS = sizeof(State) / 4;
  static constexpr unsigned long long MARK = 1ull << 32;
  unsigned long long words[WORDS];
};

__forceinline__ void clear_letters(char* scratch, long long bytes) {
  auto* const words = reinterpret_cast<unsigned long long*>(scratch);
  for (long long at = blockIdx.x * THREADS + threadIdx.x; at < bytes / 8; at += gridDim.x * THREADS) post_word(words + at, 0);
  grid_barrier();
}

template <class State> __forceinline__ void post_totals(State (&states)[1], int team, int lane, int& turn, char* scratch, index_t piece) {
  team_reduce<InBlock>(states, team, lane, turn);
  Letter<State>* const letter = reinterpret_cast<Letter<State>*>(scratch) + (long long)piece * TEAMS + team;
  unsigned words[Letter<State>::WORDS];
  memcpy(words, states, sizeof(State));
  #pragma unroll
  for (int n = 0; n < letter->WORDS; ++n) if (lane == 0) post_word(letter->words + n, words[n] | letter->MARK);
}

// Adds the letters of `count` pieces from `first` on, in a fixed order.
template <class State> __forceinline__ void await_totals(
    State (&states)[1], int team, int lane, int& turn, const char* scratch, index_t first, int count) {
  constexpr int WORDS = Letter<State>::WORDS, IN_FLIGHT = WORDS <= 2 ? 4 : 2;
  const Letter<State>* const letters = reinterpret_cast<const Letter<State>*>(scratch) + (long long)first * TEAMS + team;
  for (int at = lane; at < count; at += IN_FLIGHT * LANES) {
    unsigned words[IN_FLIGHT][WORDS];
    for (;; wait_a_little()) {
      unsigned long long marks = letters->MARK;
      #pragma unroll
      for (int n = 0; n < IN_FLIGHT * WORDS; ++n) {
        if (at + n / WORDS * LANES >= count) continue;
        const unsigned long long word = peek_word(letters[(at + n / WORDS * LANES) * TEAMS].words + n % WORDS);
        words[n / WORDS][n % WORDS] = word, marks &= word;
      }
      if (marks) break;
    }
    #pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      State state;
      memcpy(&state, words[n], sizeof(State));
      if (at + n * LANES < count) states[0].merge(state);
    }
  }
  team_reduce<InBlock>(states, team, lane, turn);
}
