/* The program: PROGRAM [--weights FILE] [--threads N] IN.npy... OUT.npy... */
#include <errno.h>
#include <math.h>
#include <stdarg.h>

enum { TFL_MOST_AXES = 64, TFL_MOST_HEADER_BYTES = 10000, TFL_MOST_MESSAGE_BYTES = 4000, TFL_MOST_THREADS = 1024 };

/* A type as numpy's files spell it: f, i, u or b, and its size in bytes. */
typedef struct { char kind; int size; } tfl_type;

typedef struct {
  tfl_type type;
  int rank, is_big_endian, is_fortran;
  int64_t shape[TFL_MOST_AXES];
} tfl_npy;

/* Any number of any type. An integer is its sign and its size. */
typedef struct { int is_float, is_negative; double real; uint64_t size; } tfl_number;

static _Noreturn void tfl_fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
  va_end(values);
  exit(1);
}

static tfl_type tfl_type_of(const ${prefix}_tensor *tensor) { return (tfl_type){tensor->type[0], tensor->element_bytes}; }

static const char *tfl_shape_text(const int64_t *shape, int rank, char *text) {
  char *end = text;
  *end = 0;
  for (int axis = 0; axis < rank; axis++) end += sprintf(end, axis ? ", %lld" : "%lld", (long long)shape[axis]);
  return text;
}

/* What follows `'key':` in a header. */
static const char *tfl_field(const char *header, const char *key, const char *path) {
  const char *found = strstr(header, key);
  if (!found) tfl_fail("%s is damaged: its header has no %s", path, key);
  return found + strlen(key) + strspn(found + strlen(key), ": ");
}

static tfl_npy tfl_read_header(FILE *file, const char *path) {
  unsigned char start[12] = {0};
  static char header[TFL_MOST_HEADER_BYTES + 1];
  if (fread(start, 1, 10, file) != 10 || memcmp(start, "\223NUMPY", 6)) tfl_fail("%s is not a .npy file", path);
  int is_whole = start[6] == 1 || fread(start + 10, 1, 2, file) == 2;
  uint32_t length = start[8] | start[9] << 8 | start[10] << 16 | (uint32_t)start[11] << 24;
  if (!is_whole || length > TFL_MOST_HEADER_BYTES || fread(header, 1, length, file) != length)
    tfl_fail("%s is damaged: its header is cut short or too long", path);
  header[length] = 0;
  tfl_npy npy = {.is_fortran = *tfl_field(header, "'fortran_order'", path) == 'T'};
  char order = 0, size = 0, end = 0;
  sscanf(tfl_field(header, "'descr'", path), "'%c%c%c%c", &order, &npy.type.kind, &size, &end);
  const char *sizes = npy.type.kind == 'f' ? "248" : npy.type.kind == 'b' ? "1" : "1248";
  if (end != '\'' || !strchr("fiub", npy.type.kind) || !strchr(sizes, size)) tfl_fail("%s does not hold real numbers", path);
  npy.type.size = size - '0';
  npy.is_big_endian = order == '>';
  const char *next = tfl_field(header, "'shape'", path);
  for (char *after; next += strspn(next, "(, "), *next != ')'; next = after) {
    long long size_of_axis = strtoll(next, &after, 10);
    if (after == next || size_of_axis < 0 || npy.rank == TFL_MOST_AXES) tfl_fail("%s is damaged: it has no shape", path);
    npy.shape[npy.rank++] = size_of_axis;
  }
  return npy;
}

