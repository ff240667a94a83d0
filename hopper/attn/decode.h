// The hopper layer's loop for decoding over a 4-bit affine cache. The codes stay packed in shared
// memory, and are mma.sync's left operand, so the loop computes the transposed products K Q^T and
// V^T P^T. attn/softmax.h defines the notation.
//
// Layout: a tile has 8 rows. Each of the WN consumer warps takes a slice of every block's keys,
// with a softmax of its own, and they merge at the end. Lane (r, q) of 8 x 4 has rows 2 q and
// 2 q + 1: their scores for every eighth key from r, and four columns from 4 r in every 32 of O.
// Bounds: a tile's blocks must be adjacent. Keys past the last are zeros, and are masked.
#pragma once

#include <steelkit/hopper/attn/schedule.h>
#include <steelkit/hopper/quant/multistage.h>
#include <steelkit/hopper/quant/nibbles.h>
#include <steelkit/kernels/attention.h>

namespace steelkit::hopper {

template <typename Wiring, typename KeyFormat, typename ValueFormat>
struct PackedDecodeLoop {
  using Operands = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename Operands::Element;
  using Work = typename Wiring::Tile;

  STEELKIT_CONST int kDim = Operands::kDim;
  STEELKIT_CONST int kValueDim = Operands::kValueDim;

  static_assert(
      Shape::BM == 8 && Shape::WM == 1 && Shape::BN % (16 * Shape::WN) == 0,
      "BM must be 8, WM 1, and BN a multiple of 16 WN");
  static_assert(ValueFormat::kAffine && ValueFormat::kBits == 4 && kValueDim % 64 == 0);
  static_assert(Wiring::kGrouped && !Wiring::kRagged && !Operands::kHasExtra);

  using K = PackedBlock<T, KeyFormat, Shape::BN, kDim, true>;
  using V = PackedBlock<T, ValueFormat, Shape::BN, kValueDim, true>;

  struct Stage {
    K k;
    V v;
  };

  struct alignas(16) PartialRow {
    float o[kValueDim];
    attn::Softmax softmax;
  };

  using Pipeline = Multistage<Stage, Shape::WN>;
  using Storage = typename Pipeline::template Storage<PartialRow[Shape::WN][Shape::BM]>;
  STEELKIT_CONST int kThreads = Pipeline::kThreads;

  static STEELKIT_FUNC void run(const Wiring& wiring, Storage& storage, Worker worker) {
    const auto each_tile = [&](auto body) { for_own_tiles(wiring, worker, body); };
    const auto copy = [&](Pipeline& pipeline, Work tile, int index) {
      copy_blocks(pipeline, wiring, tile, index);
    };
    const auto use = [&](Pipeline& pipeline, Work tile) {
      const int top = worker.lane % 4 * 2;
      PackedDecodeLoop loop = {
          wiring, worker, {wiring.indices(tile, top), wiring.indices(tile, top + 1)}};
      loop.attend(pipeline, tile);
      loop.store(tile, storage);
    };
    Pipeline::run(storage, worker, each_tile, copy, use);
  }

  const Wiring& wiring;
  Worker worker;
  typename Wiring::Row rows[2];
  attn::Softmax softmax[2];
  NibbleRows<T, KeyFormat, 1, kDim> q;
  float o[kValueDim / 16][4]; // [2 c + j][2 h + i] is column 32 c + 4 r + 2 j + h of row 2 q + i

 private:
  STEELKIT_CONST int kSlice = Shape::BN / Shape::WN;
  STEELKIT_CONST int kSixteens = kSlice / 16;

  // [j][2 h + i] is for key 16 j + 8 h + r of the slice, and row 2 q + i.
  using Scores = float[kSixteens][4];

