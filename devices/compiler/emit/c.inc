// The functions that are particular to plain C. library.py explains the templates. They include no header, since
// reading immintrin.h takes longer than compiling a kernel. Each use of a processor's own instruction has a portable
// form beside it.

// always
/* The kernels round by adding and subtracting, and test for NaN, both of which fast math removes. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    defined(__NO_SIGNED_ZEROS__) || (defined(__GCC_IEC_559) && !__GCC_IEC_559 && __GNUC__ < 12 && !defined(__SOFTFP__))
#error "this file needs IEEE arithmetic: build it without -ffast-math, -Ofast, -ffinite-math-only and -funsafe-math-optimizations"
#endif
#ifdef __clang__
#if __clang_major__ >= 13
/* clang has no macro for the parts of fast math. Where it knows float_control, it refuses `except` under them. */
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(except, on, push) /* Build this file without -funsafe-math-optimizations and its parts. */
#pragma float_control(pop)
#pragma float_control(precise, on)
#pragma clang fp reassociate(off)
void tfl_needs_nan(void); /* Defined nowhere: the call is left only under -fno-honor-nans. */
__attribute__((used)) static void tfl_check_math(float x) {
  if (__builtin_constant_p(x != x)) tfl_needs_nan();
}
#endif
#pragma STDC FP_CONTRACT ON
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#define VECTORS_OF(bits) __attribute__((noinline, min_vector_width(bits)))
#else
/* Or gcc fuses a product with a later sum in one kernel and not in another, and equal values no longer compare equal. */
/* gcc disables a lone -fassociative-math, and defines no macro for it, but this pragma would bring it back. */
#pragma GCC optimize("fp-contract=off", "no-associative-math")
#define VECTORS_OF(bits) __attribute__((noinline))
#endif
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define INLINE static inline __attribute__((always_inline, unused))
#define PREFETCH(pointer, index, locality) __builtin_prefetch((const void *)((__UINTPTR_TYPE__)pointer + (index) * sizeof *pointer), 0, locality)
#define LIBM(name, suffix) __builtin_##name##suffix
#ifndef INFINITY
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif

// splat for floats, signed, unsigned scalars
#define splat_$T(x) (($T)(x))

// splat for floats, signed, unsigned vectors
INLINE $T splat_$T($SCALAR x) { return ($T){$EACH(x)}; }

// select for floats, signed, unsigned scalars
INLINE $T select_$T($MASK mask, $T a, $T b) { return mask ? a : b; }

// select for floats, signed, unsigned vectors
INLINE $T select_$T($MASK mask, $T a, $T b) { return ($T)((mask & ($MASK)a) | (~mask & ($MASK)b)); }

// to for floats, signed, unsigned, narrow vectors
#define to_$T(x) __builtin_convertvector(x, $T)

// bits for floats
INLINE $BITS bits_$T($T x) { return ((union { $T value; $BITS bits; }){.value = x}).bits; }

// from_bits for floats
INLINE $T from_bits_$T($BITS x) { return ((union { $T value; $BITS bits; }){.bits = x}).value; }

// fma for floats scalars
INLINE $T fma_$T($T a, $T b, $T c) {
#if defined(__FP_FAST_FMA) && !defined(__clang__)
  return __builtin_fma$F(a, b, c);
#else
  return a * b + c;
#endif
}

