/* Runs a compiled step: a table of orders, whose kernels a pool of threads shares.
 *
 * The calling thread walks the table. Kernels that need not wait for one another form a phase. Each thread has its own
 * share of every kernel's work-items, so that it meets the same data in kernel after kernel, and when that is done it
 * helps with the others' shares. A thread that is asleep or has lost its core therefore holds up nothing.
 */
#include <stddef.h>
#include <stdint.h>
#ifndef TFL_NO_THREADS
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#endif
#include <time.h>

#ifndef TFL_VISIBLE
#define TFL_VISIBLE
#endif

/* `which` says which of the `words` are the kernel's arguments. */
typedef void (*tfl_kernel)(const int64_t *words, const int64_t *which, int64_t item, char *scratch);

/* command_table.py says what a, b and c mean in each kind. */
enum { TFL_END, TFL_KERNEL, TFL_KERNEL_BESIDE, TFL_START, TFL_LEAVE_AT, TFL_LEAVE_UNLESS, TFL_REPEAT, TFL_JUMP };
typedef struct { int64_t kind, a, b, c; } tfl_order;

typedef struct {
  const tfl_order *orders;
  const int64_t *arguments;
  const tfl_kernel *kernels;
  int64_t *words;
  char *scratch;
  ptrdiff_t scratch_bytes; /* For each thread. */
} tfl_step;

typedef struct tfl_pool tfl_pool;

static int64_t tfl_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void tfl_run_item(const tfl_step *step, const tfl_order *order, int64_t item, int thread) {
  step->kernels[order->a](step->words, step->arguments + order->c, item, step->scratch + thread * step->scratch_bytes);
}

static void tfl_run_alone(const tfl_step *step, const tfl_order *first, const tfl_order *end) {
  for (const tfl_order *order = first; order < end; order++)
    for (int64_t item = 0; item < order->b; item++) tfl_run_item(step, order, item, 0);
}

#ifdef TFL_NO_THREADS

TFL_VISIBLE tfl_pool *tfl_pool_open(int threads) { return (void)threads, NULL; }
TFL_VISIBLE void tfl_pool_close(tfl_pool *pool) { (void)pool; }
static void tfl_run_together(tfl_pool *pool, const tfl_step *step, const tfl_order *first, const tfl_order *end) {
  (void)pool;
  tfl_run_alone(step, first, end);
}

#else

/* A thread that waits first spins, which is quickest. Then it offers its core to any other thread that wants it. It
 * sleeps once it has outlasted the usual pause between two steps, since waking it takes tens of microseconds. */
enum { TFL_SPINS = 100, TFL_AWAKE_MICROSECONDS = 1000 };
enum { TFL_LINE = 128 }; /* What threads write is this far apart, since some processors fetch cache lines in pairs. */

#if defined(__x86_64__) || defined(__i386__)
#define TFL_PAUSE() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define TFL_PAUSE() __asm__ volatile("isb")
#else
#define TFL_PAUSE()
#endif

/* A count that only grows, and that threads can wait on. */
typedef struct {
  _Alignas(TFL_LINE) _Atomic int64_t count;
  _Atomic int has_sleepers;
  pthread_mutex_t lock;
  pthread_cond_t grown;
} tfl_event;

typedef struct {
  _Alignas(TFL_LINE) _Atomic int64_t left; /* Items of this thread's share that none has taken. */
  int64_t share;
  tfl_pool *pool;
  pthread_t thread;
} tfl_member;

struct tfl_pool {
  tfl_event phases, finished_items;
  /* The phase cannot end while a thread holds an item, so whoever has taken one may read these. */
  _Alignas(TFL_LINE) const tfl_step *step;
  const tfl_order *first;
  _Alignas(TFL_LINE) _Atomic int is_closing;
  int threads;
  _Alignas(TFL_LINE) int64_t given_items;
  tfl_member members[];
};

static void tfl_wait(tfl_event *event, int64_t count) {
  for (int spin = 0; spin < TFL_SPINS; spin++) {
    if (event->count >= count) return;
    TFL_PAUSE();
  }
  for (int64_t end = tfl_microseconds() + TFL_AWAKE_MICROSECONDS; tfl_microseconds() < end; sched_yield())
    if (event->count >= count) return;
  pthread_mutex_lock(&event->lock);
  for (event->has_sleepers = 1; event->count < count; event->has_sleepers = 1)
    pthread_cond_wait(&event->grown, &event->lock);
  pthread_mutex_unlock(&event->lock);
}

static void tfl_advance(tfl_event *event, int64_t by) {
  event->count += by;
  if (event->has_sleepers) {
    pthread_mutex_lock(&event->lock);
    event->has_sleepers = 0;
    pthread_mutex_unlock(&event->lock);
    pthread_cond_broadcast(&event->grown);
  }
}

/* The first of a kernel's items that belong to this thread. */
static int64_t tfl_first_item(const tfl_order *order, int thread, int threads) {
  return (order->b * thread + threads - 1) / threads;
}

