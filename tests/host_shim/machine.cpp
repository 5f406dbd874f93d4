// A GPU made of fibers. One cluster runs at a time, and each thread runs until a barrier stops it.
//
// The schedule is as unfair as a GPU's may be: a released warp runs ahead of all the others, and the order of
// threads flips from one cluster to the next, so a missing barrier gives a wrong answer. Shared memory holds NaNs
// before a block starts and after it ends.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <deque>
#include <map>
#include <set>
#include <memory>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

// By device index, in the order of cudaDeviceAttr. build.py names them.
constexpr int kDevices[][5] = {
    {9, 0, 132, 227 * 1024, 228 * 1024}, {8, 0, 108, 163 * 1024, 164 * 1024}, {8, 6, 28, 99 * 1024, 100 * 1024},
    {9, 0, 1, 227 * 1024, 228 * 1024},   {7, 5, 40, 64 * 1024, 64 * 1024},
};
constexpr size_t kStackBytes = 128 * 1024, kGuardBytes = 4096;
constexpr unsigned char kPoison = 0xff;

struct Fiber;

struct Barrier {
  int members = 0, arrived = 0;
  unsigned phase = 0;
  std::vector<Fiber*> waiting;
};

struct Warp {
  Barrier barrier;
  unsigned char offers[2][32 * kMaxExchange];  // two, since a lane may offer again before all have read
};

struct Block {
  struct alignas(128) Line {
    unsigned char bytes[128];
  };
  dim3 index;
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<Line> memory;

  unsigned char* shared() { return memory.data()->bytes; }
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes, zero_fill, group;
};

struct Fiber {
  jmp_buf resume;
  std::unique_ptr<char[]> stack;
  dim3 index;
  int lane;
  Block* block;
  Warp* warp;
  unsigned cluster_phase;
  std::deque<Copy> copies;
  size_t committed;
};

int device = 0;
const char* last_fault = "";
std::map<std::pair<int, const void*>, size_t> shared_allowed;
std::deque<Fiber> fibers;  // kept between launches
std::vector<Fiber*> ready;
std::vector<Block> blocks;
Barrier cluster;
std::set<const void*> large_clusters;
size_t shared_bytes;
const std::function<void()>* body;
Fiber* current;
jmp_buf scheduler;

cudaError_t refuse(const char* what) { return last_fault = what, cudaErrorLaunchFailure; }

// _setjmp, unlike swapcontext, switches without a system call.
__attribute__((noinline)) void yield() {
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume(Fiber* fiber) {
  current = fiber, threadIdx = fiber->index, blockIdx = fiber->block->index;
  if (!_setjmp(scheduler)) _longjmp(fiber->resume, 1);
}

void release_if_full(Barrier& barrier) {
  if (barrier.arrived < barrier.members) return;
  barrier.arrived = 0, ++barrier.phase;
  ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
  barrier.waiting.clear();
}

unsigned arrive(Barrier& barrier) {
  const unsigned phase = barrier.phase;
  ++barrier.arrived;
  release_if_full(barrier);
  return phase;
}

void wait(Barrier& barrier, unsigned phase) {
  if (barrier.phase != phase) return;
  barrier.waiting.push_back(current);
  yield();
}

void exit_thread() {
  Block& block = *current->block;
  for (Barrier* barrier : {&current->warp->barrier, &block.barrier, &cluster}) {
    if (--barrier->members > 0) release_if_full(*barrier);
  }
  if (block.barrier.members > 0) return;
  unsigned char* guard = block.shared() + shared_bytes;
  if (std::count(guard, guard + kGuardBytes, kPoison) != kGuardBytes) fault("a write past the shared memory");
  std::memset(block.shared(), kPoison, shared_bytes);
}

void fiber_main() {
  for (;;) {
    yield();
    (*body)();
    exit_thread();
  }
}

__attribute__((noinline)) void add_fiber() {
  current = &fibers.emplace_back();
  current->stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = current->stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

size_t volume(dim3 shape) { return size_t(shape.x) * shape.y * shape.z; }

dim3 unravel(size_t index, dim3 shape) {
  return dim3(index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y);
}

void run_cluster(size_t number) {
  const int threads = volume(blockDim);
  cluster = {int(blocks.size()) * threads};
  ready.clear();
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    Block& block = blocks[rank];
    block.index = unravel(number * blocks.size() + rank, gridDim);
    block.barrier = {threads};
    for (int thread = 0; thread < threads; ++thread) {
      Fiber& fiber = fibers[ready.size()];
      fiber.index = unravel(thread, blockDim), fiber.lane = thread % 32;
      fiber.block = &block, fiber.warp = &block.warps[thread / 32];
      fiber.copies.clear(), fiber.committed = 0;
      if (fiber.lane == 0) fiber.warp->barrier.members = std::min(32, threads - thread);
      ready.push_back(&fiber);
    }
  }
  if (number % 2) std::reverse(ready.begin(), ready.end());
  while (!ready.empty() && !*last_fault) {
    Fiber* next = ready.back();
    ready.pop_back();
    resume(next);
  }
  if (cluster.members > 0 && !*last_fault) last_fault = "deadlock: not every thread reached a barrier";
}

}  // namespace