// fma for floats vectors
INLINE $T fma_$T($T a, $T b, $T c) {
#if defined(__clang__)
  return a * b + c;
#elif defined(__AVX512F__) && $BYTES == 64
  return __builtin_ia32_vfmaddp$P512_mask(a, b, c, -1, 4);
#elif defined(__FMA__) && $BYTES == 32
  return __builtin_ia32_vfmaddp$P256(a, b, c);
#elif defined(__FMA__) && $BYTES == 16
  return __builtin_ia32_vfmaddp$P(a, b, c);
#elif defined(__aarch64__) && $BYTES <= 16
  __asm__("fmla %0.$N$P, %1.$N$P, %2.$N$P" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  for (int i = 0; i < $N; i++) c[i] = fma_$SCALAR(a[i], b[i], c[i]);
  return c;
#endif
}

// dot4 for i32
INLINE $T dot4_$T($T a, $T b, $T c) {
  // Adds the products of four unsigned bytes of `a` and four signed ones of `b`.
#if (defined(__AVX512VNNI__) && defined(__AVX512VL__) && $BYTES >= 16)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__) && ($BYTES == 32 || $BYTES == 16)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
#elif (defined(__AVX512BW__) && $BYTES == 64) || (defined(__AVX2__) && ($BYTES == 32 || $BYTES == 16))
  // Even bytes and then odd ones, as 16 bits each. vpmaddubsw would take them at once, but it saturates.
  typedef short halves __attribute__((vector_size($BYTES)));
  typedef unsigned short bits __attribute__((vector_size($BYTES)));
  $T even, odd;
  __asm__("vpmaddwd %2, %1, %0" : "=v"(even) : "v"((bits)a & 255), "v"((halves)((bits)b << 8) >> 8));
  __asm__("vpmaddwd %2, %1, %0" : "=v"(odd) : "v"((bits)a >> 8), "v"((halves)b >> 8));
  c = to_$T(to_$BITS(c) + to_$BITS(even + odd));
#elif defined(__ARM_FEATURE_DOTPROD) && $BYTES == 16
  // sdot takes both as signed. So 128 is taken from each byte of `a`, and subtracted again as -128.
  const $T tops = splat_$T(-0x7f7f7f80);
  $T back = splat_$T(0);
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(c) : "w"(a ^ tops), "w"(b));
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(back) : "w"(tops), "w"(b));
  c = to_$T(to_$BITS(c) - to_$BITS(back));
#else
  for (int shift = 0; shift < 32; shift += 8)
    c = to_$T(to_$BITS(c) + to_$BITS((a >> shift & 255) * (to_$T(to_$BITS(b) << (24 - shift)) >> 24)));
#endif
  return c;
}

// pair for f32 scalars
INLINE $T pair_$T($T a, $T b) { return from_bits_$T(bfloat_bits_$T(a) | (u32)bfloat_bits_$T(b) << 16); }

// pair for f32 vectors
INLINE $T pair_$T($T a, $T b) {
  // Both are rounded to bfloat16, with `a` in the lower half of each lane.
  typedef u16 halves __attribute__((vector_size($BYTES)));
  halves both;
#if defined(__AVX512BF16__) && defined(__AVX512VL__) && $BYTES >= 16
  __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(a), "v"(b));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && $BYTES == 16
  __asm__("bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(both) : "w"(a), "w"(b));
#else
  const u16$X sides[2] = {bfloat_bits_$T(a), bfloat_bits_$T(b)};
  __builtin_memcpy(&both, sides, $BYTES);
#endif
#ifdef __clang__
  return ($T)__builtin_shufflevector(both, both, $EACH(@, @ + $N));
#else
  return ($T)__builtin_shuffle(both, (halves){$EACH(@, @ + $N)});
#endif
}

// dot2 for f32
INLINE $T dot2_$T($T a, $T b, $T c) {
  // Adds the two products of the `pair`s in each lane.
#if defined(__AVX512BF16__) && defined(__AVX512VL__) && $BYTES >= 16
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && $BYTES == 16
  __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(c) : "w"(a), "w"(b));
#else
  c = fma_$T(from_bits_$T(bits_$T(a) & 0xffff0000u), from_bits_$T(bits_$T(b) & 0xffff0000u), c);
  c = fma_$T(from_bits_$T(bits_$T(a) << 16), from_bits_$T(bits_$T(b) << 16), c);
#endif
  return c;
}

// has_vnni for i32 vectors
#if (defined(__AVX512VNNI__) && defined(__AVX512VL__)) || (defined(__AVXVNNI__) && $BYTES <= 32)
#define has_vnni_$T() 1
#else
#define has_vnni_$T() 0
#endif

