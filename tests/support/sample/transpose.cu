namespace tiles {

__constant__ float kSigns[2] = {1, -1};

__device__ __noinline__ float shaded(float value, int row, float gain) { return value * gain * kSigns[row % 2] + BIAS; }

// It works with a block of any shape.
template <class T, int kTile>
__global__ void transpose(const T* __restrict__ source, T* target, int rows, long columns, float gain) {
  extern __shared__ unsigned char bytes[];
  T* tile = reinterpret_cast<T*>(bytes);
  const int top = blockIdx.y * kTile, left = blockIdx.x * kTile;
  for (int y = threadIdx.y; y < kTile && top + y < rows; y += blockDim.y)
    for (int x = threadIdx.x; x < kTile && left + x < columns; x += blockDim.x)
      tile[y * kTile + x] = shaded(source[(top + y) * columns + left + x], top + y, gain);
  __syncthreads();
  for (int x = threadIdx.y; x < kTile && left + x < columns; x += blockDim.y)
    for (int y = threadIdx.x; y < kTile && top + y < rows; y += blockDim.x)
      target[(left + x) * long{rows} + top + y] = tile[y * kTile + x];
}

}  // namespace tiles
