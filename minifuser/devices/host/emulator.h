// What the emulator's scheduler (fibers.cpp) offers to a kernel compiled for the host (twins.h).

struct Dim { unsigned x; };

struct Emulator {
  Dim thread, block, threads, blocks;
  char* shared;
  void (*block_barrier)();
  void (*cluster_barrier)();
  void (*grid_barrier)();
  void (*shuffle)(void* value, int bytes, int distance);
  void (*check)(const void* address, int bytes, bool writes);
  void (*copy_async)(void* to, const void* from, int bytes);
  void (*commit_copies)();
  void (*wait_for_copies)(int still_pending);
  void (*send)(int peer, void* to, const void* value, int bytes, char* barrier);
  void (*receive)(char* barrier, int bytes, int parity);
  void (*announce)();
  void (*await_news)();
  void (*fail)(const char* message);
};
