// Kernels for nvcc to compile, so that the emulator is judged by PTX that this project did not write.
#include <assert.h>
#include <stdint.h>
#include <stdio.h>

struct Pair {
  double sum;
  short count;
};

__device__ __noinline__ Pair digits(unsigned long long n, Pair so_far) {
  if (n == 0) return so_far;
  Pair rest = digits(n / 10, Pair{so_far.sum + n % 10, short(so_far.count + 1)});
  return Pair{rest.sum * 1.0, rest.count};
}

__constant__ int WEIGHTS[4] = {1, 10, 100, 1000};

extern "C" __global__ void scalar_code(const unsigned long long* in, int* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  assert(in[i] != 13);
  const Pair found = digits(in[i], Pair{0, 0});
  int table[7];
  for (int k = 0; k < 7; ++k) table[(k + i) % 7] = k;
  out[i] = int(found.sum) * WEIGHTS[found.count % 4] + table[in[i] % 7];
  if (i == 33) printf("%5.1f|%-3d|%llx|%s|%c\n", found.sum, found.count, in[i], "text", 'z');
}

// Each CTA sums its share, and the last to finish adds up the partial sums.
extern "C" __global__ void total(const int* in, int* partial, unsigned* finished) {
  __shared__ int sums[4];
  __shared__ bool last;
  int value = in[blockIdx.x * 128 + threadIdx.x];
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    partial[blockIdx.x + 1] = sums[0] + sums[1] + sums[2] + sums[3];
    __threadfence();
    last = atomicInc(finished, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (last && threadIdx.x < gridDim.x) atomicAdd(partial, partial[threadIdx.x + 1]);
}

#define SHARED(pointer) "r"(uint32_t(__cvta_generic_to_shared(pointer)))
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

__device__ __forceinline__ void await(uint64_t* barrier, int parity) {
  PTX("{ .reg .pred p; w: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra w; }", SHARED(barrier), "r"(parity));
}

// A pair of CTAs shares each chunk of `in` by multicast, through two stages. CTA r of the pair writes the
// chunk reversed, plus r. Thread 64 of CTA 0 is the producer, and consumers of both CTAs free its stages.
extern "C" __global__ void __cluster_dims__(2) pipeline(const int* in, int* out, int chunks) {
  __shared__ alignas(128) int stages[2][64], result[64];
  __shared__ uint64_t filled[2], freed[2];
  const int t = threadIdx.x, rank = blockIdx.x;
  if (t < 2) {
    PTX("mbarrier.init.shared.b64 [%0], 1;", SHARED(filled + t));
    PTX("mbarrier.init.shared.b64 [%0], 128;", SHARED(freed + t));
    PTX("fence.mbarrier_init.release.cluster;", );
  }
  PTX("barrier.cluster.arrive.relaxed;", );
  PTX("barrier.cluster.wait;", );
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int stage = chunk % 2, lap = chunk / 2 % 2;
    if (t == 64 && rank == 0) {
      await(freed + stage, lap ^ 1);
      PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 256, [%2], %3;",
          SHARED(stages[stage]), "l"(in + 64 * chunk), SHARED(filled + stage), "h"(uint16_t(3)));
    }
    if (t >= 64) continue;
    if (t == 0) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 256;", SHARED(filled + stage));
    await(filled + stage, lap);
    const int value = stages[stage][63 - t];
    PTX("fence.proxy.async;", );
    PTX("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, 0; mbarrier.arrive.shared::cluster.b64 _, [a]; }", SHARED(freed + stage));
    if (t == 0) PTX("cp.async.bulk.wait_group.read 0;", );
    PTX("bar.sync 1, 64;", );
    result[t] = value + rank;
    PTX("fence.proxy.async;", );
    PTX("bar.sync 1, 64;", );
    if (t == 0) {
      PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;", "l"(out + 64 * (rank * chunks + chunk)), SHARED(result));
      PTX("cp.async.bulk.commit_group;", );
    }
  }
  PTX("cp.async.bulk.wait_group.read 0;", );
  PTX("barrier.cluster.arrive;", );
  PTX("barrier.cluster.wait;", );
}
