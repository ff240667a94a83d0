// Tensor maps built on the device, since the host never sees a lazy array's address or strides.
#pragma once

#include <steelkit/hopper/pipeline.h>
#include <steelkit/core/view.h>

namespace steelkit::hopper {

// A map over a matrix of 16-bit elements with contiguous rows. Its third axis steps 16 bytes, so
// one map reaches every matrix of a batch, however the batch is strided or gathered.
struct alignas(128) TensorMap {
  uint words[32];

  template <typename T>
  static STEELKIT_FUNC bool can_describe(View<T> view) {
    return view.has_aligned_rows(16) && view.row_stride > 0 && view.row_stride < 1l << 39;
  }

  // The third coordinate of a matrix that starts `bytes` after the mapped one; -1 if it has none.
  static STEELKIT_FUNC int shift_for(long bytes) {
    return bytes >= 0 && bytes % 16 == 0 && bytes / 16 < kShifts ? int(bytes / 16) : -1;
  }

  // A whole warp drafts the map in shared memory and publishes it here, in device memory.
  template <typename Slab, typename T>
  STEELKIT_FUNC void publish(View<T> view, TensorMap& draft, int lane) {
    const uint at = shared_address(&draft);
    draft.words[lane] = 0;
    __syncwarp();
    if (lane == 0) {
#define STEELKIT_SET(field, rest, ...) \
  asm volatile("tensormap.replace.tile." field " [%0], " rest ";" ::"r"(at), __VA_ARGS__ : "memory")
#define STEELKIT_SET32(field, rest, ...) \
  STEELKIT_SET(field ".shared::cta.b1024.b32", rest, __VA_ARGS__)
#define STEELKIT_SET64(field, rest, ...) \
  STEELKIT_SET(field ".shared::cta.b1024.b64", rest, __VA_ARGS__)
      STEELKIT_SET64("global_address", "%1", "l"(view.data));
      STEELKIT_SET32("rank", "%1", "n"(2)); // counted from zero
      STEELKIT_SET32("elemtype", "%1", "n"(1)); // 16-bit words
      STEELKIT_SET32("swizzle_mode", "%1", "n"(Slab::kWidth == 64 ? 3 : Slab::kWidth / 16));
      STEELKIT_SET32("global_dim", "0, %1", "r"(view.cols));
      STEELKIT_SET32("global_dim", "1, %1", "r"(view.rows));
      STEELKIT_SET32("global_dim", "2, %1", "r"(kShifts));
      STEELKIT_SET64("global_stride", "0, %1", "l"(view.row_stride * 2));
      STEELKIT_SET64("global_stride", "1, %1", "l"(16l));
      STEELKIT_SET32("box_dim", "0, %1", "r"(Slab::kWidth));
      STEELKIT_SET32("box_dim", "1, %1", "r"(Slab::kLines));
      STEELKIT_SET32("box_dim", "2, %1", "r"(1));
      STEELKIT_SET32("element_stride", "0, %1", "r"(1));
      STEELKIT_SET32("element_stride", "1, %1", "r"(1));
      STEELKIT_SET32("element_stride", "2, %1", "r"(1));
#undef STEELKIT_SET64
#undef STEELKIT_SET32
#undef STEELKIT_SET
    }
    __syncwarp();
    asm volatile(
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        " [%0], [%1], 128;\n"
        "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(this),
        "r"(at)
        : "memory");
    fence_async_proxy(); // the draft's place may be a stage
  }

  // One panel, from (row, col). Whatever lies outside the matrix arrives as zeros.
  STEELKIT_FUNC void load(uint panel, int row, int col, int shift, Barrier done) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(panel),
        "l"(this), "r"(col), "r"(row), "r"(shift), "r"(done.address)
        : "memory");
  }

 private:
  STEELKIT_CONST int kShifts = 0x7FFFFFFF;
};

// Adjacent bytes need no map. Both addresses and `bytes` must be multiples of 16.
STEELKIT_FUNC void load_bulk(uint to, const void* from, int bytes, Barrier done) {
  done.expect_tx(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

} // namespace steelkit::hopper
