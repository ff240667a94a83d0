// Runs Hopper's producer on the CPU, one thread after another, and multiplies what it has staged.
// Elements are shorts. Its copies are the functions below, and all other PTX does nothing. So this
// checks which element goes where, and nothing about barriers, wgmma or the consumers.
#ifdef BEFORE_THE_KIT
#define __CUDACC__
#define __forceinline__ inline
#define __noinline__
#define __shared__
#define __align__(bytes)
#define memcpy __builtin_memcpy
#define PTX(...)

using int64_t = long long;
using uint64_t = unsigned long long;
struct __half {};
struct __nv_bfloat16 {};
struct float2 { float x, y; };
struct uint3 { unsigned x, y, z; };
struct uint4 { unsigned x, y, z, w; };

// Named by the headers, and never called here.
extern uint3 threadIdx;
unsigned __ballot_sync(...), __clz(...), __brev(...), __reduce_max_sync(...);
float __fdividef(...), __shfl_xor_sync(...), __shfl_sync(...), fmaxf(float, float);
float2 make_float2(...);
void __syncthreads();

alignas(1024) char shared[227 * 1024];
int misaligned;

inline void __syncwarp() {}
inline long __cvta_generic_to_shared(const void* at) { return (const char*)at - shared; }
inline unsigned short __ldg(const unsigned short* from) { return *from; }

inline void st_shared(unsigned at, unsigned short first, unsigned short second) {
  const unsigned short pair[] = {first, second};
  misaligned += at % 4 != 0;
  memcpy(shared + at, pair, 4);
}

inline void cp_async(unsigned at, const void* from, int size, int bytes) {
  misaligned += at % size != 0 || (unsigned long)from % size != 0;
  __builtin_memset(shared + at, 0, size);
  memcpy(shared + at, from, bytes);
}

#else

template <int Extent, typename Loader>
int staged(Loader loader, unsigned block, int i, int k) {
  using namespace steelkit::hopper;
  short value;
  loader.oriented([&](auto k_major) {
    using S = Slab<Extent, k_major>;
    const unsigned slab = block + k / kSlabDepth * Loader::kPitch;
    memcpy(&value, shared + S::swizzled(slab + S::offset(i, k % kSlabDepth)), 2);
  });
  return value;
}

// Returns the number of misaligned copies. A tile's blocks must all fit in the ring.
template <typename Shape, typename Expected, typename Wiring>
int multiply(const Wiring& wiring) {
  using namespace steelkit;
  using Fill = hopper::Producer<short, Shape, Expected>;
  auto& storage = *reinterpret_cast<typename Fill::Storage*>(shared);
  const Fill start = {{Product<short, 0>{}, storage}};
  for (int i = 0; i < wiring.count(); ++i) {
    __builtin_memset(shared, 0x55, sizeof(shared));
    for (int index = 0; index < hopper::kProducerThreads; ++index) {
      Fill(start).copy_blocks(wiring, {i, wiring.count(), index / kLanes, index % kLanes});
    }
    const auto tile = wiring.tile(i);
    for (int cell = 0; cell < tile.rows * tile.cols; ++cell) {
      const int row = cell / tile.cols, col = cell % tile.cols;
      int sum = 0, stage = 0;
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        for (; !span.empty(); span.begin += Shape::BK, stage += Fill::kStageBytes) {
          for (int k = 0; k < Shape::BK; ++k) {
            sum += staged<Shape::BM>(start.a, stage, row, k) *
                staged<Shape::BN>(start.b, stage + Fill::offset_of(0), col, k);
          }
        }
      }
      *tile.out.at(row, col) = sum;
    }
  }
  return misaligned;
}

#endif
