#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights are little-endian"
#endif

/* Tables of words end in a row that begins with -1. */
typedef struct { int64_t word, offset; } tfl_place;
typedef struct { int64_t word, count_formula, size; uint64_t bits; int is_open; } tfl_border;
/* A variable that the step writes has two copies, which take turns as its input and its output. The first lies at
 * `offset` in the weights. */
typedef struct { int64_t input_word, output_word, offset, bytes; } tfl_variable;
typedef struct { int64_t word, offset, bytes; } tfl_copy;
/* A message is a run of pieces. After a piece's text comes a formula's value, the check's own value, or the end. */
enum { TFL_THEN_END = -1, TFL_THEN_DETAIL = -2 };
typedef struct { const char *text; int then; } tfl_piece;
/* These hold the numbers of formulas, which `evaluate` works out from the dimensions. */
enum { TFL_NOT_NEGATIVE, TFL_ZERO, TFL_NOT_ZERO };
typedef struct { int64_t formula, relation; } tfl_condition;
typedef struct { int64_t word, slot, bytes; } tfl_open_region;
typedef struct { int64_t order, formula; } tfl_open_count;

/* The step for the sizes that meet its conditions. */
typedef struct {
  const tfl_condition *conditions;
  const int64_t *most_sizes;
  int (*would_overflow)(const int64_t *sizes);
  void (*evaluate)(const int64_t *sizes, int64_t *values);
  const int *axes;
  const tfl_kernel *kernels;
  const tfl_order *orders;
  const tfl_open_count *open_counts;
  int64_t order_count, set_up, run, number_word, status_word, checks;
  const int64_t *arguments, *input_words, *output_words, *dimension_words;
  const tfl_place *in_memory, *in_weights;
  const tfl_open_region *open_regions;
  const tfl_border *borders;
  const tfl_variable *variables;
  const tfl_copy *constant_outputs;
  const tfl_piece *pieces;
  const int *first_pieces;
} tfl_variant;

$tables

