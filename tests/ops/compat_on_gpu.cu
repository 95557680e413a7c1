// Runs strata/compat.cuh on a GPU. Exit 0: right. 1: wrong. 77: no GPU can run it.
#include <cstdio>
#include <random>
#include <strata/compat.cuh>
#include <vector>

__global__ void products(int4* cases) {
  int4& c = cases[blockIdx.x * blockDim.x + threadIdx.x];
  c.w = strata::dp4a(c.x, c.y, c.z);
}

struct Waited {
  int polls, saw_flag;
  long long cycles;
};

// Warp 0 polls a flag at most `limit` times. Warp 1 raises it after a while, if asked to.
__global__ void wait_for_flag(bool raise, int limit, Waited* waited) {
  __shared__ volatile int flag;
  if (threadIdx.x == 0) flag = 0;
  __syncthreads();
  const long long start = clock64();
  if (threadIdx.x == 32 && raise) {
    while (clock64() - start < 200000) {
    }
    flag = 1;
  } else if (threadIdx.x == 0) {
    int polls = 0;
    for (; polls < limit && !flag; ++polls) strata::spin_pause(2000);
    *waited = {polls, flag, clock64() - start};
  }
}

Waited wait(bool raise, int limit) {
  Waited *on_device, waited = {-1, -1, -1};
  cudaMalloc(&on_device, sizeof waited);
  wait_for_flag<<<1, 64>>>(raise, limit, on_device);
  cudaMemcpy(&waited, on_device, sizeof waited, cudaMemcpyDeviceToHost);
  std::printf("wait: %d polls in %lld cycles, flag %d\n", waited.polls, waited.cycles, waited.saw_flag);
  return waited;
}

int expected(const int4& c) {
  long long sum = c.z;
  for (int i = 0; i < 4; ++i)
    sum += reinterpret_cast<const int8_t*>(&c.x)[i] * reinterpret_cast<const int8_t*>(&c.y)[i];
  return static_cast<int>(static_cast<unsigned>(sum));
}

int main() {
  std::vector<int4> cases;
  const unsigned edges[] = {0, 1, 0x7F7F7F7F, 0x80808080, 0xFFFFFFFF, 0x7FFFFFFF, 0x80000000, 0x807F01FF};
  for (int a : edges)
    for (int b : edges)
      for (int sum : edges) cases.push_back({a, b, sum, 0});
  std::mt19937 random(std::random_device{}());
  while (cases.size() < 1 << 20) cases.push_back({int(random()), int(random()), int(random()), 0});

  for (const int4& c : cases)
    if (strata::dp4a(c.x, c.y, c.z) != expected(c)) return std::printf("dp4a is wrong on the host\n"), 1;

  cudaFuncAttributes attributes;
  if (cudaError_t status = cudaFuncGetAttributes(&attributes, products))
    return std::puts(cudaGetErrorString(status)), 77;
  int4* on_device;
  const size_t size = cases.size() * sizeof(int4);
  cudaMalloc(&on_device, size);
  cudaMemcpy(on_device, cases.data(), size, cudaMemcpyHostToDevice);
  products<<<cases.size() / 256, 256>>>(on_device);
  cudaMemcpy(cases.data(), on_device, size, cudaMemcpyDeviceToHost);
  int wrong = 0;
  for (const int4& c : cases) wrong += c.w != expected(c);
  std::printf("dp4a for arch %d: %d of %zu wrong\n", strata::arch, wrong, cases.size());

  const Waited raised = wait(true, 1000000), never = wait(false, 1000);
  const bool woke = raised.saw_flag == 1 && raised.polls > 0 && raised.polls < 1000000;
  // A poll with no pause takes some tens of cycles.
  const bool paused = never.saw_flag == 0 && never.polls == 1000 && never.cycles > 1000 * 300;
  return wrong || !woke || !paused || cudaGetLastError() != cudaSuccess;
}
