// Lossless compression of bfloat16 panels to a little over 12 bits a weight.
//
// A weight's high byte is its sign and most of its exponent, and 16 values cover nearly all of a panel's. So a weight
// keeps its low byte and a code of 4 bits. The few high bytes that have no code are listed as exceptions.
#pragma once

#include "packing.h"

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_AVX512) || defined(FORERUN_AVX2) || defined(FORERUN_NEON)
#define FORERUN_COMPRESSES  // it is worth its cost only where bytes can be shuffled

using VecBytes = uint8_t __attribute__((vector_size(sizeof(Vec))));

// zip makes two vectors of weights from their low and their high bytes, and unzip undoes that.
#if defined(FORERUN_NEON)
FORERUN_INLINE void zip(VecBytes low, VecBytes high, VecBytes* words) {
  words[0] = VecBytes(vzip1q_u8(uint8x16_t(low), uint8x16_t(high)));
  words[1] = VecBytes(vzip2q_u8(uint8x16_t(low), uint8x16_t(high)));
}
FORERUN_INLINE void unzip(const VecBytes* words, VecBytes& low, VecBytes& high) {
  low = VecBytes(vuzp1q_u8(uint8x16_t(words[0]), uint8x16_t(words[1])));
  high = VecBytes(vuzp2q_u8(uint8x16_t(words[0]), uint8x16_t(words[1])));
}
#else
#if defined(FORERUN_AVX512)
#define FORERUN_X86(name, a, b) VecBytes(_mm512_##name(__m512i(a), __m512i(b)))
#else
#define FORERUN_X86(name, a, b) VecBytes(_mm256_##name(__m256i(a), __m256i(b)))
#endif
FORERUN_INLINE void zip(VecBytes low, VecBytes high, VecBytes* words) {
  words[0] = FORERUN_X86(unpacklo_epi8, low, high);
  words[1] = FORERUN_X86(unpackhi_epi8, low, high);
}
FORERUN_INLINE void unzip(const VecBytes* words, VecBytes& low, VecBytes& high) {
  const VecU32 first = VecU32(words[0]), second = VecU32(words[1]);
  low = FORERUN_X86(packus_epi16, first & 0x00ff00ffu, second & 0x00ff00ffu);
  high = FORERUN_X86(packus_epi16, first >> 8 & 0x00ff00ffu, second >> 8 & 0x00ff00ffu);
}
#undef FORERUN_X86
#endif

// Four vectors of a panel's weights.
struct CompressedBlock {
  static constexpr int kWeights = 2 * sizeof(Vec);

  uint8_t low[2][sizeof(Vec)], codes[sizeof(Vec)];
};

// A header takes a whole cache line, which keeps the blocks aligned.
FORERUN_INLINE size_t compressed_panel_bytes(int inputs) {
  return kCacheLine + panel_bytes<Format::bfloat16>(inputs) / 4 * 3;
}

inline size_t compressed_strip_bytes(int inputs) {
  return kStripPanels<Format::bfloat16> * compressed_panel_bytes(inputs);
}

// The eight commonest magnitudes in a sample, each with both signs.
inline CompressedHeader choose_codes(const uint8_t* panel, int weights) {
  constexpr int kStride = 15;  // odd, so that it meets every column
  int64_t counts[128] = {};
  for (int i = 0; i < weights; i += kStride) counts[panel[2 * i + 1] & 127] += 1 << 20;
  for (int i = 126; i >= 0; --i) counts[i] += counts[i + 1] / 16;  // the sample misses rare small weights
  CompressedHeader header{};
  for (int code = 0; code < 8; ++code) {
    int best = 0;
    for (int i = 1; i < 128; ++i) best = counts[i] > counts[best] ? i : best;
    header.high_bytes[code] = uint8_t(best);
    header.high_bytes[code + 8] = uint8_t(best | 128);
    counts[best] = -1;
  }
  return header;
}

