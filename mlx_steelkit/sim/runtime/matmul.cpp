// matmul2d's arithmetic. Each thread first makes its share of the memory accesses, for the checks
// and the counts. Once all have met, one of them computes the whole tile.

#include <string.h>

#include "tensors.h"

namespace __sim {
namespace {

int smaller(int a, int b) {
  return a < b ? a : b;
}

// One operand of a call that all threads have made, as multiplied: transposition undone.
struct Matrix {
  u64 table;
  Operand Matmul::*member;
  bool transposed;

  const Operand& of(u32 thread) const { return call_of<Matmul>(table, thread).*member; }

  // Calls visit(row, column, base, index) for the elements that exist among `rows` x `columns`,
  // counted from (top, left). A cooperative tensor is always taken whole.
  template <typename Visit>
  void each(const Worker& worker, int top, int left, int rows, int columns, Visit visit) const {
    const Operand& first = of(0);
    if (first.sharing) {
      Sharing sharing = sharing_of(first);
      for (u32 thread = 0, slots = sharing.capacity(); thread < sharing.simdgroups * kLanes; thread++) {
        for (u32 slot = 0; slot < slots; slot++) {
          auto [x, y] = place_of(*worker.job, sharing, thread, slot);
          if (x >= 0) visit(transposed ? x : y, transposed ? y : x, of(thread).address, slot);
        }
      }
      return;
    }
    u64 base = untagged(worker, first.address);
    i64 down = transposed ? 1 : first.stride, across = transposed ? first.stride : 1;
    rows = smaller(rows, (transposed ? first.columns : first.rows) - top);
    columns = smaller(columns, (transposed ? first.rows : first.columns) - left);
    for (int row = 0; row < rows; row++) {
      for (int column = 0; column < columns; column++) {
        visit(row, column, base, (top + row) * down + (left + column) * across);
      }
    }
  }
};

int depth_of(const Operand& operand, bool along_rows) {
  return along_rows ? operand.columns : operand.rows;
}

int depth_of(const Matmul& call) {
  return call.shape.k >= 0 ? call.shape.k : depth_of(call.left, !call.shape.transpose_left);
}

// Threads take turns at the elements, or at the bytes of a packed matrix.
void access_share(const Matmul& call, const Operand& matrix, int columns, int rows, u32 mode) {
  if (matrix.sharing) return;
  require_addressable(matrix, rows);
  int bits = bits_of(matrix.format), size = (bits + 7) / 8;
  i64 width = i64(smaller(columns, matrix.columns)) * bits / 8 / size;
  i64 count = width * smaller(rows, matrix.rows), pitch = i64(matrix.stride) * bits / 8;
  for (i64 i = this_worker().current->index % call.threads; i < count; i += call.threads) {
    access(matrix.address + i / width * pitch + i % width * size, size, mode);
  }
  if (!matrix.scales) return;
  Operand plane = {matrix.scales, 0, Format::u8, matrix.columns / 32, matrix.rows,
                   matrix.stride / 32};
  access_share(call, plane, (columns + 31) / 32, rows, mode);
}

void require_uniform(Worker& worker, const Matrix& matrix, u32 threads) {
  Fiber* first = worker.current;
  for (u32 thread = 1; thread < threads && !matrix.of(0).sharing; thread++) {
    if (memcmp(&matrix.of(0), &matrix.of(thread), sizeof(Operand)) == 0) continue;
    worker.report->fault.other = {worker.group, first->index, first->line, 0};
    worker.current = first + thread;
    fail(worker, FaultKind::not_uniform);
  }
}

// Relaxed precision keeps 10 fraction bits of a float.
float truncated(float value) {
  return value != value ? value : __builtin_bit_cast(float, __builtin_bit_cast(u32, value) & ~0x1fffu);
}

void unpack(const Worker& worker, const Matrix& matrix, bool relaxed, int top, int left, int rows,
            int columns, float* values) {
  Format format = matrix.of(0).format;
  bool cut = relaxed && format == Format::f32;
  u64 scales = untagged(worker, matrix.of(0).scales);
  memset(values, 0, sizeof(float) * rows * columns);
  matrix.each(worker, top, left, rows, columns, [&](int row, int column, u64 base, i64 index) {
    float value = decode(format, base, index) * (scales ? scale_of(scales, index) : 1);
    values[row * columns + column] = cut ? truncated(value) : value;
  });
}

// For the profiler: an operation reads this much of an operand in memory.
void touch(const Operand& matrix, int rows, int columns) {
  const i64 bits = bits_of(matrix.format);
  for (int row = 0; !matrix.sharing && row < smaller(rows, matrix.rows); row++) {
    const u64 start = matrix.address + row * bits * matrix.stride / 8;
    const u64 size = smaller(columns, matrix.columns) * bits / 8;
    __sim_touch(start, size, false);
    this_worker().report->tensor_read += size;
  }
}

// Each sum is a chain of fused multiply-adds in k order, or of wrapping integer ones.
template <typename Sum>
void multiply(Worker& worker, u64 table, Sum* sums) {
  const Matmul& call = call_of<Matmul>(table, 0);
  auto [m, n, _, transpose_left, transpose_right, relaxed, accumulate] = call.shape;
  Matrix left{table, &Matmul::left, transpose_left}, right{table, &Matmul::right, transpose_right};
  Matrix destination{table, &Matmul::destination, false};
  Format format = call.destination.format;
  if (worker.job->checked) {
    require_uniform(worker, left, call.threads);
    require_uniform(worker, right, call.threads);
    require_uniform(worker, destination, call.threads);
  }

  memset(sums, 0, sizeof(Sum) * m * n);
  if (accumulate) {
    destination.each(worker, 0, 0, m, n, [&](int row, int column, u64 base, i64 index) {
      sums[row * n + column] = decode(format, base, index);
    });
  }
  float *a = worker.tiles.left, *b = worker.tiles.right;
  int total = depth_of(call);
  for (int done = 0; done < total; done += kMaxTile) {
    int depth = smaller(kMaxTile, total - done);
    unpack(worker, left, relaxed, 0, done, m, depth, a);
    unpack(worker, right, relaxed, done, 0, depth, n, b);
    for (int row = 0; row < m; row++) {
      Sum* __restrict line = sums + row * n;
      for (int k = 0; k < depth; k++) {
        float factor = a[row * depth + k];
        for (int column = 0; column < n; column++) {
          if constexpr (__is_same(Sum, int)) line[column] += int(factor * b[k * n + column]);
          else line[column] = __builtin_fmaf(factor, b[k * n + column], line[column]);
        }
      }
    }
  }
  destination.each(worker, 0, 0, m, n, [&](int row, int column, u64 base, i64 index) {
    const u64 size = bits_of(format) / 8;
    if (worker.job->entries) __sim_check_store(base + index * size, size);
    encode(format, base, index, sums[row * n + column]);
  });
  __sim_count_mma(2ul * m * n * total);
  if (worker.job->entries) {
    touch(call.left, transpose_left ? total : m, transpose_left ? m : total);
    touch(call.right, transpose_right ? n : total, transpose_right ? total : n);
  }
}

} // namespace

void require_addressable(const Operand& matrix, int rows) {
  rows = smaller(rows, matrix.rows);
  require(rows <= 1 || matrix.stride < 65536,
          "a row stride of 65,536 elements or more is reported to give wrong results");
  require(i64(rows - 1) * matrix.stride * bits_of(matrix.format) / 8 < 1l << 31,
          "an offset within a tensor wraps at 2 GiB");
}

} // namespace __sim

using namespace __sim;

extern "C" {

void __sim_check_matmul(u64 address) {
  const Matmul& call = *reinterpret_cast<const Matmul*>(address);
  auto [m, n, k, transpose_left, transpose_right, _, accumulate] = call.shape;
  int depth = depth_of(call);
  int left = call.left.sharing ? k : depth_of(call.left, !transpose_left);
  int right = call.right.sharing ? k : depth_of(call.right, transpose_right);
  require(k >= 0 || left == right, "with a dynamic k, both operands must have the same depth");
  require(left >= k && right >= k, "a static k reads past the end of an operand: make k dynamic");

  access_share(call, call.left, transpose_left ? m : depth, transpose_left ? depth : m, kReads);
  access_share(call, call.right, transpose_right ? depth : n, transpose_right ? n : depth, kReads);
  access_share(call, call.destination, n, m, accumulate ? kReads | kWrites : kWrites);
}

void __sim_matmul(u64 table) {
  Worker& worker = this_worker();
  bool integers = call_of<Matmul>(table, 0).destination.format == Format::i32;
  if (integers) multiply(worker, table, worker.tiles.integer_sums);
  else multiply(worker, table, worker.tiles.sums);
}

} // extern "C"
