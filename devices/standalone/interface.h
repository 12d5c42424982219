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

/* The texts that the numbers in one column of an input stand for. `column` is its position among the input's columns.
 * A list whose `column` is "columns" holds the columns' own names instead, as each of ${prefix}_input_columns does. */
typedef struct {
  const char *placeholder, *column;
  int count;
  const char *const *names;
} ${prefix}_class_list;

/* In a shape, -1 is the first of ${prefix}_dimensions, -2 the second, and so on. ${prefix}_shape gives the numbers. */
enum { ${PREFIX}_FOLLOWS_FROM_DIMENSIONS = -1000 };
typedef struct {
  const char *name, *type, *shape_text;
  int rank;
  const int64_t *shape;
  int element_bytes, first_axis;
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
enum {
  ${PREFIX}_OK = 0,
  ${PREFIX}_NO_MEMORY = -1,
  ${PREFIX}_NO_WEIGHTS = -2,
  ${PREFIX}_WRONG_WEIGHTS = -3,
  ${PREFIX}_WRONG_SIZES = -4,
  ${PREFIX}_TOO_LARGE = -5
};

/* For one thread at a time. Open several to run several at once. */
typedef struct ${prefix}_session ${prefix}_session;

/* Allocates the memory that the largest sizes need, and starts its threads. `weights` is the path of the file of
 * weights, or NULL for ${PREFIX}_WEIGHTS in the working directory. With 0 `threads` it takes the number that it was
 * compiled for. Any further arguments are the largest size of each dimension. */
${prefix}_status ${prefix}_open($open_parameters);

/* Runs one step, given the size of each dimension. The outputs must not overlap each other or the inputs. A step that
 * fails changes no variable. */
${prefix}_status ${prefix}_run($run_parameters);

/* The same two, with arrays in the order of ${prefix}_dimensions, ${prefix}_inputs and ${prefix}_outputs. */
${prefix}_status ${prefix}_open_all(${prefix}_session **session, const char *weights, int threads, const int64_t *most);
${prefix}_status ${prefix}_run_all(${prefix}_session *session, const int64_t *sizes, const void *const *inputs, void *const *outputs);

/* Writes the shape that an input or an output has at these sizes, and the number of its elements. */
${prefix}_status ${prefix}_shape(const ${prefix}_tensor *tensor, const int64_t *sizes, int64_t *shape, int64_t *count);

/* Writes what the last status means into `text`, which has room for `size` bytes, and gives `text`. `session` is NULL
 * if it could not be opened. */
const char *${prefix}_explain(const ${prefix}_session *session, ${prefix}_status status, char *text, size_t size);

void ${prefix}_close(${prefix}_session *session);

#ifdef __cplusplus
}
#endif
#endif