inline uint32_t* compress_panel(const std::byte* source, int inputs, std::byte* out, uint32_t* exceptions) {
  const auto* panel = reinterpret_cast<const uint8_t*>(source);
  const int weights = int(panel_bytes<Format::bfloat16>(inputs) / 2);
  const CompressedHeader header = choose_codes(panel, weights);
  write(out, header);
  bool has_code[128] = {};
  for (int code = 0; code < 8; ++code) has_code[header.high_bytes[code]] = true;
  auto* block = reinterpret_cast<CompressedBlock*>(out + kCacheLine);
  for (int first = 0; first < weights; first += CompressedBlock::kWeights, ++block) {
    VecBytes words[4], codes[2], missing{};
    std::memcpy(words, panel + 2 * first, sizeof words);
    FORERUN_UNROLLED_FOR (int half = 0; half < 2; ++half) {
      VecBytes low, high, found{};  // a code with a 1 above it
      unzip(words + 2 * half, low, high);
      FORERUN_UNROLLED_FOR (int code = 0; code < 8; ++code)
        found |= VecBytes((high & 127) == header.high_bytes[code]) & uint8_t(16 + code);
      write(block->low[half], low);
      codes[half] = (found & 7) | (high >> 4 & 8);
      missing |= ~found & 16;
    }
    write(block->codes, codes[0] | codes[1] << 4);
    uint32_t any = 0;
    FORERUN_UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) any |= VecU32(missing)[lane];
    for (int i = first; any && i < first + CompressedBlock::kWeights; ++i)
      if (!has_code[panel[2 * i + 1] & 127]) *exceptions++ = uint32_t(i) << 8 | panel[2 * i + 1];
  }
  *exceptions = kNoException;
  return exceptions + 1;
}

// Gives a panel's bfloat16 back, piece by piece.
class Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const PackedMatrix& weights, int panel) {
    const size_t bytes = compressed_panel_bytes(weights.inputs);
    const size_t panels =
        size_t(ceil_div(weights.outputs, kStripPanels<Format::bfloat16> * kTileWidth)) * kStripPanels<Format::bfloat16>;
    header_ = reinterpret_cast<const CompressedHeader*>(weights.data + panel * bytes);
    block_ = reinterpret_cast<const CompressedBlock*>(weights.data + panel * bytes + kCacheLine);
    exception_ = reinterpret_cast<const uint32_t*>(weights.data + panels * bytes) + header_->first_exception;
    prefetch(exception_ + 32);
    prefetch(exception_ + 48);  // the next panels'
  }

  FORERUN_INLINE void next(int weights, VecBytes* out) {
    const ByteTable table = read<ByteTable>(header_->high_bytes);
    const CompressedBlock *block = block_, *end = block + weights / CompressedBlock::kWeights;
#pragma GCC unroll 2
    for (VecBytes* words = out; block < end; ++block, words += 4) {
      const VecU32 codes = read<VecU32>(block->codes);
      zip(read<VecBytes>(block->low[0]), VecBytes(look_up(table, codes & 0x0f0f0f0fu)), words);
      zip(read<VecBytes>(block->low[1]), VecBytes(look_up(table, codes >> 4 & 0x0f0f0f0fu)), words + 2);
    }
    for (; *exception_ >> 8 < done_ + weights; ++exception_)
      reinterpret_cast<uint8_t*>(out)[2 * ((*exception_ >> 8) - done_) + 1] = uint8_t(*exception_);
    block_ = end;
    done_ += weights;
  }

 private:
  const CompressedHeader* header_;
  const CompressedBlock* block_;
  const uint32_t* exception_;
  uint32_t done_ = 0;  // weights
};

inline void unpack_compressed_row(const PackedMatrix& weights, int output, float* out) {
  constexpr int kInputs = uses_bf16_pairs(Format::bfloat16) ? 2 * kBlock : kBlock;
  Decompressor panel(weights, output / kTileWidth);
  VecBytes piece[kInputs];
  for (int first = 0; first < weights.inputs; first += kInputs) {
    panel.next(kInputs * kTileWidth, piece);
    const PackedMatrix plain{reinterpret_cast<std::byte*>(piece), Format::bfloat16, kTileWidth,
                             min(kInputs, weights.inputs - first)};
    unpack_row<Format::bfloat16>(plain, output % kTileWidth, out + first);
  }
}

#endif

}  // namespace forerun::FORERUN_ISA
