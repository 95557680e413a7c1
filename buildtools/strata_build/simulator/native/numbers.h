// PTX's number formats and the arithmetic that C++ has no operator for. Most is free of branches, to be vectorised.
#pragma once

namespace strata {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using s128 = __int128;

#define INLINE inline __attribute__((always_inline))

template <class To, class From> INLINE To bits_as(From value) { return __builtin_bit_cast(To, value); }
template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return b > a ? b : a; }
template <class T> INLINE T clamp(T value, T low, T high) { return least(most(value, low), high); }

enum Round { rn, rm, rp, rz, rna };  // the first four as x86 numbers them

// The CPU rounds this way until the end of the scope. It also keeps subnormals, whatever torch has set.
struct Rounding {
  explicit Rounding(Round mode) { set(mode); }
  ~Rounding() { set(rn); }
  static void set(Round mode) {
    u32 control = 0x1f80 | mode << 13;
    asm volatile("ldmxcsr %0" : : "m"(control) : "memory");
  }
};

// Formats

struct Format {
  int exponent, mantissa;
  u32 largest, infinity, nan;  // codes. A format that lacks infinity has 0 there
};
constexpr Format F32{8, 23, 0x7f7fffff, 0x7f800000, 0x7fffffff};
constexpr Format TF32{8, 10, 0x3fbff, 0x3fc00, 0x3ffff};
constexpr Format BF16{8, 7, 0x7f7f, 0x7f80, 0x7fff};
constexpr Format F16{5, 10, 0x7bff, 0x7c00, 0x7fff};
constexpr Format E5M2{5, 2, 0x7b, 0x7c, 0x7f};
constexpr Format E4M3{4, 3, 0x7e, 0, 0x7f};
constexpr Format E3M2{3, 2, 0x1f, 0, 0x1f};
constexpr Format E2M3{2, 3, 0x1f, 0, 0x1f};
constexpr Format E2M1{2, 1, 0x7, 0, 0x7};

INLINE double power_of_two(int exponent) { return bits_as<double>(u64(exponent + 1023) << 52); }

// Any format under any rounding. `to_f16` and `to_bf16` are quicker for the common case.
INLINE u32 narrow(double value, Format format, Round mode, bool saturates) {
  if (value != value) return format.nan;
  bool negative = __builtin_signbit(value);
  u32 sign = u32(negative) << (format.exponent + format.mantissa);
  double size = __builtin_fabs(value);
  if (size == __builtin_inf()) return sign | (saturates ? format.largest : format.infinity);
  int lowest = 2 - (1 << (format.exponent - 1));
  int exponent = most(int(bits_as<u64>(size) >> 52) - 1023, lowest);
  double steps = size * power_of_two(format.mantissa - exponent);
  u64 whole = u64(steps);
  double rest = steps - double(whole);
  bool outward = mode == (negative ? rm : rp);
  bool up = mode == rn ? rest > 0.5 || (rest == 0.5 && whole % 2) : mode == rna ? rest >= 0.5 : outward && rest > 0;
  u64 code = (u64(exponent - lowest) << format.mantissa) + whole + up;
  if (code <= format.largest) return sign | u32(code);
  bool overflows = !saturates && (mode == rn || mode == rna || outward);
  return sign | (overflows ? format.infinity : format.largest);
}

// For the formats of at most 16 bits whose range is within fp32's normal one.
INLINE float widen(u32 raw, Format format) {
  int width = format.exponent + format.mantissa;
  int bias = (1 << (format.exponent - 1)) - 1;
  u32 code = raw & ((1u << width) - 1);
  u32 normal = (code << (23 - format.mantissa)) + ((127 - bias) << 23);
  u32 subnormal = bits_as<u32>(float(s32(code)) * float(power_of_two(1 - bias - format.mantissa)));
  u32 special = code == format.infinity ? F32.infinity : F32.nan;
  u32 size = code > format.largest ? special : code >> format.mantissa ? normal : subnormal;
  return bits_as<float>(size | (raw >> width & 1) << 31);
}

INLINE double from_f64(u64 raw) { return bits_as<double>(raw); }
INLINE float from_f32(u32 raw) { return bits_as<float>(raw); }
INLINE float from_tf32(u32 raw) { return bits_as<float>(raw & ~0x1fffu); }
INLINE float from_bf16(u32 raw) { return bits_as<float>(raw << 16); }
INLINE float from_f16(u32 raw) { return widen(raw, F16); }
INLINE float from_e5m2(u32 raw) { return widen(raw, E5M2); }
INLINE float from_e4m3(u32 raw) { return widen(raw, E4M3); }
INLINE float from_ue4m3(u32 raw) { return widen(raw & 0x7f, E4M3); }
INLINE float from_e3m2(u32 raw) { return widen(raw, E3M2); }
INLINE float from_e2m3(u32 raw) { return widen(raw, E2M3); }
INLINE float from_e2m1(u32 raw) { return widen(raw, E2M1); }
INLINE float from_ue8m0(u32 raw) {
  u32 code = raw & 0xff;
  return bits_as<float>(code == 0xff ? F32.nan : code ? code << 23 : 1u << 22);
}

INLINE u64 to_f64(double value) { return bits_as<u64>(value); }
INLINE u32 to_f32(float value) { return value != value ? F32.nan : bits_as<u32>(value); }

INLINE u32 to_bf16(float value) {
  u32 raw = bits_as<u32>(value);
  return value != value ? BF16.nan : (raw + 0x7fff + (raw >> 16 & 1)) >> 16;
}