// sums_halves for i32 vectors
// Without VNNI, AVX2 is quickest if it sums a group's products with 4-bit weights in the two halves of each lane.
#if defined(__AVX2__) && $BYTES <= 32
#define sums_halves_$T() (!has_vnni_$T())
#else
#define sums_halves_$T() 0
#endif

// weight_bytes for i32 vectors
INLINE $T weight_bytes_$T($T codes) {
  // x86 takes one side as unsigned. So 128 is added to each weight, and a group's sum starts that much lower.
  return has_vnni_$T() ? codes ^ -0x7f7f7f80 : codes;
}

// weight_nibbles for i32 vectors
INLINE $T weight_nibbles_$T($T codes) {
  return sums_halves_$T() ? to_$T(to_$BITS(codes ^ -0x7f7f7f80) >> 4) : weight_bytes_$T(codes);
}

// begin_bytes for i32 vectors
#define begin_bytes_$T(start) (start)

// end_bytes for i32 vectors
#define end_bytes_$T(total, start) (total)

// begin_nibbles for i32 vectors
#define begin_nibbles_$T(start) (sums_halves_$T() ? splat_$T(0) : (start))

// add_nibbles for i32 vectors
INLINE $T add_nibbles_$T($T weights, $T activations, $T total) {
#if sums_halves_$T()
  $T sums;
  __asm__("vpmaddubsw %3, %2, %0; vpaddw %0, %1, %1" : "=&x"(sums), "+x"(total) : "x"(weights), "x"(activations));
  return total;
#else
  return add_bytes_$T(weights, activations, total);
#endif
}

// end_nibbles for i32 vectors
INLINE $T end_nibbles_$T($T total, $T start) {
#if sums_halves_$T()
  __asm__("vpmaddwd %1, %0, %0" : "+x"(total) : "xm"(splat_$T(0x100010)));
  total += start;
#endif
  return total;
}

// add_bytes for i32 vectors
INLINE $T add_bytes_$T($T weights, $T activations, $T total) {
  // Adds the products of four `weight_bytes` and four signed bytes, none of which is -128.
#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(activations));
#elif defined(__AVXVNNI__) && $BYTES <= 32
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(weights), "x"(activations));
#elif defined(__AVX2__) && $BYTES <= 32
  // The weights' signs move to the activations. Two products then stay below where vpmaddubsw saturates.
  $T sizes, sums;
  __asm__("vpabsb %1, %0" : "=x"(sizes) : "x"(weights));
  __asm__("vpsignb %3, %2, %0; vpmaddubsw %0, %4, %0; vpmaddwd %5, %0, %0; vpaddd %0, %1, %1"
          : "=&x"(sums), "+x"(total) : "x"(activations), "x"(weights), "x"(sizes), "x"(splat_$T(0x10001)));
#elif defined(__ARM_FEATURE_DOTPROD) && $BYTES == 16
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(weights), "w"(activations));
#else
  for (int shift = 0; shift < 32; shift += 8)
    total += (to_$T(to_$BITS(weights) << shift) >> 24) * (to_$T(to_$BITS(activations) << shift) >> 24);
#endif
  return total;
}

