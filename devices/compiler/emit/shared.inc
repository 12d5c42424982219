// The functions that all dialects share. library.py explains the templates.
//
// No lane's result may depend on another lane, and the vector functions of OpenCL drivers break that rule. So the
// functions that models lean on are written out here, and the others call the scalar function for each lane.

// to for floats, signed, unsigned, narrow scalars
#define to_$T(x) (($T)(x))

// any for signed scalars
#define any_$T(mask) ((mask) != 0)

// exp, expm1, log, log1p, sin, cos, far_sin, far_cos, tan, asin, acos, atan, sinh, cosh, tanh, erf for floats
static $T $NAME_$T($T x) {
  // Templates further down replace several of these in float32.
  union { $T whole; $SCALAR lane[$N]; } a = {x};
  for (int i = 0; i < $N; i++) a.lane[i] = LIBM($STEM, $F)(a.lane[i]);
  return a.whole;
}

// pow, atan2 for floats
static $T $NAME_$T($T x, $T y) {
  union { $T whole; $SCALAR lane[$N]; } a = {x}, b = {y};
  for (int i = 0; i < $N; i++) a.lane[i] = LIBM($NAME, $F)(a.lane[i], b.lane[i]);
  return a.whole;
}

// floormod for floats
static $T floormod_$T($T x, $T y) {
  union { $T whole; $SCALAR lane[$N]; } a = {x}, b = {y};
  for (int i = 0; i < $N; i++) {
    // The result has the divisor's sign, even if it is zero.
    $SCALAR divisor = b.lane[i], rest = fmod_$SCALAR(a.lane[i], divisor);
    a.lane[i] = rest == 0 ? LIBM(copysign, $F)(rest, divisor) : (rest < 0) != (divisor < 0) ? rest + divisor : rest;
  }
  return a.whole;
}

// exp for f32
INLINE $T exp_$T($T x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits, from where it joins the exponent.
  $T shifted = fma_$T(x, splat_$T(1.44269504f), splat_$T(12582912.0f)), n = shifted - 12582912.0f;
  $T r = fma_$T(n, splat_$T(2.12194440e-4f), fma_$T(n, splat_$T(-0.693359375f), x));
  $T p = $POLYNOMIAL(r, 1.39336411e-3f, 8.36314808e-3f, 4.16664653e-2f, 1.66665759e-1f, 0.5f);
  p = from_bits_$T(bits_$T(fma_$T(p, r * r, r) + 1.0f) + (bits_$T(shifted) << 23));
  // Results too small for a normal float are 0: a processor takes many times longer over the others.
  return select_$T(x < -87.3365f, splat_$T(0), select_$T(x <= 88.72283f, p, x * INFINITY));
}

// expm1 for f32
INLINE $T expm1_$T($T x) {
  // Near 0 the subtraction cancels, so the series takes over.
  $T series = $POLYNOMIAL(x, 2.75573192e-6f, 2.48015873e-5f, 1.98412698e-4f, 1.38888889e-3f, 8.33333333e-3f, 4.16666667e-2f, 1.66666667e-1f, 0.5f, 1.0f);
  return select_$T(abs_$T(x) < 0.6f, x * series, exp_$T(x) - 1.0f);
}

// log for f32
INLINE $T log_$T($T x) {
  // x = 2^n (1 + f), where 1 + f lies between the roots of 1/2 and 2. Then log(1 + f) = 2 atanh(s), with s below.
  $MASK is_subnormal = x < 0x1p-126f;
  $BITS bits = bits_$T(select_$T(is_subnormal, x * 0x1p23f, x)) - 0x3f3504f3u;
  $T n = to_$T(to_$MASK(bits) >> 23) - select_$T(is_subnormal, splat_$T(23), splat_$T(0));
  $T f = from_bits_$T((bits & 0x7fffffu) + 0x3f3504f3u) - 1.0f, s = f / (2.0f + f), z = s * s;
  $T series = z * $POLYNOMIAL(z, 0.222222222f, 0.285714286f, 0.4f, 0.666666667f);
  $T result = fma_$T(n, splat_$T(0.693359375f), fma_$T(n, splat_$T(-2.12194440e-4f), fma_$T(s, series - f, f)));
  $T special = select_$T(x == 0.0f, splat_$T(-INFINITY), select_$T(x < 0.0f, splat_$T(NAN), x));
  return select_$T((x > 0.0f) & (x < INFINITY), result, special);
}

// log1p for f32
INLINE $T log1p_$T($T x) {
  // What the sum rounds away is put back through the logarithm's slope.
  $T sum = 1.0f + x, lost = x - (sum - 1.0f);
  $T result = log_$T(sum) + select_$T((sum > 0.0f) & (sum < INFINITY), lost / sum, splat_$T(0));
  return select_$T(x == 0.0f, x, result);
}

