/* Follows which threads hold each cache line. crossings.py has gcc call these before every load and store. */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

enum { LINES = 1 << 26, TICKS = 1 << 22, TICK_NANOSECONDS = 20000 };
static _Atomic uint8_t holders[LINES];
static _Atomic int threads;
static __thread uint8_t self;
/* By when they happened: the lines read from another thread, and those written while another held them. */
_Atomic int32_t crossings[TICKS][2];

static void touch(uintptr_t address, size_t size, int is_store) {
  if (!self) self = 1 << threads++;
  for (uintptr_t line = address / 64; line <= (address + size - 1) / 64; line++) {
    uint8_t before = holders[line % LINES];
    if (is_store ? before == self : before & self) continue;
    holders[line % LINES] = is_store ? self : before | self;
    if (!before) continue;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    crossings[(now.tv_sec * 1000000000LL + now.tv_nsec) / TICK_NANOSECONDS % TICKS][is_store]++;
  }
}

#define OF_SIZE(n)                                                       \
  void __asan_load##n##_noabort(uintptr_t address) { touch(address, n, 0); } \
  void __asan_store##n##_noabort(uintptr_t address) { touch(address, n, 1); }
OF_SIZE(1) OF_SIZE(2) OF_SIZE(4) OF_SIZE(8) OF_SIZE(16)
void __asan_loadN_noabort(uintptr_t address, size_t size) { touch(address, size, 0); }
void __asan_storeN_noabort(uintptr_t address, size_t size) { touch(address, size, 1); }
void __asan_handle_no_return(void) {}
