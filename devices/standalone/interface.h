/* A model compiled by tfl. Build the .c file beside this one with:
 *
 *   cc -O2 -march=native -c FILE.c         and link with -lm -lpthread, or define TFL_NO_THREADS and link with -lm
 *
 * Tensors are dense, with their last axis varying fastest. A bool is one byte, and a float16 is its 16 bits.
 */
#ifndef ${PREFIX}_H
#define ${PREFIX}_H
#include <stddef.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

/* The classes that the numbers in one column of a table stand for. */
typedef struct {
  const char *placeholder, *column;
  int count;
  const char *const *names;
} ${prefix}_class_list;

typedef struct {
  const char *name, *type;
  int rank;
  const int64_t *shape;
  size_t bytes;
} ${prefix}_tensor;

#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-variable"
#ifndef __cplusplus
#pragma GCC diagnostic ignored "-Wunused-const-variable"
#endif
#endif
$descriptions
#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif

/* 0 is success. A number above 0 names a check of the model's that failed, such as an index out of range. */
typedef int64_t ${prefix}_status;
enum { ${PREFIX}_OK = 0, ${PREFIX}_NO_MEMORY = -1, ${PREFIX}_NO_WEIGHTS = -2, ${PREFIX}_WRONG_WEIGHTS = -3 };

/* For one thread at a time. Open several to run several at once. */
typedef struct ${prefix}_session ${prefix}_session;

/* Allocates all the memory that the model will use, and starts its threads. `weights` is the path of the file of
 * weights, or NULL for ${PREFIX}_WEIGHTS in the working directory. With 0 `threads` it takes the number that
 * it was compiled for. */
${prefix}_status ${prefix}_open(${prefix}_session **session, const char *weights, int threads);

/* Runs one step. The outputs must not overlap each other or the inputs. A step that fails changes no variable. */
${prefix}_status ${prefix}_run($parameters);

/* The same, with the tensors in the order of ${prefix}_inputs and ${prefix}_outputs. */
${prefix}_status ${prefix}_run_all(${prefix}_session *session, const void *const *inputs, void *const *outputs);

/* Writes what a status means into `text`, which has room for `size` bytes, and gives `text`. */
const char *${prefix}_explain(${prefix}_status status, char *text, size_t size);

void ${prefix}_close(${prefix}_session *session);

#ifdef __cplusplus
}
#endif
#endif