// larger for i32 vectors
INLINE $T larger_$T($T a, $T b) {
#if (defined(__AVX512F__) && $BYTES == 64) || (defined(__AVX2__) && $BYTES <= 32)
  __asm__("vpmaxsd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
#else
  return select_$T(a < b, b, a);
#endif
}

// low_bytes for i32 vectors
INLINE i8$X low_bytes_$T($T x) {
#if defined(__AVX512F__) && $BYTES == 64
  i8$X bytes;
  __asm__("vpmovdb %1, %0" : "=v"(bytes) : "v"(x));
  return bytes;
#else
  return to_i8$X(to_i16$X(x));
#endif
}

// round_groups for f32 vectors
INLINE void round_groups_$T(i32 *records, const f32 *values, i64 count, const int for_nibbles, const int in_halves) {
  // Writes the records of loops/byte_products.py, as many at a time as a vector has lanes.
  enum { GROUP = 32, RECORD = 12, EACH = GROUP / $N };
  // A whole number that is added to this one appears in its lowest bits.
  const f32 whole = 0x1.8p23f;
  const i32 whole_bits = 0x4b400000;
  for (; count > 0; count -= $N, values += $N * GROUP, records += $N * RECORD) {
    const int groups = count < $N ? count : $N;
    $MASK parts[$N];
    for (int g = 0; g < $N; g++) {
      // Compared by their bits, a NaN is the largest size. So it, or an infinity, reaches the product as a NaN.
      $MASK largest = splat_$MASK(0x10000000);
      #pragma GCC unroll 8
      for (int i = 0; i < EACH; i++)
        largest = larger_$MASK(largest, to_$MASK(bits_$T(abs_$T(*(const loose_$T *)(values + g * GROUP + i * $N)))));
      parts[g] = largest;
    }
    #pragma GCC unroll 16
    for (int i = 0; i < $N - 1; i++) {
      const $MASK a = parts[2 * i % $N], b = parts[(2 * i + 1) % $N];
      parts[i] = larger_$MASK(even_$MASK(a, b), odd_$MASK(a, b));
    }
    // Without its last two bits, a scale times `whole` is exact.
    const $T scales = from_bits_$T(bits_$T(from_bits_$T(to_$BITS(parts[$N - 2])) * (1.0f / 127)) & ~3u);
    const $T inverses = 1.0f / scales, biases = scales * -whole;
    for (int g = 0; g < groups; g++) {
      $MASK codes[EACH], sum = splat_$MASK(0);
      #pragma GCC unroll 8
      for (int i = 0; i < EACH; i++) {
        const $T steps = fma_$T(*(const loose_$T *)(values + g * GROUP + i * $N), splat_$T(inverses[g]), splat_$T(whole));
        codes[i] = to_$MASK(bits_$T(steps));
        // The sum of the group's second half is kept in the upper 16 bits.
        sum = to_$MASK(to_$BITS(sum) + (bits_$T(steps) << (in_halves && i >= EACH / 2 ? 16 : 0)));
      }
      #pragma GCC unroll 8
      for (int i = 0; i < EACH; i++) {
        const $MASK a = codes[2 * i % EACH], b = codes[(2 * i + 1) % EACH];
        const $MASK next = !for_nibbles ? codes[i] : i < EACH / 2 ? even_$MASK(a, b) : odd_$MASK(a, b);
        const i8$X bytes = low_bytes_$MASK(next);
        __builtin_memcpy((char *)(records + g * RECORD) + i * $N, &bytes, $N);
      }
      parts[g] = sum;
    }
    #pragma GCC unroll 16
    for (int i = 0; i < $N - 1; i++) {
      const $MASK a = parts[2 * i % $N], b = parts[(2 * i + 1) % $N];
      parts[i] = to_$MASK(to_$BITS(even_$MASK(a, b)) + to_$BITS(odd_$MASK(a, b)));
    }
    const $BITS both = to_$BITS(parts[$N - 2]) - (u32)whole_bits * (in_halves ? GROUP / 2 : GROUP);
    const $MASK sums = to_$MASK(both << 16) >> 16, later_sums = to_$MASK(both - to_$BITS(sums)) >> 16;
    const u32 offset = has_vnni_$MASK() || (for_nibbles && sums_halves_$MASK()) ? 128 : 0;
    const $MASK starts = to_$MASK((u32)whole_bits - to_$BITS(sums) * offset);
    const $MASK totals = to_$MASK(in_halves ? (u32)whole_bits - to_$BITS(later_sums) * offset : bits_$T(to_$T(sums) * scales));
    const $MASK scale_bits = to_$MASK(bits_$T(scales)), bias_bits = to_$MASK(bits_$T(biases));
    for (int g = 0; g < groups; g++) {
      i32 *last = records + g * RECORD + GROUP / 4;
      last[0] = starts[g], last[1] = scale_bits[g], last[2] = bias_bits[g], last[3] = totals[g];
    }
  }
}

// any for signed vectors
INLINE int any_$T($T mask) { return any_$HALVED(low_$T(mask) | high_$T(mask)); }

// low for floats, signed, unsigned vectors
INLINE $HALVED low_$T($T x) { return ((union { $T whole; $HALVED halves[2]; }){x}).halves[0]; }

// high for floats, signed, unsigned vectors
INLINE $HALVED high_$T($T x) { return ((union { $T whole; $HALVED halves[2]; }){x}).halves[1]; }

// even for floats, signed vectors
INLINE $T even_$T($T a, $T b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, $EACH(2 * @));
#else
  return __builtin_shuffle(a, b, ($MASK){$EACH(2 * @)});
#endif
}

