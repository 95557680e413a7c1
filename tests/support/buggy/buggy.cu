template <int kWaits>
__global__ void reverse(float* x) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  if (kWaits) __syncthreads();
  x[threadIdx.x] = tile[63 - threadIdx.x];
}

// Each thread adds one to cells[1], under the lock in cells[0].
template <int kInside>
__global__ void count(int* cells) {
  volatile int* total = cells + 1;
  if (kInside) {
    for (volatile bool done = false; !done;)
      if (atomicCAS(cells, 0, 1) == 0) {
        *total = *total + 1;
        __threadfence();
        done = true;
        atomicExch(cells, 0);
      }
  } else {
    while (atomicCAS(cells, 0, 1) != 0) {}
    *total = *total + 1;
    __threadfence();
    atomicExch(cells, 0);
  }
}