struct ${prefix}_session {
  tfl_pool *pool;
  const tfl_variant *variant;
  tfl_step step;
  char *memory, *open_memory, *weights;
  int64_t words[TFL_WORDS], number, status;
  tfl_order orders[TFL_ORDERS];
  int64_t sizes[${PREFIX}_DIMENSIONS + 1], most[${PREFIX}_DIMENSIONS + 1];
  int64_t values[TFL_FORMULAS], slot_ends[TFL_OPEN_SLOTS + 1], open_bytes;
  int is_sized;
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

static int tfl_takes(const tfl_variant *variant, const int64_t *sizes, int64_t *values) {
  if (variant->would_overflow(sizes)) return 0;
  variant->evaluate(sizes, values);
  for (const tfl_condition *condition = variant->conditions; condition->formula >= 0; condition++) {
    int64_t value = values[condition->formula];
    if (condition->relation == TFL_NOT_NEGATIVE ? value < 0 : (value == 0) != (condition->relation == TFL_ZERO)) return 0;
  }
  return 1;
}

/* Gives NULL if there is none. Otherwise `values` are those of its formulas. */
static const tfl_variant *tfl_variant_for(const int64_t *sizes, int64_t *values) {
  for (int i = 0; i < ${PREFIX}_DIMENSIONS; i++)
    if (sizes[i] < 0) return NULL;
  for (int i = 0; i < TFL_VARIANTS; i++)
    if (tfl_takes(tfl_variants[i], sizes, values)) return tfl_variants[i];
  return NULL;
}

${prefix}_status ${prefix}_shape(const ${prefix}_tensor *tensor, const int64_t *sizes, int64_t *shape, int64_t *count) {
  int64_t values[TFL_FORMULAS];
  const tfl_variant *variant = tfl_variant_for(sizes, values);
  *count = 1;
  for (int axis = 0; variant && axis < tensor->rank; axis++) *count *= shape[axis] = values[variant->axes[tensor->first_axis + axis]];
  return variant ? ${PREFIX}_OK : ${PREFIX}_WRONG_SIZES;
}

/* Regions of open size take turns in slots, each as large as its largest. Gives the bytes that they all need. */
static int64_t tfl_measure_slots(${prefix}_session *session, const tfl_variant *variant) {
  int64_t *ends = memset(session->slot_ends, 0, sizeof session->slot_ends);
  for (const tfl_open_region *region = variant->open_regions; region->word >= 0; region++)
    if (session->values[region->bytes] > ends[region->slot + 1]) ends[region->slot + 1] = session->values[region->bytes];
  for (int slot = 0; slot < TFL_OPEN_SLOTS; slot++) ends[slot + 1] = ends[slot] + (ends[slot + 1] / 64 + TFL_GAP_LINES) * 64;
  return ends[TFL_OPEN_SLOTS];
}

static void tfl_fill_borders(${prefix}_session *session, int those_of_open_size) {
  for (const tfl_border *border = session->variant->borders; border->word >= 0; border++) {
    if (border->is_open != those_of_open_size) continue;
    char *start = tfl_address(session, border->word);
    const size_t bytes = (size_t)(session->values[border->count_formula] * border->size);
    memcpy(start, &border->bits, (size_t)border->size);
    for (size_t done = (size_t)border->size; done < bytes; done *= 2) memcpy(start + done, start, bytes - done < done ? bytes - done : done);
  }
}

/* Lays the memory out for a variant, and prepares its weights. All variants look for a variable in its first copy. */
static void tfl_switch_to(${prefix}_session *session, const tfl_variant *variant) {
  if (session->variant)
    for (const tfl_variable *variable = session->variant->variables; variable->input_word >= 0; variable++)
      memmove(session->weights + variable->offset, tfl_address(session, variable->input_word), (size_t)variable->bytes);
  session->variant = variant;
  memcpy(session->orders, variant->orders, (size_t)variant->order_count * sizeof(tfl_order));
  session->step.arguments = variant->arguments;
  session->step.kernels = variant->kernels;
  for (const tfl_place *place = variant->in_memory; place->word >= 0; place++)
    tfl_point(session, place->word, session->memory + place->offset);
  for (const tfl_place *place = variant->in_weights; place->word >= 0; place++)
    tfl_point(session, place->word, session->weights + place->offset);
  tfl_point(session, variant->number_word, &session->number);
  tfl_point(session, variant->status_word, &session->status);
  tfl_fill_borders(session, 0);
  tfl_follow(session->pool, &session->step, variant->set_up, 0);
}

/* A smaller input can need more memory than the largest, as when it is padded to a fixed length. */
static ${prefix}_status tfl_grow(${prefix}_session *session, int64_t bytes) {
  for (int i = 0; i < ${PREFIX}_DIMENSIONS; i++)
    if (session->sizes[i] > session->most[i]) return ${PREFIX}_TOO_LARGE;
  char *larger = tfl_allocate((uint64_t)bytes);
  if (!larger) return ${PREFIX}_NO_MEMORY;
  free(session->open_memory);
  session->open_memory = larger;
  session->open_bytes = bytes;
  return ${PREFIX}_OK;
}

static ${prefix}_status tfl_resize(${prefix}_session *session, const int64_t *sizes) {
  for (int i = 0; i < ${PREFIX}_DIMENSIONS; i++) {
    session->is_sized &= session->sizes[i] == sizes[i];
    session->sizes[i] = sizes[i];
  }
  if (session->is_sized) return ${PREFIX}_OK;
  const tfl_variant *variant = tfl_variant_for(sizes, session->values);
  if (!variant) return ${PREFIX}_WRONG_SIZES;
  const int64_t bytes = tfl_measure_slots(session, variant);
  const ${prefix}_status status = bytes > session->open_bytes ? tfl_grow(session, bytes) : ${PREFIX}_OK;
  if (status) return status;
  if (variant != session->variant) tfl_switch_to(session, variant);
  for (int i = 0; i < ${PREFIX}_DIMENSIONS; i++) session->words[variant->dimension_words[i]] = sizes[i];
  for (const tfl_open_region *region = variant->open_regions; region->word >= 0; region++)
    tfl_point(session, region->word, session->open_memory + session->slot_ends[region->slot]);
  for (const tfl_open_count *count = variant->open_counts; count->order >= 0; count++)
    session->orders[count->order].b = session->values[count->formula];
  tfl_fill_borders(session, 1);
  session->is_sized = 1;
  return ${PREFIX}_OK;
}

/* The most that any variant needs at its largest sizes. */
static int64_t tfl_open_bytes(${prefix}_session *session) {
  int64_t most = 0, sizes[${PREFIX}_DIMENSIONS + 1] = {0};
  for (int v = 0; v < TFL_VARIANTS; v++) {
    const tfl_variant *variant = tfl_variants[v];
    for (int i = 0; i < ${PREFIX}_DIMENSIONS; i++)
      sizes[i] = session->most[i] < variant->most_sizes[i] ? session->most[i] : variant->most_sizes[i];
    const int64_t bytes = tfl_takes(variant, sizes, session->values) ? tfl_measure_slots(session, variant) : 0;
    if (bytes > most) most = bytes;
  }
  return most;
}

static ${prefix}_status tfl_set_up(${prefix}_session *session, const char *weights, int threads, const int64_t *most) {
  if (!tfl_variant_for(most, session->values)) return ${PREFIX}_WRONG_SIZES;
  for (int i = 0; i < ${PREFIX}_DIMENSIONS; i++) session->most[i] = most[i];
  char *scratch = tfl_allocate((uint64_t)threads * TFL_SCRATCH_BYTES);
  session->step = (tfl_step){session->orders, NULL, NULL, session->words, scratch, TFL_SCRATCH_BYTES};
  session->open_bytes = tfl_open_bytes(session);
  session->open_memory = tfl_allocate((uint64_t)session->open_bytes);
  session->memory = tfl_allocate(TFL_MEMORY_BYTES);
  session->weights = tfl_allocate(TFL_WEIGHT_BYTES);
  if (!scratch || !session->open_memory || !session->memory || !session->weights) return ${PREFIX}_NO_MEMORY;
  ${prefix}_status status = tfl_read_weights(session->weights, weights);
  if (status) return status;
  session->number = TFL_FIRST_STEP;
  session->pool = tfl_pool_open(threads);
  return tfl_resize(session, most);
}

${prefix}_status ${prefix}_open_all(${prefix}_session **session, const char *weights, int threads, const int64_t *most) {
  *session = calloc(1, sizeof **session);
  ${prefix}_status status = *session ? tfl_set_up(*session, weights, threads > 0 ? threads : TFL_THREADS, most) : ${PREFIX}_NO_MEMORY;
  if (status) {
    ${prefix}_close(*session);
    *session = NULL;
  }
  return status;
}

${prefix}_status ${prefix}_open($open_parameters) {
  return ${prefix}_open_all(session, weights, threads, (const int64_t[]){$most_names});
}

${prefix}_status ${prefix}_run_all(${prefix}_session *session, const int64_t *sizes, const void *const *inputs, void *const *outputs) {
  ${prefix}_status status = tfl_resize(session, sizes);
  if (status) return status;
  const tfl_variant *variant = session->variant;
  for (int i = 0; variant->input_words[i] >= 0; i++) tfl_point(session, variant->input_words[i], inputs[i]);
  for (int i = 0; variant->output_words[i] >= 0; i++) tfl_point(session, variant->output_words[i], outputs[i]);
  for (const tfl_copy *copy = variant->constant_outputs; copy->word >= 0; copy++)
    memcpy(tfl_address(session, copy->word), session->weights + copy->offset, (size_t)copy->bytes);
  tfl_follow(session->pool, &session->step, variant->run, 0);
  if (session->status) return session->status;
  for (const tfl_variable *variable = variant->variables; variable->input_word >= 0; variable++) {
    int64_t written = session->words[variable->output_word];
    session->words[variable->output_word] = session->words[variable->input_word];
    session->words[variable->input_word] = written;
  }
  session->number++;
  return ${PREFIX}_OK;
}

${prefix}_status ${prefix}_run($run_parameters) {
  return ${prefix}_run_all(session, (const int64_t[]){$size_names}, (const void *[]){$input_names}, (void *[]){$output_names});
}

const char *${prefix}_explain(const ${prefix}_session *session, ${prefix}_status status, char *text, size_t size) {
  static const char *const own[] = {
      "all is well",
      "there is not enough memory",
      "the file of weights cannot be opened",
      "the file of weights is damaged, or belongs to another model",
      ("the model was not compiled for these sizes; it needs " TFL_CONDITIONS),
      "these sizes need more memory than the largest that the session was opened for",
  };
  const int64_t check = (status >> TFL_DETAIL_BITS) - 1, range = (int64_t)1 << TFL_DETAIL_BITS;
  if (status <= 0 && status >= ${PREFIX}_TOO_LARGE) snprintf(text, size, "%s", own[-status]);
  else if (!session || check < 0 || check >= session->variant->checks) snprintf(text, size, "this is no status of this session's");
  else {
    const tfl_piece *piece = session->variant->pieces + session->variant->first_pieces[check];
    size_t length = 0;
    for (; piece->then != TFL_THEN_END && length < size; piece++) {
      long long value = piece->then == TFL_THEN_DETAIL ? status % range - range / 2 : session->values[piece->then];
      length += (size_t)snprintf(text + length, size - length, "%s%lld", piece->text, value);
    }
    if (length < size) snprintf(text + length, size - length, "%s", piece->text);
  }
  return text;
}

void ${prefix}_close(${prefix}_session *session) {
  if (!session) return;
  tfl_pool_close(session->pool);
  free(session->step.scratch);
  free(session->memory);
  free(session->open_memory);
  free(session->weights);
  free(session);
}
