// Runs a CUDA grid on one host thread. Each CUDA thread is a fiber, which runs until it has to wait.
// Warps run one at a time, as far as they can and in shuffled order, so a missing barrier shows.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <exception>
#include <new>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int WARP = 32, SHUFFLE_BYTES = 512, SHARED_MARGIN = 4096, POISON = 0xff;
constexpr size_t STACK_BYTES = 256 * 1024;
constexpr size_t SPARE_BYTES = 64 << 20;  // that the stacks must leave to the rest of the process

struct Barrier { unsigned arrived = 0, generation = 0; };
struct Copy { void* to; char bytes[SHUFFLE_BYTES]; int size; };
struct Fetch { void* to; const void* from; int size; unsigned group; };
struct Mailbox { std::vector<Copy> letters; int bytes = 0; unsigned phase = 0; };
struct Warp { Barrier barrier; char values[2][WARP][SHUFFLE_BYTES]; };

struct Block {
  unsigned index;
  bool barriers_open;
  Barrier barrier;
  Mailbox mailboxes[2];
  std::vector<char> memory;
  char* shared;
};

struct Mapping {
  size_t bytes;
  void* start;
  explicit Mapping(size_t bytes)
      : bytes(bytes), start(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (start == MAP_FAILED) throw std::bad_alloc();
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start, bytes); }
};

struct Fiber {
  Mapping stack{STACK_BYTES};
  jmp_buf context;
  unsigned thread, commits;
  Block* block;
  Warp* warp;
  bool done;
  const unsigned* watched;  // it sleeps while this holds `seen`
  unsigned seen;
  std::vector<Fetch> fetches;
};

Emulator emulator;
std::vector<Fiber*> fibers;  // kept from launch to launch, since making one is slow
std::vector<Block> blocks;   // those that run together
std::vector<Warp> warps;
Fiber* current;
Barrier all_together;
jmp_buf scheduler;
unsigned progress;  // counts letters sent, so that receivers look again
const char* failure;
void (*kernel)(Emulator*, const void*);
const void* parameters;
const int64_t* spans;
int pointer_count, shared_bytes;

