#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights are little-endian"
#endif

/* Tables of words end in a row that begins with -1. */
typedef struct { int64_t word, offset; } tfl_place;
typedef struct { int64_t word, count, size; uint64_t bits; } tfl_border;
/* A variable that the step writes has two copies, which take turns as its input and its output. */
typedef struct { int64_t input_word, output_word; } tfl_variable;
typedef struct { int64_t word, offset, bytes; } tfl_copy;
typedef struct { const char *before, *after; } tfl_check;

$tables

struct ${prefix}_session {
  tfl_pool *pool;
  tfl_step step;
  char *memory, *weights;
  int64_t words[TFL_WORDS], number, status;
};

static char *tfl_allocate(uint64_t bytes) {
  return bytes < SIZE_MAX / 2 ? aligned_alloc(64, (size_t)(bytes / 64 + 1) * 64) : NULL;
}

static void tfl_point(${prefix}_session *session, int64_t word, const void *address) {
  session->words[word] = (int64_t)(uintptr_t)address;
}

static char *tfl_address(const ${prefix}_session *session, int64_t word) { return (char *)(uintptr_t)session->words[word]; }

/* The second sum depends on the order of the values too. */
static int tfl_has_checksum(const uint32_t *values, uint64_t count) {
  uint64_t sum = 0, sum_of_sums = 0;
  for (uint64_t i = 0; i < count; i++) sum_of_sums += sum += values[i];
  return sum == tfl_checksum[0] && sum_of_sums == tfl_checksum[1];
}

static ${prefix}_status tfl_read_weights(char *weights, const char *path) {
  if (sizeof tfl_small_weights >= TFL_WEIGHT_BYTES) {
    memcpy(weights, tfl_small_weights, sizeof tfl_small_weights);
    return ${PREFIX}_OK;
  }
  FILE *file = fopen(path ? path : ${PREFIX}_WEIGHTS, "rb");
  if (!file) return ${PREFIX}_NO_WEIGHTS;
  int is_whole = fread(weights, 1, TFL_WEIGHT_BYTES, file) == TFL_WEIGHT_BYTES && fgetc(file) == EOF;
  fclose(file);
  return is_whole && tfl_has_checksum((uint32_t *)weights, TFL_WEIGHT_BYTES / 4) ? ${PREFIX}_OK : ${PREFIX}_WRONG_WEIGHTS;
}

static void tfl_lay_out(${prefix}_session *session) {
  for (const tfl_place *place = tfl_in_memory; place->word >= 0; place++)
    tfl_point(session, place->word, session->memory + place->offset);
  for (const tfl_place *place = tfl_in_weights; place->word >= 0; place++)
    tfl_point(session, place->word, session->weights + place->offset);
  for (const tfl_border *border = tfl_borders; border->word >= 0; border++)
    for (int64_t i = 0; i < border->count; i++)
      memcpy(tfl_address(session, border->word) + i * border->size, &border->bits, (size_t)border->size);
  tfl_point(session, TFL_NUMBER_WORD, &session->number);
  tfl_point(session, TFL_STATUS_WORD, &session->status);
}

${prefix}_status ${prefix}_open(${prefix}_session **opened, const char *weights, int threads) {
  ${prefix}_session *session = *opened = calloc(1, sizeof *session);
  if (!session) return ${PREFIX}_NO_MEMORY;
  threads = threads > 0 ? threads : TFL_THREADS;
  char *scratch = tfl_allocate((uint64_t)threads * TFL_SCRATCH_BYTES);
  session->step = (tfl_step){tfl_orders, tfl_arguments, tfl_kernels, session->words, scratch, TFL_SCRATCH_BYTES};
  session->memory = tfl_allocate(TFL_MEMORY_BYTES);
  session->weights = tfl_allocate(TFL_WEIGHT_BYTES);
  int has_memory = scratch && session->memory && session->weights;
  ${prefix}_status status = has_memory ? tfl_read_weights(session->weights, weights) : ${PREFIX}_NO_MEMORY;
  if (status != ${PREFIX}_OK) {
    ${prefix}_close(session);
    *opened = NULL;
    return status;
  }
  tfl_lay_out(session);
  session->number = TFL_FIRST_STEP;
  session->pool = tfl_pool_open(threads);
  tfl_follow(session->pool, &session->step, TFL_SET_UP, 0);
  return ${PREFIX}_OK;
}

${prefix}_status ${prefix}_run_all(${prefix}_session *session, const void *const *inputs, void *const *outputs) {
  for (int i = 0; tfl_input_words[i] >= 0; i++) tfl_point(session, tfl_input_words[i], inputs[i]);
  for (int i = 0; tfl_output_words[i] >= 0; i++) tfl_point(session, tfl_output_words[i], outputs[i]);
  for (const tfl_copy *copy = tfl_constant_outputs; copy->word >= 0; copy++)
    memcpy(tfl_address(session, copy->word), session->weights + copy->offset, (size_t)copy->bytes);
  tfl_follow(session->pool, &session->step, TFL_RUN, 0);
  if (session->status) return session->status;
  for (const tfl_variable *variable = tfl_variables; variable->input_word >= 0; variable++) {
    int64_t written = session->words[variable->output_word];
    session->words[variable->output_word] = session->words[variable->input_word];
    session->words[variable->input_word] = written;
  }
  session->number++;
  return ${PREFIX}_OK;
}

${prefix}_status ${prefix}_run($parameters) {
  return ${prefix}_run_all(session, (const void *[]){$input_names}, (void *[]){$output_names});
}

const char *${prefix}_explain(${prefix}_status status, char *text, size_t size) {
  static const char *const own[] = {
      "all is well",
      "there is not enough memory",
      "the file of weights cannot be opened",
      "the file of weights is damaged, or belongs to another model",
  };
  const int64_t check = (status >> TFL_DETAIL_BITS) - 1, range = (int64_t)1 << TFL_DETAIL_BITS;
  if (status <= 0 && status >= ${PREFIX}_WRONG_WEIGHTS) snprintf(text, size, "%s", own[-status]);
  else if (check < 0 || check >= TFL_CHECKS) snprintf(text, size, "this is no status of the model's");
  else if (!tfl_checks[check].after) snprintf(text, size, "%s", tfl_checks[check].before);
  else {
    long long value = status % range - range / 2;
    snprintf(text, size, "%s%lld%s", tfl_checks[check].before, value, tfl_checks[check].after);
  }
  return text;
}

void ${prefix}_close(${prefix}_session *session) {
  if (!session) return;
  tfl_pool_close(session->pool);
  free(session->step.scratch);
  free(session->memory);
  free(session->weights);
  free(session);
}