static void tfl_run_from_share(tfl_pool *pool, int owner, int64_t place, int thread) {
  for (const tfl_order *order = pool->first;; order++) {
    int64_t first = tfl_first_item(order, owner, pool->threads), end = tfl_first_item(order, owner + 1, pool->threads);
    if (first + place < end) {
      tfl_run_item(pool->step, order, first + place, thread);
      return;
    }
    place -= end - first;
  }
}

static void tfl_work(tfl_pool *pool, int thread) {
  int64_t finished = 0, left;
  for (int turn = 0; turn < pool->threads; turn++) {
    int owner = (thread + turn) % pool->threads;
    tfl_member *member = &pool->members[owner];
    for (; member->left > 0 && (left = member->left--) > 0; finished++)
      tfl_run_from_share(pool, owner, member->share - left, thread);
  }
  if (finished) tfl_advance(&pool->finished_items, finished);
}

static void *tfl_serve(void *argument) {
  tfl_member *member = argument;
  tfl_pool *pool = member->pool;
  for (int64_t seen = 0;;) {
    tfl_wait(&pool->phases, seen + 1);
    seen = pool->phases.count;
    if (pool->is_closing) return NULL;
    tfl_work(pool, (int)(member - pool->members));
  }
}

static void tfl_run_together(tfl_pool *pool, const tfl_step *step, const tfl_order *first, const tfl_order *end) {
  pool->step = step;
  pool->first = first;
  for (int thread = 0; thread < pool->threads; thread++) {
    int64_t share = 0;
    for (const tfl_order *order = first; order < end; order++)
      share += tfl_first_item(order, thread + 1, pool->threads) - tfl_first_item(order, thread, pool->threads);
    pool->given_items += pool->members[thread].share = share;
    atomic_store_explicit(&pool->members[thread].left, share, memory_order_release);
  }
  tfl_advance(&pool->phases, 1);
  tfl_work(pool, 0);
  tfl_wait(&pool->finished_items, pool->given_items);
}

/* The caller is one of the `threads`. If the others cannot all be started, it makes do with fewer. */
TFL_VISIBLE tfl_pool *tfl_pool_open(int threads) {
  tfl_pool *pool = threads > 1 ? aligned_alloc(TFL_LINE, sizeof(tfl_pool) + threads * sizeof(tfl_member)) : NULL;
  if (!pool) return NULL;
  *pool = (tfl_pool){
      .phases = {.lock = PTHREAD_MUTEX_INITIALIZER, .grown = PTHREAD_COND_INITIALIZER},
      .finished_items = {.lock = PTHREAD_MUTEX_INITIALIZER, .grown = PTHREAD_COND_INITIALIZER},
      .threads = 1,
  };
  for (int thread = 0; thread < threads; thread++) pool->members[thread] = (tfl_member){.pool = pool};
  sigset_t all, before; /* Signals are for the program's own threads. */
  sigfillset(&all);
  sigdelset(&all, SIGBUS); /* Only the thread that reads a shortened file can take it. Blocked, it kills. */
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (tfl_member *member = pool->members + 1; member < pool->members + threads; member++) {
    if (pthread_create(&member->thread, NULL, tfl_serve, member)) break;
    pool->threads++;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool;
}

TFL_VISIBLE void tfl_pool_close(tfl_pool *pool) {
  if (!pool) return;
  pool->is_closing = 1;
  tfl_advance(&pool->phases, 1);
  for (int thread = 1; thread < pool->threads; thread++) pthread_join(pool->members[thread].thread, NULL);
  free(pool);
}

#endif

/* Follows the orders from the one at `next`, and gives -1 at their end. If `patience` is not 0, it gives the place to go
 * on from after about that many microseconds, so that the caller can attend to Ctrl-C. */
TFL_VISIBLE int64_t tfl_follow(tfl_pool *pool, const tfl_step *step, int64_t next, int64_t patience) {
  enum { ORDERS_PER_LOOK = 64 }; /* Reading the clock costs more than a tiny kernel does. */
  int64_t *words = step->words, deadline = patience ? tfl_microseconds() + patience : 0;
  for (int unlooked = 0;; unlooked++) {
    if (unlooked >= ORDERS_PER_LOOK) {
      if (patience && tfl_microseconds() > deadline) return next;
      unlooked = 0;
    }
    const tfl_order *order = step->orders + next++;
    switch (order->kind) {
      case TFL_KERNEL: {
        int is_shared = order->b > 1;
        for (; step->orders[next].kind == TFL_KERNEL_BESIDE; next++) is_shared |= step->orders[next].b > 1;
        if (is_shared && pool) tfl_run_together(pool, step, order, step->orders + next);
        else tfl_run_alone(step, order, step->orders + next);
        if (is_shared) unlooked = ORDERS_PER_LOOK;
        break;
      }
      case TFL_START:
        words[order->a] = words[order->a + 1] = 0;
        break;
      case TFL_LEAVE_AT:
        if (words[order->a + 1] == order->b) next = order->c;
        break;
      case TFL_LEAVE_UNLESS:
        if (!((const uint8_t *)(uintptr_t)words[order->a])[words[order->b]]) next = order->c;
        break;
      case TFL_REPEAT:
        words[order->a] = ++words[order->a + 1] & order->b;
        next = order->c;
        break;
      case TFL_JUMP:
        next = order->c;
        break;
      default:
        return -1;
    }
  }
}