cudaError_t run(const void* kernel, const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  gridDim = config.gridDim, blockDim = config.blockDim, shared_bytes = config.dynamicSmemBytes, body = &thread;
  const size_t size = config.numAttrs ? config.attrs->val.clusterDim.x : 1, threads = volume(blockDim);
  if (threads == 0 || threads > 1024 || blockDim.z > 64) return refuse("invalid block size");
  if (volume(gridDim) == 0 || gridDim.x > INT32_MAX || max(gridDim.y, gridDim.z) > 65535) return refuse("invalid grid");
  if (shared_bytes > max<size_t>(48 * 1024, shared_allowed[{device, kernel}])) return refuse("too much shared memory");
  if (size > (kDevices[device][0] < 9 ? 1 : large_clusters.count(kernel) ? 16 : 8) || gridDim.x % size) {
    return refuse("invalid cluster size");
  }

  while (fibers.size() < size * threads) add_fiber();
  blocks.assign(size, {});
  for (Block& block : blocks) {
    block.warps.resize((threads + 31) / 32);
    block.memory.resize((shared_bytes + kGuardBytes) / sizeof(Block::Line) + 1);
    std::memset(block.shared(), kPoison, shared_bytes + kGuardBytes);
  }
  last_fault = "";
  for (size_t number = 0; number < volume(gridDim) / size && !*last_fault; ++number) run_cluster(number);
  if (!*last_fault) return cudaSuccess;
  fibers.clear();  // some stopped in the middle of the kernel
  return cudaErrorLaunchFailure;
}

cudaError_t allow_large_clusters(const void* kernel) {
  large_clusters.insert(kernel);
  return cudaSuccess;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  if (bytes > kDevices[device][cudaDevAttrMaxSharedMemoryPerBlockOptin]) return refuse("too much shared memory");
  shared_allowed[{device, kernel}] = bytes;
  return cudaSuccess;
}

void fault(const char* what) {
  last_fault = what;
  _longjmp(scheduler, 1);
}

int lane() { return current->lane; }
void sync_warp() { wait(current->warp->barrier, arrive(current->warp->barrier)); }
void sync_block() { wait(current->block->barrier, arrive(current->block->barrier)); }
void cluster_arrive() { current->cluster_phase = arrive(cluster); }
void cluster_wait() { wait(cluster, current->cluster_phase); }
void* shared_memory() { return current->block->shared(); }

const void* peer_address(const void* mine, int rank) {
  if (size_t(rank) >= blocks.size()) fault("no such block in the cluster");
  return blocks[rank].shared() + (static_cast<const unsigned char*>(mine) - current->block->shared());
}

const unsigned char* exchange(const void* mine, size_t bytes) {
  Warp& warp = *current->warp;
  if (warp.barrier.members != 32) fault("a warp-wide instruction in a warp that is not whole");
  unsigned char* offers = warp.offers[warp.barrier.phase % 2];
  std::memcpy(offers + lane() * kMaxExchange, mine, bytes);
  sync_warp();
  return offers;
}

void copy_async(void* shared, const void* global, size_t bytes, size_t zero_fill) {
  if (bytes != 4 && bytes != 8 && bytes != 16) fault("cp.async moves 4, 8 or 16 bytes");
  if ((uintptr_t(shared) | uintptr_t(global)) % bytes) fault("a misaligned cp.async");
  const size_t offset = static_cast<unsigned char*>(shared) - current->block->shared();
  if (offset >= shared_bytes || offset + bytes > shared_bytes) fault("a cp.async outside the shared memory");
  std::memset(shared, kPoison, bytes);  // it may be overwritten at any time from now on
  current->copies.push_back({shared, global, bytes - zero_fill, zero_fill, current->committed});
}

void commit_copies() { ++current->committed; }

void wait_copies(size_t groups_left) {
  auto& copies = current->copies;
  for (; !copies.empty() && copies.front().group + groups_left < current->committed; copies.pop_front()) {
    const Copy& copy = copies.front();
    std::memcpy(copy.to, copy.from, copy.bytes);
    std::memset(static_cast<char*>(copy.to) + copy.bytes, 0, copy.zero_fill);
  }
}

}  // namespace shim

cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= std::size(shim::kDevices)) return shim::refuse("invalid device ordinal");
  shim::device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (size_t(device) >= std::size(shim::kDevices)) return shim::refuse("invalid device ordinal");
  *value = shim::kDevices[device][attribute];
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  const char* pretended = getenv("HITFAST_SHIM_DRIVER");
  *version = pretended ? atoi(pretended) : CUDART_VERSION;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return shim::last_fault; }
