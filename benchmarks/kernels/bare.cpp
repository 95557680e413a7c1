// The floor for a launch: the driver called in a C loop, with the parameters already packed.
#include <cuda.h>

extern "C" int launch_bare(CUfunction function, void* x, void* y, void* out, int n, int times) {
  float factor = 1;
  void* none = nullptr;
  void* parameters[] = {&x, &y, &out, &n, &factor, &none, &none};
  for (int i = 0; i < times; i++)
    if (CUresult error = cuLaunchKernel(function, 1, 1, 1, 128, 1, 1, 0, nullptr, parameters, nullptr)) return error;
  return 0;
}
