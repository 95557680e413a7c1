// How strata-build compares a `[kernel.NAME]` table's signature with the function's own parameters.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace strata {

// Read back from the PTX. The ones keep the compiler from dropping zeros at either end.
struct Answers {
  const void* entry;
  long long first, x, y, z, shared, last;
};

template <std::size_t kIndex, class... Types>
struct Nth {
  using type = void;
};
template <std::size_t kIndex, class First, class... Rest>
struct Nth<kIndex, First, Rest...> {
  using type = std::conditional_t<kIndex == 0, First, typename Nth<kIndex - 1, Rest...>::type>;
};

template <class... Types>
struct ParameterList {
  using pointer = void (*)(Types...);
  static constexpr std::size_t count = sizeof...(Types);
  template <std::size_t kIndex>
  using at = typename Nth<kIndex, Types...>::type;
};

template <class... Types>
ParameterList<Types...> parameters_of(void (*)(Types...));

// An enum counts as its integer, and `long` as `long long`.
template <class T, bool = std::is_enum<T>::value>
struct Number : std::remove_cv<T> {};
template <class T>
struct Number<T, true> : std::underlying_type<T> {};

template <class T>
constexpr bool is_integer = std::is_integral<T>::value && !std::is_same<T, bool>::value;
template <class T>
constexpr std::size_t size_of = sizeof(std::conditional_t<std::is_void<T>::value, char, T>);

template <class Taken, class Given, class T = typename Number<Taken>::type>
struct takes_scalar : std::integral_constant<bool, std::is_same<T, Given>::value ||
                                                       (is_integer<T> && is_integer<Given> && size_of<T> == sizeof(Given) &&
                                                        std::is_signed<T>::value == std::is_signed<Given>::value)> {};

template <class T>
constexpr bool is_number = std::is_arithmetic<T>::value || std::is_same<T, __half>::value ||
                           std::is_same<T, __nv_bfloat16>::value || std::is_same<T, __nv_fp8_e4m3>::value ||
                           std::is_same<T, __nv_fp8_e5m2>::value;

// A pointer to numbers must be to the tensor's own, or else to raw bits: bytes, or unsigned integers of that size.
// One to void, to a vector or to a struct takes any tensor. A tensor of bytes suits any pointer.
template <class Taken, class Given, class T = typename Number<std::remove_pointer_t<Taken>>::type>
struct takes_tensor
    : std::integral_constant<bool, std::is_pointer<Taken>::value &&
                                       (!is_number<T> || takes_scalar<T, Given>::value ||
                                        std::is_same<Given, std::uint8_t>::value || std::is_same<T, char>::value ||
                                        (is_integer<T> && std::is_unsigned<T>::value &&
                                         (size_of<T> == 1 || size_of<T> == sizeof(Given))))> {};

template <class Taken, std::size_t kAlignment, class T = std::remove_cv_t<std::remove_pointer_t<Taken>>>
struct is_aligned_for
    : std::integral_constant<bool, !std::is_pointer<Taken>::value ||
                                       alignof(std::conditional_t<std::is_void<T>::value, char, T>) <= kAlignment> {};

}  // namespace strata
