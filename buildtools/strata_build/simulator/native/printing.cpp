// A kernel's printf and assert.
#include <cstdio>
#include <cstring>
#include <string>

#include "engine.h"

namespace strata {
namespace {

// A fault leaves by longjmp, so nothing here may own memory.
thread_local std::string format, text, argument;

void read_text(Warp &warp, const Op &op, u32 lane, u64 address, std::string &into) {
  into.clear();
  while (char next = *read_bytes(warp, op, lane, resolve<GENERIC>(address++), 1, 1)) into += next;
}

template <class Value> void append(const char *specifier, Value value) {
  size_t end = text.size();
  text.resize(end + most(snprintf(nullptr, 0, specifier, value), 0));
  snprintf(text.data() + end, text.size() - end + 1, specifier, value);
}

}  // namespace

u32 print(Warp &warp, const Op &op, u32 lane, u64 format_address, u64 arguments) {
  u32 count = 0;
  auto take = [&]<class Value>(Value value) {
    arguments = (arguments + sizeof value - 1) / sizeof value * sizeof value;
    memcpy(&value, read_bytes(warp, op, lane, resolve<GENERIC>(arguments), sizeof value, sizeof value), sizeof value);
    arguments += sizeof value;
    count++;
    return value;
  };
  read_text(warp, op, lane, format_address, format);
  text.clear();
  for (const char *at = format.c_str(); *at;) {
    char specifier[32] = {};
    size_t length = *at == '%' ? strspn(at + 1, "#0- +123456789.hl") + 2 : 0;
    char kind = length && length < sizeof specifier ? at[length - 1] : 0;
    if (!kind || !strchr("diouxXcpeEfFgGaAs", kind)) {
      text += *at;
      at += kind == '%' ? length : 1;
      continue;
    }
    memcpy(specifier, at, length);
    at += length;
    if (kind == 's') {
      read_text(warp, op, lane, take(u64()), argument);
      append(strchr(specifier, 'l') ? "%s" : specifier, argument.c_str());
    } else if (strchr("eEfFgGaA", kind)) {
      append(specifier, take(double()));
    } else if (kind == 'p' || strchr(specifier, 'l')) {
      append(specifier, take(u64()));
    } else {
      append(specifier, take(u32()));
    }
  }
  fwrite(text.data(), 1, text.size(), stdout);
  fflush(stdout);
  return count;
}

void fail_assertion(Warp &warp, const Op &op, u32 lane, u64 message, u64 file, u32 line) {
  Fault fault{.kind = ASSERTION};
  read_text(warp, op, lane, message, text);
  read_text(warp, op, lane, file, argument);
  snprintf(fault.text, sizeof fault.text, "`%s` of %s:%u", text.c_str(), argument.c_str(), line);
  fail(warp, op, lane, fault);
}

}  // namespace strata