static tfl_number tfl_decode(const unsigned char *bytes, const tfl_npy *npy) {
  const int size = npy->type.size;
  uint64_t bits = 0;
  for (int i = 0; i < size; i++) bits |= (uint64_t)bytes[npy->is_big_endian ? size - 1 - i : i] << 8 * i;
  if (npy->type.kind == 'f') {
    double real = size == 2 ? from_half_f32((u16)bits) : size == 4 ? from_bits_f32((u32)bits) : from_bits_f64(bits);
    return (tfl_number){.is_float = 1, .real = real};
  }
  int is_negative = npy->type.kind == 'i' && bits >> (8 * size - 1);
  uint64_t magnitude = is_negative ? -bits & UINT64_MAX >> (64 - 8 * size) : bits;
  return (tfl_number){0, is_negative, is_negative ? -(double)magnitude : (double)magnitude, magnitude};
}

/* Gives 0 if more would be lost than a float's precision. */
static int tfl_encode(tfl_number number, tfl_type type, char *into) {
  uint64_t bits;
  if (type.kind == 'f') {
    double real = type.size == 2 ? as_half_f64(number.real) : type.size == 4 ? (float)number.real : number.real;
    if (isinf(real) && !isinf(number.real)) return 0;
    bits = type.size == 2 ? half_bits_f32((float)real) : type.size == 4 ? bits_f32((float)real) : bits_f64(real);
  } else {
    if (number.is_float) {
      if (!(fabs(number.real) < 0x1p64) || number.real != floor(number.real)) return 0;
      number.is_negative = number.real < 0;
      number.size = (uint64_t)fabs(number.real);
    }
    uint64_t highest = type.kind == 'b' ? 1 : UINT64_MAX >> (64 - 8 * type.size + (type.kind == 'i'));
    if (number.is_negative ? type.kind != 'i' || number.size - 1 > highest : number.size > highest) return 0;
    bits = number.is_negative ? -number.size : number.size;
  }
  memcpy(into, &bits, (size_t)type.size);
  return 1;
}

/* Where a file holds the element at `position`, if its first axis varies fastest. */
static size_t tfl_fortran_position(size_t position, const tfl_npy *npy) {
  size_t found = 0;
  for (int axis = npy->rank - 1; axis >= 0; axis--) {
    found = found * (size_t)npy->shape[axis] + position % (size_t)npy->shape[axis];
    position /= (size_t)npy->shape[axis];
  }
  return found;
}

static char *tfl_need(uint64_t bytes) {
  char *memory = tfl_allocate(bytes);
  if (!memory) tfl_fail("there is not enough memory");
  return memory;
}

static _Noreturn void tfl_misfit(const ${prefix}_tensor *tensor, const char *wanted, const char *path, const tfl_npy *npy) {
  char found[TFL_MOST_AXES * 24];
  tfl_fail("%s must have the shape [%s], and %s has [%s]", tensor->name, wanted, path, tfl_shape_text(npy->shape, npy->rank, found));
}

/* Gives the file the tensor's rank, if they differ only in axes of size 1. One open axis may be such an axis. */
static int tfl_fit_rank(tfl_npy *npy, const ${prefix}_tensor *tensor) {
  int64_t sizes[TFL_MOST_AXES];
  int count = 0, slots = 0, open_axes = 0, next = 0;
  for (int axis = 0; axis < npy->rank; axis++)
    if (npy->shape[axis] != 1) sizes[count++] = npy->shape[axis];
  for (int axis = 0; axis < tensor->rank; axis++) slots += tensor->shape[axis] != 1, open_axes += tensor->shape[axis] < 0;
  const int is_open_one = open_axes == 1 && count == slots - 1;
  if (count != slots && !is_open_one) return 0;
  for (int axis = 0; axis < tensor->rank; axis++)
    npy->shape[axis] = tensor->shape[axis] == 1 || (tensor->shape[axis] < 0 && is_open_one) ? 1 : sizes[next++];
  npy->rank = tensor->rank;
  return 1;
}