// turned_sine for f32
INLINE $T turned_sine_$T($T x, u32 quarters) {
  // sin(x + quarters * pi / 2). pi / 2 is in four parts, three of 12 bits. Up to 6000, n has no more than
  // 12 bits either, so that their products are exact.
  $T shifted = fma_$T(x, splat_$T(0.636619772f), splat_$T(12582912.0f)), n = shifted - 12582912.0f;
  $T r = fma_$T(n, splat_$T(0x1.2aep-18f), fma_$T(n, splat_$T(-0x1.922p0f), x));
  r = fma_$T(n, splat_$T(-0x1.184698p-44f), fma_$T(n, splat_$T(0x1.deap-31f), r));
  $T z = r * r, odd = $POLYNOMIAL(z, 2.75573192e-6f, -1.98412698e-4f, 8.33333333e-3f, -1.66666667e-1f);
  $T cosine = $POLYNOMIAL(z, -2.75573192e-7f, 2.48015873e-5f, -1.38888889e-3f, 4.16666667e-2f, -0.5f, 1.0f);
  $BITS quarter = bits_$T(shifted) + quarters;
  $T size = select_$T((quarter & 1u) == 0u, fma_$T(r * z, odd, r), cosine);
  return from_bits_$T(bits_$T(size) ^ ((quarter & 2u) << 30));
}

// sin for f32
INLINE $T sin_$T($T x) {
  $MASK is_far = abs_$T(x) > 6000.0f;
  $T result = select_$T(x == 0.0f, x, turned_sine_$T(x, 0));
  return any_$MASK(is_far) ? select_$T(is_far, far_sin_$T(x), result) : result;
}

// cos for f32
INLINE $T cos_$T($T x) {
  $MASK is_far = abs_$T(x) > 6000.0f;
  $T result = turned_sine_$T(x, 1);
  return any_$MASK(is_far) ? select_$T(is_far, far_cos_$T(x), result) : result;
}

// first_maximum for floats
INLINE $T first_maximum_$T($T a, $T b) {
  // It gives `a` if either is NaN.
  return select_$T(a < b, b, a);
}

// first_minimum for floats
INLINE $T first_minimum_$T($T a, $T b) { return select_$T(a > b, b, a); }

// maximum, minimum for floats vectors
INLINE $T $NAME_$T($T a, $T b) {
  // A true comparison has all bits set, which is a NaN. In a reduction this does not lengthen the chain through `a`.
  return from_bits_$T(bits_$T(first_$NAME_$T(a, b)) | to_$BITS(b != b));
}

// sigmoid for floats
INLINE $T sigmoid_$T($T x) { return 1.0f / (1.0f + exp_$T(-x)); }

// rsqrt for floats
INLINE $T rsqrt_$T($T x) { return 1.0f / sqrt_$T(x); }

// tanh for f32
INLINE $T tanh_$T($T x) {
  // Near 0 the formula cancels, so the series takes over.
  $T s = x * x, series = $POLYNOMIAL(s, -8.86323553e-3f, 2.18694885e-2f, -5.39682540e-2f, 1.33333333e-1f, -3.33333333e-1f, 1.0f);
  return select_$T(s < 0.16f, x * series, 1.0f - 2.0f / (exp_$T(x + x) + 1.0f));
}

// erf for f32
INLINE $T erf_$T($T x) {
  // Fitted polynomials: for erf(x) / x up to 1, and beyond it for (1 - erf(x)) ^ (-1/8), which keeps GELU's tail precise.
  $T s = x * x, t = abs_$T(x) - 1.0f;
  t = select_$T(t > 3.0f, splat_$T(3), t);
  $T inner = $POLYNOMIAL(s, -0.0005660072f, 0.0049247704f, -0.026717693f, 0.11280411f, -0.37612355f, 1.1283791f);
  $T root = $POLYNOMIAL(t, 0.00014882025f, -0.0003062516f, 0.0016899736f, 0.0030783406f, 0.015917754f, 0.05775078f, 0.20137954f, 0.41567346f, 1.2601122f);
  root *= root;
  root *= root;
  $T outer = from_bits_$T(bits_$T(1.0f - 1.0f / (root * root)) | (bits_$T(x) & 0x80000000u));
  return select_$T(s < 1.0f, x * inner, outer);
}

// half_bits for f32
INLINE u16$X half_bits_$T($T x) {
  // OpenCL's own conversions need a variable's address, which PoCL 3 gets wrong in a kernel with barriers.
  i32$X size = to_i32$X(bits_$T(x) & 0x7fffffffu), sign = to_i32$X(bits_$T(x) >> 31 << 15);
  // Beside 0.5, the last bit of a float is worth the least half. Larger numbers get the half's exponent and are
  // rounded to even by hand.
  i32$X tiny = to_i32$X(bits_$T(abs_$T(x) + 0.5f) - 0x3f000000u);
  i32$X normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  i32$X bits = select_i32$X(size < 0x38800000, tiny, select_i32$X(normal < 0x7c00, normal, splat_i32$X(0x7c00)));
  return to_u16$X(sign | select_i32$X(size > 0x7f800000, splat_i32$X(0x7e00), bits));
}

