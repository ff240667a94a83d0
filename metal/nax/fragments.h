// Fragments: a matrix in one simdgroup's registers, in the pieces that a neural accelerator takes.
//
// Layout: unspecified. A cooperative tensor cannot be a member, so the values are a plain array in
// its slot order, and each() asks a tensor which element a slot stands for.
// Bounds: load_unsafe reads the whole matrix; load_safe only what the View has of it.
#pragma once

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
#include <steelkit/core/tile.h>

namespace steelkit {
namespace nax {

// Always accumulating, and always relaxed: float32 operands keep 10 fraction bits.
STEELKIT_FUNC constexpr auto descriptor(int m, int n, int k, Layout a, Layout b) {
  using Descriptor = mpp::tensor_ops::matmul2d_descriptor;
  return Descriptor(
      m, n, k, a == Layout::ColumnMajor, b == Layout::ColumnMajor, true,
      Descriptor::mode::multiply_accumulate);
}

// A tensor counts along its contiguous axis first.
template <Layout L, typename Cooperative>
STEELKIT_FUNC GridCell cell_of(const thread Cooperative& tensor, int slot) {
  const auto index = tensor.get_multidimensional_index(ushort(slot));
  return L == Layout::ColumnMajor ? GridCell{index[0], index[1]} : GridCell{index[1], index[0]};
}

// A product does not care which step of K sits in which fragment. An M5's lane has four adjacent
// steps of each 16, so this order of 32 makes its share of two fragments one run of eight.
STEELKIT_FUNC constexpr int paired(uint k) {
  return (k & ~31u) + k % 16 / 4 * 8 + k % 32 / 16 * 4 + k % 4;
}

enum class Role { Left, Right, Sum };

// One step of the hardware: M x 32 sums += (M x K) (K x 32). Both inputs are in registers, unless
// `Memory` names the type of a tensor for the right one.
// A and B say how the operands lie in memory, so that a lane's slots are adjacent there.
template <
    typename T, Layout A = Layout::RowMajor, Layout B = Layout::RowMajor, int M = 16, int K = 16,
    typename Memory = void>
struct Atom {
  using Element = T;
  STEELKIT_CONST bool kPairs = K == 16 && metal::is_same_v<Memory, void>;

  static STEELKIT_FUNC constexpr int rows(Role role) { return role == Role::Right ? K : M; }
  static STEELKIT_FUNC constexpr int cols(Role role) { return role == Role::Left ? K : 32; }

  static STEELKIT_FUNC constexpr Layout layout(Role role) {
    return role == Role::Left ? A : role == Role::Right ? B : Layout::RowMajor;
  }

  static STEELKIT_FUNC auto op() {
    constexpr auto kShape = descriptor(M, 32, K, A, B);
    return mpp::tensor_ops::matmul2d<kShape, metal::execution_simdgroup>();
  }

  template <Role R>
  static STEELKIT_FUNC auto tensor() {
    if constexpr (R == Role::Left) {
      return op().template get_left_input_cooperative_tensor<T, T, float>();
    } else if constexpr (R == Role::Right) {
      return op().template get_right_input_cooperative_tensor<T, T, float>();
    } else {
      using Left = decltype(tensor<Role::Left>());
      using Right = metal::conditional_t<
          metal::is_same_v<Memory, void>, decltype(tensor<Role::Right>()), Memory>;
      return op().template get_destination_cooperative_tensor<Left, Right, float>();
    }
  }
};

template <typename Atom_, Role R, int Rows, int Cols>
struct Fragments {
  using Atom = Atom_;
  using Element = metal::conditional_t<R == Role::Sum, float, typename Atom::Element>;

  STEELKIT_CONST int kDown = Rows / Atom::rows(R);
  STEELKIT_CONST int kAcross = Cols / Atom::cols(R);
  STEELKIT_CONST int kSlots = Atom::rows(R) * Atom::cols(R) / kLanes; // of one fragment

  static_assert(
      Rows > 0 && Cols > 0 && Rows % Atom::rows(R) == 0 && Cols % Atom::cols(R) == 0,
      "a simdgroup takes rows and depth in multiples of 16, and columns in multiples of 32");

  Element values[kDown * kAcross * kSlots];

  // Calls visit(i, cell) for each of this lane's values[i]. Unrolled, so that i is a constant.
  template <typename Visit>
  static STEELKIT_FUNC void each(Visit visit) {
    const auto tensor = Atom::template tensor<R>();
    STEELKIT_UNROLL
    for (int piece = 0; piece < kDown * kAcross; ++piece) {
      const int top = piece / kAcross * Atom::rows(R);
      const int left = piece % kAcross * Atom::cols(R);
      STEELKIT_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const GridCell cell = cell_of<Atom::layout(R)>(tensor, slot);
        visit(piece * kSlots + slot, GridCell{top + cell.row, left + cell.col});
      }
    }
  }

  // Element (row, col) becomes read(row, col).
  template <typename Read>
  STEELKIT_FUNC void fill(Read read) thread {
    each([&](int i, GridCell at) { values[i] = read(at.row, at.col); });
  }

