// The functions that are particular to OpenCL C. library.py explains the templates.

// always
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define INLINE static inline
#define PREFETCH(pointer, index, locality)
#define LIBM(name, suffix) name

// splat for floats, signed, unsigned
#define splat_$T(x) (($T)(x))

// select for floats, signed, unsigned
#define select_$T(mask, a, b) ((mask) ? (a) : (b))

// to for floats, signed, unsigned, narrow vectors
#define to_$T(x) convert_$NATIVE(x)

// bits for f32
#define bits_$T(x) as_uint$CLN(x)

// bits for f64
#define bits_$T(x) as_ulong$CLN(x)

// from_bits for floats
#define from_bits_$T(x) as_$NATIVE(x)

// fma for floats
#define fma_$T(a, b, c) ((a) * (b) + (c))

// any for signed vectors
#define any_$T(mask) any(mask)

// low for floats, signed, unsigned vectors
#define low_$T(x) (x).lo

// high for floats, signed, unsigned vectors
#define high_$T(x) (x).hi

// even, odd for floats vectors
#define $NAME_$T(a, b) ($T)((a).$NAME, (b).$NAME)

// sqrt, floor, ceil for floats
#define $NAME_$T(x) $NAME(x)

// round for floats
#define round_$T(x) rint(x)

// abs for floats
#define abs_$T(x) fabs(x)

// fmod for floats scalars
static $T fmod_$T($T x, $T y) {
  // Long division, in which every subtraction is exact. Some drivers' own never ends on a subnormal divisor.
  $T rest = fabs(x), divisor = fabs(y), part = divisor;
  if (!(rest < INFINITY && divisor > 0)) return NAN;
  while (part + part <= rest) part += part;
  for (; part >= divisor && rest >= divisor; part *= 0.5f) rest = rest >= part ? rest - part : rest;
  return copysign(rest, x);
}