static FILE *tfl_open_input(const char *path, const ${prefix}_tensor *tensor, tfl_npy *npy, int64_t *sizes) {
  FILE *file = fopen(path, "rb");
  if (!file) tfl_fail("cannot read %s: %s", path, strerror(errno));
  *npy = tfl_read_header(file, path);
  if (npy->rank != tensor->rank && !tfl_fit_rank(npy, tensor)) tfl_misfit(tensor, tensor->shape_text, path, npy);
  for (int axis = 0; axis < npy->rank; axis++) {
    const int64_t dimension = -1 - tensor->shape[axis];
    if (dimension >= 0 && dimension < ${PREFIX}_DIMENSIONS && !sizes[dimension]) sizes[dimension] = npy->shape[axis];
  }
  return file;
}

/* Gives the number of elements. */
static size_t tfl_need_shape(const ${prefix}_tensor *tensor, const int64_t *sizes, int64_t *shape) {
  int64_t count;
  char text[TFL_MOST_MESSAGE_BYTES];
  ${prefix}_status status = ${prefix}_shape(tensor, sizes, shape, &count);
  if (status) tfl_fail("%s", ${prefix}_explain(NULL, status, text, sizeof text));
  return (size_t)count;
}

static void *tfl_read_input(FILE *file, const tfl_npy npy, const char *path, const ${prefix}_tensor *tensor, const int64_t *sizes) {
  int64_t shape[TFL_MOST_AXES];
  char wanted[TFL_MOST_AXES * 24];
  const size_t count = tfl_need_shape(tensor, sizes, shape), size = (size_t)npy.type.size;
  if (memcmp(npy.shape, shape, (size_t)npy.rank * sizeof(int64_t))) tfl_misfit(tensor, tfl_shape_text(shape, npy.rank, wanted), path, &npy);
  const tfl_type type = tfl_type_of(tensor);
  char *stored = tfl_need((uint64_t)count * size), *values = tfl_need((uint64_t)count * (uint64_t)type.size);
  if (fread(stored, size, count, file) != count) tfl_fail("%s is cut short", path);
  fclose(file);
  for (size_t i = 0; i < count; i++) {
    tfl_number number = tfl_decode((unsigned char *)stored + size * (npy.is_fortran ? tfl_fortran_position(i, &npy) : i), &npy);
    if (!tfl_encode(number, type, values + i * (size_t)type.size))
      tfl_fail("%s must be %s, which cannot hold the %.17g in %s", tensor->name, tensor->type, number.real, path);
  }
  free(stored);
  return values;
}

static void tfl_write_output(const char *path, const ${prefix}_tensor *tensor, const int64_t *sizes, const void *values) {
  int64_t axes[TFL_MOST_AXES];
  const size_t bytes = tfl_need_shape(tensor, sizes, axes) * (size_t)tensor->element_bytes;
  char shape[TFL_MOST_AXES * 24], header[sizeof shape + 200];
  const tfl_type type = tfl_type_of(tensor);
  int length = sprintf(header, "\223NUMPY\1___{'descr': '%c%c%d', 'fortran_order': False, 'shape': (%s%s), }",
                       type.size == 1 ? '|' : '<', type.kind, type.size,
                       tfl_shape_text(axes, tensor->rank, shape), tensor->rank == 1 ? "," : "");
  while (length % 64 != 63) header[length++] = ' ';
  header[length++] = '\n';
  header[7] = 0, header[8] = (char)((length - 10) % 256), header[9] = (char)((length - 10) / 256);
  FILE *file = fopen(path, "wb");
  if (!file || !fwrite(header, (size_t)length, 1, file) || fwrite(values, 1, bytes, file) != bytes || fclose(file))
    tfl_fail("cannot write %s: %s", path, strerror(errno));
}

static int tfl_usage(FILE *to, const char *program) {
  fprintf(to, "usage: %s [--weights FILE] [--threads N] IN.npy... OUT.npy...\nwith one file for each of these:\n", program);
  for (int i = 0; i < ${PREFIX}_INPUTS + ${PREFIX}_OUTPUTS; i++) {
    const ${prefix}_tensor *tensor = i < ${PREFIX}_INPUTS ? ${prefix}_inputs + i : ${prefix}_outputs + (i - ${PREFIX}_INPUTS);
    fprintf(to, "  %s %s: %s [%s]\n", i < ${PREFIX}_INPUTS ? "input " : "output", tensor->name, tensor->type, tensor->shape_text);
  }
  return to == stderr ? 2 : 0;
}