// from_half, widen_half for f32
INLINE $T $NAME_$T(u16$X stored) {
  i32$X bits = to_i32$X(stored), size = bits & 0x7fff;
  i32$X normal = (size << 13) + select_i32$X(size >= 0x7c00, splat_i32$X(0x70000000), splat_i32$X(0x38000000));
  $T value = select_$T(size < 0x400, to_$T(size) * 0x1p-24f, from_bits_$T(to_u32$X(normal)));
  return from_bits_$T(bits_$T(value) | to_u32$X(bits >> 15) << 31);
}

// bfloat_bits for f32
INLINE u16$X bfloat_bits_$T($T x) {
  // The upper half, rounded to even. Rounding could carry a NaN over to infinity.
  $BITS bits = bits_$T(x), rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return to_u16$X(select_$BITS(x != x, bits >> 16 | 0x40u, rounded));
}

// from_bfloat for f32
INLINE $T from_bfloat_$T(u16$X bits) { return from_bits_$T(to_$BITS(bits) << 16); }

// as_half, as_bfloat for f32
INLINE $T $NAME_$T($T x) { return from_$STEM_$T($STEM_bits_$T(x)); }

// as_half for f64
INLINE f32$X as_half_$T($T x) {
  // Rounding twice could break a tie wrongly. So the first rounding is towards zero, and its last bit notes any loss.
  f32$X nearest = to_f32$X(x);
  u32$X has_grown = to_u32$X(abs_$T(to_$T(nearest)) > abs_$T(x)) & 1u, is_inexact = to_u32$X(to_$T(nearest) != x) & 1u;
  return as_half_f32$X(from_bits_f32$X((bits_f32$X(nearest) - has_grown) | is_inexact));
}

// saturate_i32, saturate_i64, saturate_u32, saturate_u64 for floats
INLINE $RESULT $NAME_$T($T x) {
  $RESULT inside = to_$RESULT(select_$T((x > $FLOOR) & (x < $ABOVE), x, splat_$T(0)));
  inside = select_$RESULT(to_$WHICH(x <= $FLOOR), splat_$RESULT($LOWEST), inside);
  return select_$RESULT(to_$WHICH(x >= $ABOVE), splat_$RESULT($HIGHEST), inside);
}

// sign for floats, signed
INLINE $T sign_$T($T x) { return select_$T(x > 0, splat_$T(1), select_$T(x < 0, splat_$T(-1), x)); }

// sign for unsigned
INLINE $T sign_$T($T x) { return select_$T(x == splat_$T(0), x, splat_$T(1)); }

// abs for signed
INLINE $T abs_$T($T x) { return select_$T(x < 0, to_$T(-to_$BITS(x)), x); }

// abs for unsigned
#define abs_$T(x) (x)

// floordiv for signed
INLINE $T floordiv_$T($T x, $T y) {
  // Dividing by 0, or the lowest number by -1, would trap. The op's own check reports the first.
  $T safe = select_$T((y == 0) | (y == -1), splat_$T(1), y), quotient = x / safe;
  $MASK is_too_high = (quotient * safe != x) & ((x < 0) != (safe < 0));
  quotient -= select_$T(is_too_high, splat_$T(1), splat_$T(0));
  return select_$T(y == -1, to_$T(-to_$BITS(x)), select_$T(y == 0, y, quotient));
}

// floordiv for unsigned
INLINE $T floordiv_$T($T x, $T y) {
  $MASK is_zero = y == splat_$T(0);
  return select_$T(is_zero, y, x / select_$T(is_zero, splat_$T(1), y));
}

// floormod for signed, unsigned
INLINE $T floormod_$T($T x, $T y) {
  return select_$T(y == splat_$T(0), y, to_$T(to_$BITS(x) - to_$BITS(floordiv_$T(x, y)) * to_$BITS(y)));
}

// pow for signed, unsigned
INLINE $T pow_$T($T x, $T y) {
  $BITS result = splat_$BITS(1), square = to_$BITS(x), left = to_$BITS(select_$T(y > splat_$T(0), y, splat_$T(0)));
  for (int bit = 0; bit < $WIDTH; bit++) {
    result = select_$BITS((left & splat_$BITS(1)) != splat_$BITS(0), result * square, result);
    square *= square;
    left >>= 1;
  }
  return to_$T(result);
}

// threefry for u32
INLINE $T threefry_$T($T k0, $T k1, $T x0, $T x1) {
  $T k2 = k0 ^ k1 ^ $PARITY;
  x0 += k0;
  x1 += k1;
  $ROUNDS
  return x0;
}
