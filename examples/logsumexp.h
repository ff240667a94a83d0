#include <steelkit/gemm/reductions.h>

// A simdgroup holds a part of each of its rows, and each of its lanes a few of that part's values.
// This writes the part's log-sum-exp to parts[row, part].
struct PartLogSumExp {
  steelkit::Output<float> parts;

  template <typename Row>
  void reduce(Row row) const thread {
    float peak = -FLT_MAX;
    for (int i = 0; i < Row::kCount; ++i) {
      peak = row.has(i) ? metal::max(peak, row.values[i]) : peak; // a part may overhang the result
    }
    peak = row.max(peak); // over the lanes that share the row

    float total = 0;
    for (int i = 0; i < Row::kCount; ++i) {
      total += row.has(i) ? metal::exp(row.values[i] - peak) : 0;
    }
    total = row.sum(total);

    if (row.records) { // in one of those lanes
      parts.write(row.first.row, row.part(), peak + metal::log(total));
    }
  }
};