  static STEELKIT_FUNC void
  copy_blocks(Pipeline& pipeline, const Wiring& wiring, Work tile, int index) {
    const auto blocks = wiring.blocks(tile);
    const int first = blocks.begin * Shape::BN;
    typename K::template Copier<kProducerThreads> k(
        wiring.keys(wiring.in.k, tile).from(first, 0), index);
    typename V::template Copier<kProducerThreads> v(
        wiring.keys(wiring.in.v, tile).from(first, 0), index);
    const auto copy = [&](Stage& stage, auto regular) {
      k.template copy_next<false, regular>(stage.k);
      v.template copy_next<false, regular>(stage.v);
    };
    const bool regular = k.is_regular() && v.is_regular();
    pipeline.produce(blocks.end - blocks.begin, regular, copy);
  }

  STEELKIT_FUNC void attend(Pipeline& pipeline, Work tile) {
    const auto blocks = wiring.blocks(tile);
    const auto at = wiring.indices(tile, worker.lane / 4);
    const View<T> query = attn::head_of(wiring.in.q, at.batch, at.head).from(at.query, 0);
    STEELKIT_UNROLL
    for (int chunk = 0; chunk < kDim / 32; ++chunk) {
      load_pairs<Reading::ByEights>(
          q.x[0][chunk], query.from(0, 32 * chunk + worker.lane % 4 * 8), 8);
    }
    q.prepare();
    pipeline.consume(blocks.end - blocks.begin, [&](const Stage& stage, int j) {
      add_block(stage, blocks.at(blocks.begin + j));
    });
  }

  STEELKIT_FUNC void add_block(const Stage& stage, attn::Block block) {
    const int top = worker.simdgroup * kSlice;

    // S = mask(score_mod(Q K^T))
    Scores s = {};
    STEELKIT_UNROLL
    for (int j = 0; j < kSixteens; ++j) {
      q.multiply_add([&](int) { return s[j]; }, stage.k, top + 16 * j, 0, worker.lane);
    }
    const int first = block.first + top + worker.lane / 4;
    STEELKIT_UNROLL
    for (int i = 0; i < 4 * kSixteens; ++i) {
      s[i / 4][i % 4] = wiring.score(s[i / 4][i % 4], rows[i % 2], first + i / 2 * 8);
    }
    if (!block.is_full) {
      STEELKIT_UNROLL
      for (int i = 0; i < 4 * kSixteens; ++i) {
        const bool seen = wiring.sees(rows[i % 2], first + i / 2 * 8);
        s[i / 4][i % 4] = seen ? s[i / 4][i % 4] : neg_inf();
      }
    }

    update_max(s);
    STEELKIT_UNROLL
    for (int j = 0; j < kSixteens; ++j) {
      add_values(s[j], stage.v, top + 16 * j);
    }
  }

  // m' = max(m, rowmax S),  l = exp(m - m') l,  O = exp(m - m') O
  STEELKIT_FUNC void update_max(const Scores& s) {
    float maxes[2] = {s[0][0], s[0][1]};
    STEELKIT_UNROLL
    for (int i = 2; i < 4 * kSixteens; ++i) {
      maxes[i % 2] = fmaxf(maxes[i % 2], s[i / 4][i % 4]);
    }
    if (!ballot(maxes[0] > softmax[0].row_max || maxes[1] > softmax[1].row_max)) {
      return;
    }
    STEELKIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      STEELKIT_UNROLL
      for (int apart = 4; apart < kLanes; apart *= 2) {
        maxes[i] = fmaxf(maxes[i], metal::simd_shuffle_xor(maxes[i], apart));
      }
      const float rescale = softmax[i].update_max(maxes[i], wiring.softmax_scale());
      STEELKIT_UNROLL
      for (int j = 0; j < kValueDim / 8; ++j) {
        o[j / 2][j % 2 * 2 + i] *= rescale;
      }
    }
  }

  // P = exp(S - m'),  l += rowsum P,  O += P V, for 16 keys. A pair of V is one column of two keys.
  STEELKIT_FUNC void add_values(const float (&s)[4], const V& v, int top) {
    constexpr int kGroups = V::Scales::kLength;
    uint p[2], groups[2][2][kGroups]; // scales and biases, of each eight keys
    STEELKIT_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float even = softmax[0].accumulate_exp(s[2 * h], wiring.softmax_scale());
      const float odd = softmax[1].accumulate_exp(s[2 * h + 1], wiring.softmax_scale());
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(p[h]) : "r"(pack<T>(even, odd)));