/* Without --weights, the file is looked for beside the program, and then in the working directory. */
static ${prefix}_session *tfl_open_for(const char *program, const char *weights, int threads, const int64_t *sizes) {
  char beside[4096], text[200];
  const char *slash = strrchr(program, '/');
  snprintf(beside, sizeof beside, "%.*s%s", slash ? (int)(slash + 1 - program) : 0, program, ${PREFIX}_WEIGHTS);
  ${prefix}_session *session;
  const char *path = weights ? weights : beside;
  ${prefix}_status status = ${prefix}_open_all(&session, path, threads, sizes);
  if (status == ${PREFIX}_NO_WEIGHTS && !weights) status = ${prefix}_open_all(&session, path = ${PREFIX}_WEIGHTS, threads, sizes);
  if (status == ${PREFIX}_NO_MEMORY) tfl_fail("there is not enough memory");
  if (status) tfl_fail("%s: %s", path, ${prefix}_explain(NULL, status, text, sizeof text));
  return session;
}

int main(int count, char **words) {
  const char *program = words[0], *weights = NULL;
  long threads = 0;
  for (count--, words++; count > 0 && words[0][0] == '-'; count -= 2, words += 2) {
    char *end = NULL;
    if (!strcmp(words[0], "--help") || !strcmp(words[0], "-h")) return tfl_usage(stdout, program);
    if (count > 1 && !strcmp(words[0], "--weights")) weights = words[1];
    else if (count > 1 && !strcmp(words[0], "--threads")) threads = strtol(words[1], &end, 10);
    else return tfl_usage(stderr, program);
    if (end && (*end || threads < 1 || threads > TFL_MOST_THREADS)) return tfl_usage(stderr, program);
  }
  if (count != ${PREFIX}_INPUTS + ${PREFIX}_OUTPUTS) return tfl_usage(stderr, program);
  static void *inputs[${PREFIX}_INPUTS + 1], *outputs[${PREFIX}_OUTPUTS + 1];
  static FILE *files[${PREFIX}_INPUTS + 1];
  static tfl_npy headers[${PREFIX}_INPUTS + 1];
  int64_t sizes[${PREFIX}_DIMENSIONS + 1] = {0}, shape[TFL_MOST_AXES];
  for (int i = 0; i < ${PREFIX}_INPUTS; i++) files[i] = tfl_open_input(words[i], ${prefix}_inputs + i, headers + i, sizes);
  for (int i = 0; i < ${PREFIX}_INPUTS; i++) inputs[i] = tfl_read_input(files[i], headers[i], words[i], ${prefix}_inputs + i, sizes);
  for (int i = 0; i < ${PREFIX}_OUTPUTS; i++)
    outputs[i] = tfl_need((uint64_t)tfl_need_shape(${prefix}_outputs + i, sizes, shape) * (uint64_t)${prefix}_outputs[i].element_bytes);
  ${prefix}_session *session = tfl_open_for(program, weights, (int)threads, sizes);
  ${prefix}_status status = ${prefix}_run_all(session, sizes, (const void *const *)inputs, outputs);
  char text[TFL_MOST_MESSAGE_BYTES];
  ${prefix}_explain(session, status, text, sizeof text);
  ${prefix}_close(session);
  if (status) tfl_fail("%s", text);
  for (int i = 0; i < ${PREFIX}_OUTPUTS; i++) tfl_write_output(words[${PREFIX}_INPUTS + i], ${prefix}_outputs + i, sizes, outputs[i]);
  return 0;
}