void yield() {
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void sleep_on(const unsigned* word) {
  current->watched = word, current->seen = *word;
  yield();
}

void fail(const char* message) {
  failure = message;
  yield();
}

// For use on a fiber, from which no exception may escape.
template <class T> void append(std::vector<T>& items, const T& item) {
  try {
    return items.push_back(item);
  } catch (const std::bad_alloc&) {
  }
  fail("the process is out of memory");
}

void arrive(Barrier& barrier, unsigned expected) {
  if (++barrier.arrived < expected) return sleep_on(&barrier.generation);
  barrier.arrived = 0, ++barrier.generation;
}

void block_barrier() { arrive(current->block->barrier, emulator.threads.x); }

void grid_barrier() {
  if (blocks.size() != emulator.blocks.x) fail("a grid barrier in a launch that is not cooperative");
  arrive(all_together, blocks.size() * emulator.threads.x);
}

void cluster_barrier() {
  current->block->barriers_open = true;
  arrive(all_together, blocks.size() * emulator.threads.x);
}

void shuffle(void* value, int bytes, int distance) {
  if (bytes > SHUFFLE_BYTES || distance >= WARP) fail("a shuffle is too large");
  auto& values = current->warp->values[current->warp->barrier.generation % 2];
  memcpy(values[current->thread % WARP], value, bytes);
  arrive(current->warp->barrier, WARP);
  memcpy(value, values[current->thread % WARP ^ distance], bytes);
}

// A word of the parameters has a span if it is a pointer, and a negative one if the kernel may only read it.
void check(const void* address, int bytes, bool writes) {
  const uintptr_t at = reinterpret_cast<uintptr_t>(address);
  if (at % bytes) fail("a misaligned access to global memory");
  for (int n = 0; n < pointer_count; ++n) {
    const uintptr_t first = static_cast<const uintptr_t*>(parameters)[n], end = first + std::abs(spans[n]);
    // An aligned load may hang over an end of a tensor: it cannot reach another page.
    if (writes ? spans[n] > 0 && at >= first && at + bytes <= end : spans[n] && at + bytes > first && at < end) return;
  }
  fail(writes ? "a write outside the outputs" : "a read outside the tensors");
}

void check_shared(const void* address, int bytes) {
  const ptrdiff_t offset = static_cast<const char*>(address) - current->block->shared;
  if (offset < 0 || offset + bytes > shared_bytes) fail("an access outside shared memory");
}

// A copy lands only when it is waited for, and until then its target is poison.
void copy_async(void* to, const void* from, int bytes) {
  check(from, bytes, false);
  check_shared(to, bytes);
  if (reinterpret_cast<uintptr_t>(to) % bytes) fail("a misaligned access to shared memory");
  memset(to, POISON, bytes);
  append(current->fetches, {to, from, bytes, current->commits});
}

void commit_copies() { ++current->commits; }

void wait_for_copies(int still_pending) {
  auto& fetches = current->fetches;
  auto next = fetches.begin();
  for (; next != fetches.end() && next->group + still_pending < current->commits; ++next) memcpy(next->to, next->from, next->size);
  fetches.erase(fetches.begin(), next);
}

void send(int peer, void* to, const void* value, int bytes, char* barrier) {
  check_shared(to, bytes);
  Block& target = blocks.at(peer);
  if (!target.barriers_open) fail("a send to a block whose barriers are not set up");
  Copy letter{target.shared + (static_cast<char*>(to) - current->block->shared), {}, bytes};
  memcpy(letter.bytes, value, bytes);
  memset(letter.to, POISON, bytes);
  Mailbox& mailbox = target.mailboxes[(barrier - current->block->shared) / 8];
  append(mailbox.letters, letter);
  mailbox.bytes += bytes, ++progress;
}

void receive(char* barrier, int bytes, int parity) {
  Mailbox& mailbox = current->block->mailboxes[(barrier - current->block->shared) / 8];
  while (mailbox.phase % 2 == unsigned(parity) && mailbox.bytes < bytes) sleep_on(&progress);
  if (mailbox.phase % 2 != unsigned(parity)) return;
  if (mailbox.bytes > bytes) fail("a barrier got more bytes than it expects");
  for (const Copy& letter : mailbox.letters) memcpy(letter.to, letter.bytes, letter.size);
  mailbox.letters.clear();
  mailbox.bytes = 0, ++mailbox.phase;
}

void announce() { ++progress; }

void await_news() { sleep_on(&progress); }

void fiber_main() {
  for (;;) {
    yield();
    kernel(&emulator, parameters);
    current->done = true;
  }
}

void add_fiber() {
  fibers.push_back(current = new Fiber);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {current->stack.start, 0, STACK_BYTES};
  makecontext(&start, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&start);
}

void provide_fibers(size_t count) {
  if (fibers.size() >= count) return;
  const Mapping spare(SPARE_BYTES);
  fibers.reserve(count);
  while (fibers.size() < count) add_fiber();
}

void release_memory() {
  for (Fiber* fiber : fibers) delete fiber;
  fibers.clear();
  std::vector<Block>().swap(blocks);
  std::vector<Warp>().swap(warps);
}

bool resume(Fiber* fiber) {
  if (fiber->done || failure || (fiber->watched && *fiber->watched == fiber->seen)) return false;
  current = fiber, fiber->watched = nullptr;
  emulator.thread.x = fiber->thread, emulator.block.x = fiber->block->index, emulator.shared = fiber->block->shared;
  if (!_setjmp(scheduler)) _longjmp(fiber->context, 1);
  return true;
}

void run_together(unsigned first_block, std::mt19937& random) {
  const unsigned threads = emulator.threads.x, block_warps = warps.size() / blocks.size();
  all_together = {};
  for (unsigned b = 0; b < blocks.size(); ++b) {
    Block& block = blocks[b];
    block.index = first_block + b, block.barriers_open = false, block.barrier = {};
    block.mailboxes[0] = block.mailboxes[1] = {};
    block.memory.assign(shared_bytes + 2 * SHARED_MARGIN, char(POISON));
    block.shared = block.memory.data() + SHARED_MARGIN;
    for (unsigned thread = 0; thread < threads; ++thread) {
      Fiber& fiber = *fibers[b * threads + thread];
      fiber.thread = thread, fiber.commits = 0, fiber.block = &block, fiber.done = false, fiber.watched = nullptr;
      fiber.warp = &warps[b * block_warps + thread / WARP];
      fiber.warp->barrier = {};
      fiber.fetches.clear();
    }
  }
  std::vector<unsigned> order(warps.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool moved = true; moved;) {
    moved = false;
    std::shuffle(order.begin(), order.end(), random);
    for (unsigned warp : order) {
      for (bool warp_moved = true; warp_moved; moved |= warp_moved) {
        warp_moved = false;
        const unsigned twist = random() % WARP;
        for (unsigned lane = 0; lane < WARP; ++lane) {
          const unsigned thread = warp % block_warps * WARP + (lane ^ twist);
          if (thread < threads) warp_moved |= resume(fibers[warp / block_warps * threads + thread]);
        }
      }
    }
  }
  auto poisoned = [](const char* from) { return std::all_of(from, from + SHARED_MARGIN, [](char c) { return c == char(POISON); }); };
  for (size_t n = 0; n < blocks.size() * threads && !failure; ++n) {
    if (!fibers[n]->done) failure = "a barrier that not all threads reach";
  }
  for (const Block& block : blocks) {
    if (!failure && !(poisoned(block.memory.data()) && poisoned(block.shared + shared_bytes))) failure = "a write outside shared memory";
  }
}

}  // namespace

// Returns null, or what went wrong. Blocks run `together` at a time: a cluster, or a cooperative grid.
extern "C" const char* run_grid(void (*entry)(Emulator*, const void*), const void* packed, const int64_t* sizes, int pointers,
                                unsigned grid, unsigned threads, int shared, unsigned together, unsigned seed) {
  emulator = {{0}, {0}, {threads}, {grid}, nullptr, block_barrier, cluster_barrier, grid_barrier, shuffle, check,
              copy_async, commit_copies, wait_for_copies, send, receive, announce, await_news, fail};
  kernel = entry, parameters = packed, spans = sizes, pointer_count = pointers, shared_bytes = shared, failure = nullptr;
  // A thread's first throw allocates its record of exceptions, and aborts if it cannot. This makes it now.
  [[maybe_unused]] volatile int in_flight = std::uncaught_exceptions();
  const size_t resident = size_t(together) * threads;
  try {
    provide_fibers(resident);
    blocks.resize(together);
    warps.resize(together * ((threads + WARP - 1) / WARP));
    std::mt19937 random(seed);
    std::vector<unsigned> order(grid / together);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    for (size_t n = 0; n < order.size() && !failure; ++n) run_together(order[n] * together, random);
  } catch (const std::bad_alloc&) {
    static char message[200];
    snprintf(message, sizeof message,
             "there is too little memory for the stacks of %zu threads, which take %zu MiB of address space. "
             "Raise the limit (ulimit -v), or use a smaller input.", resident, resident * STACK_BYTES >> 20);
    failure = message;
  }
  if (failure) release_memory();  // and with it the fibers that stopped mid-kernel
  return failure;
}