// odd for floats, signed vectors
INLINE $T odd_$T($T a, $T b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, $EACH(2 * @ + 1));
#else
  return __builtin_shuffle(a, b, ($MASK){$EACH(2 * @ + 1)});
#endif
}

// sqrt for floats scalars
#define sqrt_$T(x) __builtin_sqrt$F(x)

// sqrt for floats vectors
INLINE $T sqrt_$T($T x) {
#if (defined(__AVX512F__) && $BYTES == 64) || (defined(__AVX__) && ($BYTES == 32 || $BYTES == 16))
  __asm__("vsqrtp$P %0, %0" : "+v"(x));
#elif defined(__SSE2__) && $BYTES == 16
  __asm__("sqrtp$P %0, %0" : "+x"(x));
#elif defined(__aarch64__) && $BYTES <= 16
  __asm__("fsqrt %0.$N$P, %0.$N$P" : "+w"(x));
#else
  for (int i = 0; i < $N; i++) x[i] = __builtin_sqrt$F(x[i]);
#endif
  return x;
}

// first_maximum for floats vectors
INLINE $T first_maximum_$T($T a, $T b) {
#if !defined(__clang__) && ((defined(__AVX512F__) && $BYTES == 64) || (defined(__AVX__) && ($BYTES == 32 || $BYTES == 16)))
  __asm__("vmaxp$P %1, %2, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
#else
  return select_$T(a < b, b, a);
#endif
}

// abs for floats
INLINE $T abs_$T($T x) { return from_bits_$T(bits_$T(x) << 1 >> 1); }

// copysign for floats
INLINE $T copysign_$T($T size, $T sign) {
  return from_bits_$T((bits_$T(size) << 1 >> 1) | (bits_$T(sign) >> ($WIDTH - 1) << ($WIDTH - 1)));
}

// round for floats
INLINE $T round_$T($T x) {
  // From `whole` on, floats have no fraction. So adding it rounds, with ties to even.
  const $SCALAR whole = $WIDTH == 32 ? 0x1p23f : 0x1p52f;
  return select_$T(abs_$T(x) < whole, copysign_$T(abs_$T(x) + whole - whole, x), x);
}

// floor for floats
INLINE $T floor_$T($T x) {
  $T nearest = round_$T(x);
  return select_$T(nearest > x, nearest - 1.0f, nearest);
}

// ceil for floats
INLINE $T ceil_$T($T x) { return -floor_$T(-x); }

// fmod for floats scalars
#define fmod_$T(x, y) __builtin_fmod$F(x, y)

// from_half for f32
INLINE $T from_half_$T(u16$X half) {
#if (defined(__AVX512F__) && $N == 16) || (defined(__F16C__) && $N == 8)
  $T value;
  __asm__("vcvtph2ps %1, %0" : "=x"(value) : "x"(half));
  return value;
#else
  return widen_half_$T(half);
#endif
}