  // The source's lines must be near, and as long as the matrix's. Where they run along K, one past
  // the last repeats it.
  STEELKIT_FUNC void load_unsafe(View<Element> source) thread {
    constexpr bool kByColumns = Atom::layout(R) == Layout::ColumnMajor;
    static_assert((kByColumns ? Cols : Rows) <= 256, "a simdgroup takes at most 256 lines");
    const auto lines = source.transposed_if(kByColumns).near(0).template unclamped_if<!kAlongK>();
    each([&](int i, GridCell at) {
      const int row = row_of(at.row), col = col_of(at.col);
      values[i] = lines.data[lines.offset(kByColumns ? col : row) + (kByColumns ? row : col)];
    });
  }

  // What `source` lacks becomes zero.
  STEELKIT_FUNC void load_safe(View<Element> source) thread {
    each([&](int i, GridCell at) {
      const int row = row_of(at.row), col = col_of(at.col);
      values[i] = row < source.rows && col < source.cols ? *source.at(row, col) : Element(0);
    });
  }

  // Whichever of the two will do. `whole` says that the source has all of the matrix's steps of K.
  STEELKIT_FUNC void load(View<Element> source, bool whole) thread {
    const bool covers = kAlongK || (R == Role::Left ? source.rows >= Rows : source.cols >= Cols);
    if (Atom::layout(R) != Layout::Any && whole && covers) {
      load_unsafe(source);
    } else {
      load_safe(source);
    }
  }

  // One element at a time, whole or not.
  template <typename Map>
  STEELKIT_FUNC void load(Implicit<Element, Map> source, bool) thread {
    fill([&](int row, int col) { return source.value(row_of(row), col_of(col)); });
  }

  // From A's elements to a prologue's, by its MeasuredRows. `whole` is as in load().
  template <typename Measured>
  STEELKIT_FUNC void transform(Measured rows, bool whole) thread {
    each([&](int i, GridCell at) {
      values[i] = rows.value(values[i], at.row, col_of(at.col), whole);
    });
  }

  // These copy one fragment to and from a cooperative tensor, for the compiler to elide.
  template <typename Cooperative>
  STEELKIT_FUNC void copy_to(int row, int col, thread Cooperative& tensor) const thread {
    STEELKIT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      tensor[slot] = values[(row * kAcross + col) * kSlots + slot];
    }
  }

  template <typename Cooperative>
  STEELKIT_FUNC void copy_from(int row, int col, const thread Cooperative& tensor) thread {
    STEELKIT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      values[(row * kAcross + col) * kSlots + slot] = tensor[slot];
    }
  }

 private:
  STEELKIT_CONST bool kAlongK =
      Atom::layout(R) == (R == Role::Left ? Layout::RowMajor : Layout::ColumnMajor);
  // Both operands of a product in registers take the steps of K in paired() order.
  STEELKIT_CONST bool kPaired = Atom::kPairs && (R == Role::Left ? Cols : Rows) == 32;

  static STEELKIT_FUNC int row_of(int row) {
    return kPaired && R == Role::Right ? paired(row) : row;
  }

  static STEELKIT_FUNC int col_of(int col) {
    return kPaired && R == Role::Left ? paired(col) : col;
  }
};

// Float32 sums, for operands of any layout. Apple does not promise that transposing an input
// leaves the sums where they are, nor that every slot holds one; the first-use check tests both.
template <typename T, int Rows, int Cols>
using Sums = Fragments<Atom<T>, Role::Sum, Rows, Cols>;

// sums += a b. Every thread of the simdgroup must call it.
template <typename T, typename Step, int Rows, int Cols, int Depth>
STEELKIT_FUNC void multiply_add(
    thread Sums<T, Rows, Cols>& sums,
    const thread Fragments<Step, Role::Left, Rows, Depth>& a,
    const thread Fragments<Step, Role::Right, Depth, Cols>& b) {
  using Grid = Sums<T, Rows, Cols>;
  STEELKIT_UNROLL
  for (int piece = 0; piece < Grid::kDown * Grid::kAcross; ++piece) {
    const int m = piece / Grid::kAcross;
    const int n = piece % Grid::kAcross;
    auto left = Step::template tensor<Role::Left>();
    auto right = Step::template tensor<Role::Right>();
    auto total = Step::template tensor<Role::Sum>();
    sums.copy_to(m, n, total);
    STEELKIT_UNROLL
    for (int k = 0; k < Depth / Step::cols(Role::Left); ++k) {
      a.copy_to(m, k, left);
      b.copy_to(k, n, right);
      Step::op().run(left, right, total);
    }
    sums.copy_from(m, n, total);
  }
}

// The same for one step of K, where piece(n) is the tensor that holds B's nth 32 columns.
template <typename Step, int Rows, int Cols, typename Pieces>
STEELKIT_FUNC void multiply_add_tensors(
    thread Fragments<Step, Role::Sum, Rows, Cols>& sums,
    const thread Fragments<Step, Role::Left, Rows, Step::cols(Role::Left)>& a,
    Pieces piece) {
  using Grid = Fragments<Step, Role::Sum, Rows, Cols>;
  STEELKIT_UNROLL
  for (int i = 0; i < Grid::kDown * Grid::kAcross; ++i) {
    const int m = i / Grid::kAcross;
    const int n = i % Grid::kAcross;
    auto left = Step::template tensor<Role::Left>();
    auto right = piece(n);
    auto total = Step::template tensor<Role::Sum>();
    sums.copy_to(m, n, total);
    a.copy_to(m, 0, left);
    Step::op().run(left, right, total);
    sums.copy_from(m, n, total);
  }
}

} // namespace nax
} // namespace steelkit
