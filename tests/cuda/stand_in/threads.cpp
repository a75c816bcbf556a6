// A block's threads as fibres. Each runs until it needs its warp or its block.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "machine.h"

ThreadPlace place;

namespace {

constexpr size_t STACK_BYTES = 64 << 10;
constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned MOST_BARRIERS = 100000;

enum State { RUNNABLE, AT_WARP_OPERATION, AT_BARRIER, YIELDED, FINISHED };

struct Fibre {
  jmp_buf start, paused;
  jmp_buf* next;
  State state;
  WarpOperation operation;
};

Fibre fibres[MAX_THREADS];
WarpOperands* operands[MAX_THREADS];
unsigned made;
char* stacks;
jmp_buf scheduler, faulted;
const Launch* running;
std::string failure;
bool has_progressed;

// Goes on with the warp's next runnable lane from `thread`, or else with the scheduler.
[[noreturn]] void resume_from(unsigned thread, unsigned warp_end) {
  for (; thread < warp_end; thread++) {
    if (fibres[thread].state != RUNNABLE) continue;
    place.thread = thread;
    _longjmp(*fibres[thread].next, 1);
  }
  _longjmp(scheduler, 1);
}

[[noreturn]] void leave(State state) {
  fibres[place.thread].state = state;
  resume_from(place.thread + 1, (place.thread | 31) + 1);
}

void pause(State state) {
  Fibre& fibre = fibres[place.thread];
  fibre.next = &fibre.paused;
  if (!_setjmp(fibre.paused)) leave(state);
}

void fibre_main() {
  if (!_setjmp(fibres[made].start)) _longjmp(scheduler, 1);
  running->kernel->call(running->arguments);
  require_no_wgmma_in_flight();
  gpu_commit_copies();
  gpu_await_copies(0);
  leave(FINISHED);
}

void make_fibre() {
  if (!stacks) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    stacks = (char*)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  }
  ucontext_t context;
  getcontext(&context);
  // Stacks that began at the same offset in a page would share a few lines of the cache.
  context.uc_stack = {stacks + made * STACK_BYTES, 0, STACK_BYTES - made % 64 * 192};
  makecontext(&context, fibre_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
  made++;
}

void run_lanes(unsigned first) {
  if (!_setjmp(scheduler)) resume_from(first, first + 32);
}

// Runs a warp until each lane has finished, has yielded or is at the barrier.
void run_warp(unsigned first) {
  Fibre* lanes = fibres + first;
  while (true) {
    run_lanes(first);
    unsigned waiting = 0;
    for (unsigned i = 0; i < 32; i++) {
      if (lanes[i].state == YIELDED) return;
    }
    for (unsigned i = 0; i < 32; i++) {
      waiting += lanes[i].state == AT_WARP_OPERATION;
      if (lanes[i].state == AT_WARP_OPERATION && lanes[i].operation != lanes[0].operation) waiting += 32;
    }
    if (waiting == 0) return;
    if (waiting != 32) fault("the lanes of a warp disagree on a warp-wide instruction");
    run_warp_operation(lanes[0].operation, operands + first, running->capability);
    for (unsigned i = 0; i < 32; i++) lanes[i].state = RUNNABLE;
  }
}

// Makes the threads in this state runnable, and returns whether there were any.
bool wake(State state) {
  bool is_any = false;
  for (Fibre* fibre = fibres; fibre < fibres + place.threads; fibre++) {
    if (fibre->state != state) continue;
    fibre->state = RUNNABLE;
    is_any = true;
  }
  return is_any;
}

void run_block() {
  begin_block();
  forget_mbarriers();
  forget_wgmmas();
  for (unsigned i = 0; i < place.threads; i++) {
    fibres[i].state = RUNNABLE;
    fibres[i].next = &fibres[i].start;
  }
  unsigned barriers = 0;
  for (bool is_alive = true; is_alive; pass_barrier()) {
    if (++barriers > MOST_BARRIERS) fault("a loop that does not end");
    for (bool is_waiting = true; is_waiting;) {
      has_progressed = false;
      for (unsigned first = 0; first < place.threads; first += 32) run_warp(first);
      is_waiting = wake(YIELDED);
      if (is_waiting && !has_progressed) fault("a wait for an mbarrier that never ends");
    }
    is_alive = wake(AT_BARRIER);
  }
  require_no_tma_in_flight();
}

}  // namespace

std::string run_kernel(const Launch& launch) {
  while (made < launch.threads) make_fibre();
  running = &launch;
  place = {0, 0, launch.threads, launch.blocks};
  begin_launch(launch);
  if (_setjmp(faulted)) return failure;
  // Blocks may run in any order, so it changes from launch to launch.
  static unsigned launches;
  const bool is_reversed = (++launches * 2654435761u) >> 31;
  for (unsigned i = 0; i < launch.blocks; i++) {
    place.block = is_reversed ? launch.blocks - 1 - i : i;
    run_block();
  }
  end_launch();
  return "";
}

bool is_on_own_stack(const void* address) {
  return (size_t)((const char*)address - stacks) - place.thread * STACK_BYTES < STACK_BYTES;
}

void yield_to_other_warps() { pause(YIELDED); }

void note_progress() { has_progressed = true; }

void fault(const char* what) {
  failure = std::string(what) + ", in thread " + std::to_string(place.thread) + " of block " +
            std::to_string(place.block);
  _longjmp(faulted, 1);
}

ThreadPlace gpu_place() { return place; }

void gpu_barrier() { pause(AT_BARRIER); }

void gpu_warp(WarpOperation operation, WarpOperands* lane_operands) {
  fibres[place.thread].operation = operation;
  operands[place.thread] = lane_operands;
  pause(AT_WARP_OPERATION);
}