INLINE u32 to_f16(float value) {
  float size = __builtin_fabsf(value);
  u32 raw = bits_as<u32>(size);
  u32 subnormal = bits_as<u32>(size + 0.5f) - bits_as<u32>(0.5f);  // a half's last bit is worth 2^-24
  u32 normal = (raw - (112 << 23) + 0xfff + (raw >> 13 & 1)) >> 13;
  u32 code = size < 0x1p-14f ? subnormal : least(normal, F16.infinity);
  return value != value ? F16.nan : code | (bits_as<u32>(value) >> 16 & 0x8000);
}

INLINE u32 to_ue8m0(float value, Round mode, bool saturates) {
  u32 raw = bits_as<u32>(value) & 0x7fffffff;
  bool is_inexact = raw >> 23 ? raw & 0x7fffff : raw > 1u << 22;
  u32 code = (raw >> 23) + (mode == rp && is_inexact);
  return value != value ? 0xff : least(code, saturates ? 0xfeu : 0xffu);
}

INLINE u32 flush(u32 raw, Format format) {
  return raw & format.infinity ? raw : raw & 1u << (format.exponent + format.mantissa);
}
INLINE u64 flush(u64 raw) { return raw << 1 >> 53 ? raw : raw & 1ull << 63; }

// Rounding to odd keeps what a later, coarser rounding needs, so the two together round once.

INLINE double to_odd(double nearest, double error) {
  u64 raw = bits_as<u64>(nearest);
  bool is_inexact = error > 0 || error < 0;
  return bits_as<double>(is_inexact ? (raw - ((error < 0) != (nearest < 0))) | 1 : raw);
}

INLINE float float_to_odd(double value) {
  float nearest = float(value);
  u32 raw = bits_as<u32>(nearest);
  bool is_inexact = nearest > value || nearest < value;
  return bits_as<float>(is_inexact ? (raw - (__builtin_fabs(nearest) > __builtin_fabs(value))) | 1 : raw);
}

INLINE double integer_to_odd(long double value) { return to_odd(double(value), double(value - double(value))); }

// For 16-bit formats, whose product is exact in a double.
INLINE float short_fma(float a, float b, float c) {
  double product = double(a) * b;
  double sum = product + c;
  double taken = sum - product;
  return float_to_odd(to_odd(sum, (product - (sum - taken)) + (c - taken)));
}

INLINE double integer_to_f64(long double value, Round mode) {
  double nearest = double(value);
  bool down = mode == rm || (mode == rz && value > 0);
  if (mode == rn || (down ? nearest <= value : nearest >= value)) return nearest;
  return __builtin_nextafter(nearest, down ? -__builtin_inf() : __builtin_inf());
}

// Arithmetic

INLINE double to_whole(double value, Round mode) {
  if (mode == rn) return __builtin_nearbyint(value);
  return mode == rz ? __builtin_trunc(value) : mode == rm ? __builtin_floor(value) : __builtin_ceil(value);
}

template <class T> INLINE T to_integer(double whole, T low, T high, T of_nan) {
  return whole != whole ? of_nan : whole <= double(low) ? low : whole >= double(high) ? high : T(whole);
}

template <class T> INLINE T saturate(T value) { return value > 0 ? least(value, T(1)) : T(0); }
template <class T> INLINE T relu(T value) { return value <= 0 ? T(0) : value; }

// A NaN loses to a number, and -0 is less than +0.
template <class T> INLINE T minimum(T a, T b) { return a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a; }
template <class T> INLINE T maximum(T a, T b) { return a != a || b > a || (a == b && __builtin_signbit(a)) ? b : a; }

// What a division by zero gives is left open by the manual. Here it must only not trap.
template <class T> INLINE T quotient(T a, T b) { return b == 0 ? T(-1) : T(-1) < 0 && b == T(-1) ? T(-a) : T(a / b); }
template <class T> INLINE T remainder(T a, T b) { return b == 0 ? T(-1) : T(-1) < 0 && b == T(-1) ? T(0) : T(a % b); }

template <class T> INLINE T low_bits(u32 count) { return count >= 8 * sizeof(T) ? T(-1) : (T(1) << count) - 1; }

template <class T> INLINE T extract_field(T value, u32 start, u32 length, bool is_signed) {
  constexpr u32 top = 8 * sizeof(T) - 1;
  T kept = start > top ? 0 : low_bits<T>(least(length, top + 1 - start));
  bool negative = is_signed && length && (value >> least(start + length - 1, top) & 1);
  return (value >> least(start, top) & kept) | (negative ? ~kept : 0);
}

template <class T> INLINE T insert_field(T field, T into, u32 start, u32 length) {
  if (start >= 8 * sizeof(T)) return into;
  T place = low_bits<T>(length) << start;
  return (into & ~place) | (field << start & place);
}

template <class T> INLINE T reverse_bits(T value) {
  T reversed = 0;
  for (u32 bit = 0; bit < 8 * sizeof(T); bit++) reversed = reversed << 1 | (value >> bit & 1);
  return reversed;
}

INLINE s32 highest_bit(u64 value) { return value ? 63 - __builtin_clzll(value) : -1; }

INLINE u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int place = 0; place < 4; place++) {
    u32 selector = selectors >> 4 * place;
    u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;
  }
  return result;
}

INLINE u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; row++)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

}  // namespace strata