      // An unused slot may hold NaN, which P = 0 would not cancel. So a key that no row sees is 0.
      const uint seen = ballot(s[2 * h] != neg_inf() || s[2 * h + 1] != neg_inf()) >>
          worker.lane % 4 * 8;
      const uint kept = (seen & 0x0F ? 0xFFFF : 0) | (seen & 0xF0 ? 0xFFFF0000 : 0);
      STEELKIT_UNROLL
      for (int kind = 0; kind < 2; ++kind) {
        const auto two = *reinterpret_cast<const Run<uint, kGroups>*>(
            v.scales[kind].values[top + 8 * h + worker.lane % 4 * 2]);
        STEELKIT_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          const uint halves = (g % 2 ? 0x32 : 0x10) | ((kGroups + g) % 2 ? 0x7600 : 0x5400);
          groups[kind][h][g] =
              kept & __byte_perm(two.values[g / 2], two.values[(kGroups + g) / 2], halves);
        }
      }
    }

    STEELKIT_UNROLL
    for (int chunk = 0; chunk < kValueDim / 32; chunk += 2) {
      uint words[4];
      load_chunks<true>(words, v.words, top, chunk, worker.lane);
      STEELKIT_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int g = (chunk + j / 2) * 32 / ValueFormat::kGroup;
        uint pairs[4];
        STEELKIT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint codes = words[j / 2 * 2 + i / 2] >> 4 * (j % 2 * 2 + i % 2);
          const uint integers = PairDecoder<T, ValueFormat>::integers(codes);
          pairs[i] = pair_fma<T>(integers, groups[0][i / 2][g], groups[1][i / 2][g]);
        }
        mma_sync<T>(o[2 * chunk + j], pairs, p[0], p[1]);
      }
    }
  }

  // Over the warps w:  m = max m_w,  l = sum exp(m_w - m) l_w,  O = sum exp(m_w - m) O_w / l
  STEELKIT_FUNC void store(Work tile, Storage& storage) {
    Pipeline::consumer_barrier();
    STEELKIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      PartialRow& part = storage.scratch[worker.simdgroup][worker.lane % 4 * 2 + i];
      STEELKIT_UNROLL
      for (int apart = 4; apart < kLanes; apart *= 2) {
        softmax[i].row_sum += metal::simd_shuffle_xor(softmax[i].row_sum, apart);
      }
      if (worker.lane < 4) {
        part.softmax = softmax[i];
      }
      STEELKIT_UNROLL
      for (int j = 0; j < kValueDim / 16; j += 2) {
        reinterpret_cast<float4*>(part.o)[4 * j + worker.lane / 4] = {
            o[j][i], o[j][2 + i], o[j + 1][i], o[j + 1][2 + i]};
      }
    }
    Pipeline::consumer_barrier();
    STEELKIT_ROLLED
    for (uint i = worker.index(); i < tile.count * kValueDim; i += Shape::kThreads) {
      const int row = i / kValueDim, col = i % kValueDim;
      attn::Softmax all;
      STEELKIT_UNROLL
      for (const auto& parts : storage.scratch) {
        all.row_max = fmaxf(all.row_max, parts[row].softmax.row_max);
      }
      float sum = 0;
      STEELKIT_UNROLL
      for (const auto& parts : storage.scratch) {
        const float rescale = all.shifted_exp(parts[row].softmax.row_max, wiring.softmax_scale());
        all.row_sum += rescale * parts[row].softmax.row_sum;
        sum += rescale * parts[row].o[col];
      }
      const auto at = wiring.indices(tile, row);
      sum *= wiring.finalize(tile, at, all, col == 0);
      wiring.destination(tile, at)[col] = typename Wiring::Result(sum);
    }
  }
};

} // namespace steelkit::hopper
