// Templates of the functions that OpenCL C lacks, or has too slowly or with another meaning. Each begins with
// a line "NAME for TYPES" and ends at a blank line. $T is a scalar or vector type and $N its number of lanes.

// exp for float
static inline $T exp_$T($T x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits, from where it joins the exponent.
  $T shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
  $T r = x - n * 0.693359375f;
  r = r + n * 2.12194440e-4f;
  $T p = (((r * 1.39336411e-3f + 8.36314808e-3f) * r + 4.16664653e-2f) * r + 1.66665759e-1f) * r + 0.5f;
  p = as_$T(as_uint$N(p * (r * r) + r + 1.0f) + (as_uint$N(shifted) << 23));
  // Results too small for a normal float are 0: a processor takes many times longer over the others.
  return x < -87.3365f ? ($T)(0) : x <= 88.72283f ? p : x * INFINITY;
}

// sigmoid for float
static inline $T sigmoid_$T($T x) { return 1.0f / (1.0f + exp_$T(-x)); }

// tanh for float
static inline $T tanh_$T($T x) {
  // Near 0 the formula cancels, so the series takes over.
  $T s = x * x;
  $T series = x + x * s * ((((s * -8.86323553e-3f + 2.18694885e-2f) * s - 5.39682540e-2f) * s + 1.33333333e-1f) * s - 3.33333333e-1f);
  return s < 0.16f ? series : 1.0f - 2.0f / (exp_$T(x + x) + 1.0f);
}

// erf for float
static inline $T erf_$T($T x) {
  // Fitted polynomials: for erf(x) / x up to 1, and beyond it for (1 - erf(x)) ^ (-1/8), which keeps GELU's tail precise.
  $T s = x * x, t = as_$T(as_uint$N(x) & 0x7fffffffu) - 1.0f;
  t = t > 3.0f ? ($T)(3) : t;
  $T inner = ((((s * -0.0005660072f + 0.0049247704f) * s - 0.026717693f) * s + 0.11280411f) * s - 0.37612355f) * s + 1.1283791f;
  $T root = (((((((t * 0.00014882025f - 0.0003062516f) * t + 0.0016899736f) * t + 0.0030783406f) * t + 0.015917754f) * t + 0.05775078f) * t + 0.20137954f) * t + 0.41567346f) * t + 1.2601122f;
  root *= root;
  root *= root;
  $T outer = as_$T(as_uint$N(1.0f - 1.0f / (root * root)) | (as_uint$N(x) & 0x80000000u));
  return s < 1.0f ? x * inner : outer;
}

// to_half for float, double
static inline float$N to_half_$T($T x) {
  ushort bits[16];
  vstore_half$N_rte(x, 0, (private half *)bits);
  return vload_half$N(0, (private half *)bits);
}

// saturate for float, double
static inline $TARGET$N saturate_$TARGET_$T($T x) {
  $TARGET$N inside = convert_$TARGET$N((x > ($T)($LOWEST)) & (x < $LIMIT) ? x : ($T)(0));
  inside = convert_$MASK$N(x <= ($T)($LOWEST)) ? ($TARGET$N)($LOWEST) : inside;
  return convert_$MASK$N(x >= $LIMIT) ? ($TARGET$N)($HIGHEST) : inside;
}

// sign for float, double, int, long, uint, ulong
static inline $T sign_$T($T x) { return x > 0 ? ($T)(1) : x < 0 ? ($T)(-1) : x; }

// abs for int, long, uint, ulong
static inline $T abs_$T($T x) { return as_$T(abs(x)); }

// floormod for float, double
static inline $T floormod_$T($T x, $T y) {
  $T rest = fmod(x, y);
  return (rest != 0) & ((rest < 0) != (y < 0)) ? rest + y : rest;
}

// floordiv for int, long
static inline $T floordiv_$T($T x, $T y) {
  // Dividing by 0, or the lowest number by -1, would trap. The op's own check reports the first.
  $T safe = (y == 0) | (y == -1) ? ($T)(1) : y, quotient = x / safe;
  quotient = (quotient * safe != x) & ((x < 0) != (safe < 0)) ? quotient - 1 : quotient;
  return y == -1 ? as_$T(-as_$UNSIGNED(x)) : y == 0 ? ($T)(0) : quotient;
}

// floordiv for uint, ulong
static inline $T floordiv_$T($T x, $T y) { return y == 0 ? ($T)(0) : x / (y == 0 ? ($T)(1) : y); }

// floormod for int, long, uint, ulong
static inline $T floormod_$T($T x, $T y) {
  return y == 0 ? ($T)(0) : as_$T(as_$UNSIGNED(x) - as_$UNSIGNED(floordiv_$T(x, y)) * as_$UNSIGNED(y));
}

// pow for int, long, uint, ulong
static inline $T pow_$T($T x, $T y) {
  $UNSIGNED result = 1, square = as_$UNSIGNED(x);
  y = y < 0 ? ($T)(0) : y;
  for (int bit = 0; bit < 64; bit++) {
    result = (y & 1) != 0 ? result * square : result;
    square *= square;
    y >>= 1;
  }
  return as_$T(result);
}

// threefry for uint
static inline $T threefry_$T($T k0, $T k1, $T x0, $T x1) {
  $T k2 = k0 ^ k1 ^ $PARITYu;
  x0 += k0;
  x1 += k1;
  $ROUNDS
  return x0;
}
