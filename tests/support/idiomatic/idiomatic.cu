#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <mma.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

using namespace nvcuda;

// out becomes 2 * (out + a @ b.T). The sums go through shared memory, by columns.
template <class T, class Factor, class Sum, int kM, int kN, int kK>
__device__ void multiply(const T* a, const T* b, Sum* out) {
  __shared__ __align__(32) Sum tile[kM * kN];
  wmma::fragment<wmma::matrix_a, kM, kN, kK, Factor, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, kM, kN, kK, Factor, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, kM, kN, kK, Sum> sums;
  wmma::load_matrix_sync(sums, out, kN, wmma::mem_row_major);
  for (int k = 0; k < 32; k += kK) {
    wmma::load_matrix_sync(left, a + k, 32);
    wmma::load_matrix_sync(right, b + k, 32);
    wmma::mma_sync(sums, left, right, sums);
  }
  for (int i = 0; i < sums.num_elements; i++) sums.x[i] *= 2;
  wmma::store_matrix_sync(tile, sums, kM, wmma::mem_col_major);
  __syncwarp();
  for (int i = threadIdx.x; i < kM * kN; i += 32) out[i] = tile[i % kN * kM + i / kN];
}

__global__ void products(const half* halves, const __nv_bfloat16* brains, const float* singles, const double* doubles,
                         const signed char* bytes, float* out, half* half_out, double* double_out, int* int_out) {
  multiply<half, half, float, 16, 16, 16>(halves, halves + 1024, out);
  multiply<half, half, float, 32, 8, 16>(halves, halves + 1024, out + 256);
  multiply<__nv_bfloat16, __nv_bfloat16, float, 8, 32, 16>(brains, brains + 1024, out + 512);
  multiply<float, wmma::precision::tf32, float, 16, 16, 8>(singles, singles + 1024, out + 768);
  multiply<half, half, half, 8, 32, 16>(halves, halves + 1024, half_out);
  multiply<double, double, double, 8, 8, 4>(doubles, doubles + 1024, double_out);
  multiply<signed char, signed char, int, 32, 8, 16>(bytes, bytes + 1024, int_out);
}

__global__ void sort_and_scan(int* keys, int* sums, int* of_tiles) {
  using Sort = cub::BlockRadixSort<int, 128, 2>;
  using Scan = cub::BlockScan<int, 128>;
  __shared__ Sort::TempStorage for_sort;
  __shared__ Scan::TempStorage for_scan;
  int own[2] = {keys[2 * threadIdx.x], keys[2 * threadIdx.x + 1]};
  Sort(for_sort).Sort(own);
  for (int i = 0; i < 2; i++) keys[2 * threadIdx.x + i] = own[i];
  Scan(for_scan).InclusiveSum(own, own);
  for (int i = 0; i < 2; i++) sums[2 * threadIdx.x + i] = own[i];
  auto tile = cooperative_groups::tiled_partition<8>(cooperative_groups::this_thread_block());
  of_tiles[threadIdx.x] = tile.shfl(own[1], 7);
}

__global__ void functions(const double* x, double* out) {
  double own = x[threadIdx.x];
  double values[] = {sin(own), lgamma(own), pow(own, 0.3), tanf(own), erff(own), fmodf(own, 0.7f)};
  for (int i = 0; i < 6; i++) out[i * 128 + threadIdx.x] = values[i];
}
