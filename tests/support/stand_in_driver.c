/* Stands in for a GPU's OpenCL driver. It passes all work to another driver, whose library REAL names, and calls that
 * driver's device a GPU. STAND_IN=crash ends the process as it loads, and STAND_IN=broken compiles nothing.
 *
 * Each OpenCL object begins with a pointer to its driver's table of functions. The platform and the device here are
 * objects of this file's, and all others are the real driver's. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Positions in the table, and constants, from the OpenCL headers. */
enum { PLATFORM_INFO = 1, DEVICE_IDS = 2, DEVICE_INFO = 3, CREATE_CONTEXT = 4, CREATE_QUEUE = 9,
       PROGRAM_FROM_BINARY = 27, BUILD_PROGRAM = 30, BUILD_INFO = 33, GROUP_INFO = 40, RETAIN_DEVICE = 95,
       RELEASE_DEVICE = 96, CREATE_QUEUE_2 = 123, ENTRIES = 149 };
enum { PLATFORM_NAME = 0x902, ICD_SUFFIX = 0x920, DEVICE_TYPE = 0x1000, DEVICE_NAME = 0x102B, DEVICE_PLATFORM = 0x1031,
       UNIFIED_MEMORY = 0x1035, TYPE_GPU = 4, NOT_FOUND = -1, BUILD_FAILURE = -11 };

typedef intptr_t word; /* Every argument of these functions fits in one. */
typedef word (*function)(word, word, word, word, word, word, word);
typedef struct { function *table; } object;

static function real[ENTRIES], table[ENTRIES];
static object platform = {table}, device = {table}, *real_platform, *real_device;

static int is_set(const char *name, const char *value) { return getenv(name) && !strcmp(getenv(name), value); }

static word answer(const void *value, size_t size, word place, word size_place) {
  if (place) memcpy((void *)place, value, size);
  if (size_place) *(size_t *)size_place = size;
  return 0;
}

#define FUNCTION(name) static word name(word a, word b, word c, word d, word e, word f, word g)
#define TEXT(text) answer(text, sizeof text, d, e)
#define VALUE(type, value) answer(&(type){value}, sizeof(type), d, e)
#define REAL_DEVICE (word)real_device
#define REAL_DEVICES (word)&real_device

FUNCTION(platform_info) {
  if ((int)b == PLATFORM_NAME) return TEXT("NVIDIA CUDA");
  if ((int)b == ICD_SUFFIX) return TEXT("NV");
  return real[PLATFORM_INFO]((word)real_platform, b, c, d, e, f, g);
}

FUNCTION(device_ids) {
  if (!(b & TYPE_GPU) || is_set("CUDA_VISIBLE_DEVICES", "")) return NOT_FOUND;
  if (d) *(object **)d = &device;
  if (e) *(uint32_t *)e = 1;
  return 0;
}

FUNCTION(device_info) {
  switch ((int)b) {
    case DEVICE_TYPE: return VALUE(uint64_t, TYPE_GPU);
    case DEVICE_NAME: return TEXT("Stand-in H100");
    case DEVICE_PLATFORM: return VALUE(object *, &platform);
    case UNIFIED_MEMORY: return VALUE(uint32_t, 0);
  }
  return real[DEVICE_INFO](REAL_DEVICE, b, c, d, e, f, g);
}

FUNCTION(succeed) { return 0; }
FUNCTION(create_context) { return real[CREATE_CONTEXT](0, 1, REAL_DEVICES, d, e, f, g); }

/* The real driver's objects get these, and are given the stand-in device only by a program that has chosen it. */
#define SWAPPED(x) ((x) == (word)&device ? REAL_DEVICE : (x))
#define HOLDS_DEVICE(list) ((list) && *(object **)(list) == &device)
FUNCTION(create_queue) { return real[CREATE_QUEUE](a, SWAPPED(b), c, d, e, f, g); }
FUNCTION(create_queue_2) { return real[CREATE_QUEUE_2](a, SWAPPED(b), c, d, e, f, g); }
FUNCTION(build_info) { return real[BUILD_INFO](a, SWAPPED(b), c, d, e, f, g); }
FUNCTION(group_info) { return real[GROUP_INFO](a, SWAPPED(b), c, d, e, f, g); }
FUNCTION(from_binary) { return real[PROGRAM_FROM_BINARY](a, b, HOLDS_DEVICE(c) ? REAL_DEVICES : c, d, e, f, g); }
FUNCTION(build_program) {
  if (HOLDS_DEVICE(c) && is_set("STAND_IN", "broken")) return BUILD_FAILURE;
  return real[BUILD_PROGRAM](a, b, HOLDS_DEVICE(c) ? REAL_DEVICES : c, d, e, f, g);
}

static void start(void) {
  if (is_set("STAND_IN", "crash")) {
    fputs("the stand-in has crashed\n", stderr);
    _Exit(70);
  }
  void *(*address_of)(const char *) = dlsym(dlopen(REAL, RTLD_NOW), "clGetExtensionFunctionAddress");
  ((function)address_of("clIcdGetPlatformIDsKHR"))(1, (word)&real_platform, 0, 0, 0, 0, 0);
  function *theirs = real_platform->table;
  memcpy(real, theirs, sizeof real);
  real[DEVICE_IDS]((word)real_platform, 0xFFFFFFFF, 1, REAL_DEVICES, 0, 0, 0);
  table[PLATFORM_INFO] = platform_info, table[DEVICE_IDS] = device_ids, table[DEVICE_INFO] = device_info;
  table[CREATE_CONTEXT] = create_context, table[RETAIN_DEVICE] = table[RELEASE_DEVICE] = succeed;
  word first_page = (word)theirs & -getpagesize(); /* The table may be read-only. */
  mprotect((void *)first_page, (word)(theirs + ENTRIES) - first_page, PROT_READ | PROT_WRITE);
  theirs[CREATE_QUEUE] = create_queue, theirs[CREATE_QUEUE_2] = create_queue_2, theirs[BUILD_INFO] = build_info;
  theirs[GROUP_INFO] = group_info, theirs[PROGRAM_FROM_BINARY] = from_binary, theirs[BUILD_PROGRAM] = build_program;
}

FUNCTION(platform_ids) {
  if (!real_platform) start();
  if (b) *(object **)b = &platform;
  if (c) *(uint32_t *)c = 1;
  return 0;
}

void *clGetExtensionFunctionAddress(const char *name) {
  return !strcmp(name, "clIcdGetPlatformIDsKHR") ? platform_ids : !strcmp(name, "clGetPlatformInfo") ? platform_info : 0;
}
