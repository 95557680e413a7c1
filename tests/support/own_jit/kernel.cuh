#include <more.h>
extern "C" __global__ void scale(float* x) { x[threadIdx.x] *= GAIN + MORE; }
