// Where a cooperative tensor's elements are. The runtime and the profiler's builds share this.
//
// With lane bits b4..b0, let r = 4 b4 + 2 b2 + b1 and c = 4 b3 + 2 b0.
//   M5     16x16 blocks of the matrix as stored. A lane has rows r and r + 8, from column 2 c on.
//   Older  8x8 blocks of the matrix as multiplied. A lane has row r, from column c on.
// Blocks go in row-major order. Each simdgroup takes an equal run of them, which is a guess:
// only the layouts within one simdgroup are known.

namespace __sim {

// Of an element, as stored. The column is negative where a slot holds none.
struct Place {
  int column, row;

  // As __sim_place gives it.
  int word() const { return column < 0 ? -1 : column | row << 16; }
};

inline Place in_blocks(int size, int columns, int rows, u32 simdgroups, u32 index, u32 slot) {
  u32 run = size / 4, slots = size * size / 32, lane = index % 32;
  u32 across = (columns + size - 1) / size, blocks = across * ((rows + size - 1) / size);
  u32 block = slot / slots;
  if (simdgroups > 1) {
    u32 each = (blocks + simdgroups - 1) / simdgroups;
    if (block >= each) return {-1, -1};
    block += index / 32 % simdgroups * each;
  }
  u32 r = (lane >> 2 & 4) | (lane >> 1 & 3), runs = (lane >> 2 & 2) | (lane & 1);
  int row = block / across * size + r + slot % slots / run * 8;
  int column = block % across * size + runs * run + slot % run;
  return row < rows && column < columns ? Place{column, row} : Place{-1, -1};
}

// What thread `index` holds in `slot`, where blocks are Size x Size.
template <int Size>
Place place_in(Sharing sharing, u32 index, u32 slot) {
  int columns = sharing.columns, rows = sharing.rows;
  // A lane holds the result for each row or column that it has a part of.
  if (sharing.role == Role::per_row) {
    int row = in_blocks(8, 8, rows, 1, index, 2 * slot).row;
    return {row, 0};
  }
  if (sharing.role == Role::per_column) {
    u32 run = Size / 4, spread = slot / run * (Size * Size / 32) + slot % run;
    return {in_blocks(Size, columns, Size, 1, index, spread).column, 0};
  }
  if (Size == 16 || !sharing.transposed) {
    return in_blocks(Size, columns, rows, sharing.simdgroups, index, slot);
  }
  Place multiplied = in_blocks(Size, rows, columns, sharing.simdgroups, index, slot);
  return {multiplied.row, multiplied.column};
}

} // namespace __sim

#ifdef __SIM_PROFILED
// A GPU's compiler knows its layout, and folds it into the addresses. This is the M5's.
extern "C" inline int __sim_place(__sim::u64 word, __sim::u32 slot) {
  const auto sharing = __builtin_bit_cast(__sim::Sharing, word);
  const __sim::u32 index = __sim_query(__sim::Query::thread_index, 0);
  return sharing.strict_float ? __sim::place_in<8>(sharing, index, slot).word()
                              : __sim::place_in<16>(sharing, index, slot).word();
}
#endif
