#include "base/forks.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>

#include "base/background.h"

namespace respool {
namespace {

struct ForkGate {
  std::mutex mutex;
  std::condition_variable opened;
  int64_t delays = 0;
};

std::atomic<ThreadId> next_thread = 1;
// Only a child changes these, while it has one thread.
ThreadId first_new_thread = 1;
ThreadId forking_thread = 0;
int64_t forks_so_far = 0;

ForkGate& fork_gate();

// The lock is held across the fork.
void before_fork() {
  pause_background_work();
  std::unique_lock lock(fork_gate().mutex);
  fork_gate().opened.wait(lock, [] { return fork_gate().delays == 0; });
  lock.release();
}

void after_fork() {
  fork_gate().mutex.unlock();
  resume_background_work();
}

void after_fork_in_child() {
  forking_thread = current_thread();
  first_new_thread = next_thread;
  ++forks_so_far;
  fork_gate().mutex.unlock();
}

// The gate is never destroyed, since threads may run on while the process exits.
ForkGate& fork_gate() {
  static ForkGate* const gate = new ForkGate;
  return *gate;
}

// When the library is loaded, and so before any other handler that may ask about threads.
[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, after_fork, after_fork_in_child);

}  // namespace

void delay_forks() {
  const std::lock_guard lock(fork_gate().mutex);
  ++fork_gate().delays;
}

void allow_forks() {
  const std::lock_guard lock(fork_gate().mutex);
  if (--fork_gate().delays == 0) fork_gate().opened.notify_all();
}

ThreadId current_thread() {
  thread_local const ThreadId id = next_thread++;
  return id;
}

bool is_left_behind(ThreadId thread) { return thread < first_new_thread && thread != forking_thread; }

int64_t fork_count() { return forks_so_far; }

}  // namespace respool
