// Checks every instruction set against the portable one, and for row invariance, without Python.
// That lets it be cross-compiled and run under an emulator.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "runtime/program.h"
#include "runtime/sampler.h"

using namespace forerun;

namespace {

constexpr int kRows = 45, kHidden = 78, kDim = 18, kHeads = 6, kKVHeads = 2, kVocabulary = 131;

Buffer buffer(int rows, int width, float fill = NAN) {
  auto numbers = std::make_shared<std::vector<float>>(rows * width, fill);
  return {numbers->data(), rows, width, numbers};
}

std::shared_ptr<Matrix> random_matrix(const std::shared_ptr<Device>& device, Format format, int outputs, int inputs) {
  std::mt19937 random(outputs);
  std::vector<uint16_t> words(outputs * inputs * 2);
  // Random signs and mantissas, at a size of about 0.1 in each format.
  for (uint16_t& word : words)
    word = format == Format::float16 ? (random() & 0x83ff) | 0x2c00 : (random() & 0x807f) | 0x3d80;
  const FloatRows floats{words.data(), is_float(format) ? format : Format::bfloat16, size_t(outputs), size_t(inputs)};
  auto matrix = std::make_shared<Matrix>(device, format, outputs, inputs);
  if (is_quantised(format)) {
    const size_t groups = groups_of(inputs);
    std::vector<uint8_t> quants(outputs * groups * kQuantGroup), zero_points(outputs * groups);
    std::vector<float> scales(outputs * groups);
    const QuantisedRows quantised{{quants.data(), scales.data(), zero_points.data()}, size_t(outputs), groups};
    quantise(*device, floats, format, quantised);
    matrix->fill(0, quantised);
  } else {
    matrix->fill(0, floats);
  }
  return matrix;
}

// Products with random blocks of one of GGUF's types, computed `chunk` rows at a time.
std::vector<float> block_products(const std::shared_ptr<Device>& device, Format format, int chunk) {
  constexpr int kInputs = 512;
  const BlockDecoder& decoder = block_decoder(format);
  const size_t row_bytes = kInputs / layout_of(format).block * decoder.block_bytes;
  std::mt19937 random(1);
  std::vector<uint8_t> blocks(kVocabulary * row_bytes), codebook(decoder.codebook_bytes);
  for (uint8_t& byte : blocks) byte = random() & 0xbb;  // so that any two are a finite float16
  for (size_t at = 0; format == Format::mxfp4 && at < blocks.size(); at += decoder.block_bytes) {
    blocks[at] |= 0x70;
    blocks[at] &= 0x7f;
  }
  for (uint8_t& byte : codebook) byte = random() % 3;
  const auto matrix = std::make_shared<Matrix>(device, format, kVocabulary, kInputs);
  matrix->fill(0, BlockRows(format, blocks.data(), kVocabulary, row_bytes, codebook.data(), codebook.size()));
  const Buffer x = buffer(kRows, kInputs), out = buffer(kRows, kVocabulary);
  Program program(device);
  program.linear(x, matrix, out, std::nullopt, false);
  std::vector<float> all;
  for (int start = 0; start < kRows; start += chunk) {
    const int rows = std::min(chunk, kRows - start);
    for (int i = 0; i < rows * kInputs; ++i) x.data[i] = (int(random() % 2001) - 1000) * 1e-3f;
    program.run(Batch({Span{std::vector<int32_t>(rows), 0, {0, 1}, {}, 0}}));
    all.insert(all.end(), out.data, out.row(rows));
  }
  return all;
}

// The logits of one layer for kRows tokens, computed `chunk` rows at a time.
std::vector<float> logits(const std::shared_ptr<Device>& device, Format format, int chunk) {
  if (has_blocks(format)) return block_products(device, format, chunk);
  const Buffer x = buffer(kRows, kHidden), qkv = buffer(kRows, (kHeads + 2 * kKVHeads) * kDim),
               rotations = buffer(kRows, kDim);
  const Buffer attended = buffer(kRows, kHeads * kDim), gated = buffer(kRows, kHeads * kDim / 2),
               out = buffer(kRows, kVocabulary);
  Program program(device);
  program.embed(random_matrix(device, format, kVocabulary, kHidden), x, 2);
  program.layer_norm(x, buffer(1, kHidden, 1.5f), buffer(1, kHidden, 0.1f), 1e-5f, x);
  program.linear(x, random_matrix(device, format, qkv.width, kHidden), qkv, buffer(1, qkv.width, 0.1f), false);
  program.rotations(buffer(1, kDim / 2, 0.3f), 1, 0, {}, rotations);
  program.rope(qkv, rotations, kHeads + kKVHeads, kDim);
  const KVFormat cached = format == Format::float16 ? KVFormat::int16
                          : format == Format::int8  ? KVFormat::int8
                                                    : KVFormat::float32;
  program.attention(qkv, std::make_shared<KVStore>(device, cached, 2, 1, kKVHeads, kDim), 0, {0.25f, 37, 5}, true,
                    buffer(1, kHeads, 0.5f), attended);
  program.gate(attended, Activation::silu, gated);
  program.linear(gated, random_matrix(device, format, kVocabulary, gated.width), out, std::nullopt, false);

  std::vector<float> all;
  for (int start = 0; start < kRows; start += chunk) {
    Span span{{}, start, {1, 0}, {}, 0};
    for (int row = start; row < std::min(kRows, start + chunk); ++row) span.tokens.push_back(row * 37 % kVocabulary);
    for (int node = 0; node + 1 < int(span.tokens.size()); ++node) span.parents.push_back(node - 1);
    program.run(Batch({span}));
    all.insert(all.end(), out.data, out.row(int(span.tokens.size())));
  }
  return all;
}

}  // namespace

int main() {
  const auto portable = std::make_shared<Device>("portable", 1);
  int failures = 0;
  for (const std::string& name : instruction_sets())
    for (int index = 0; index < kFormatCount; ++index) {
      const Format format = Format(index);
      const auto device = std::make_shared<Device>(name, 3);
      const std::vector<float> expected = logits(portable, format, 1), alone = logits(device, format, 1);
      // Rounding activations or a cache to integers magnifies the last bit in which instruction sets differ.
      float tolerance = is_quantised(format) ? 1e-2f : format == Format::float16 || !is_float(format) ? 1e-3f : 1e-5f;
      if (has_blocks(format)) tolerance = 1e-5f * *std::max_element(expected.begin(), expected.end());
      bool agrees = true, invariant = true;
      for (size_t i = 0; i < alone.size(); ++i) agrees &= std::fabs(alone[i] - expected[i]) < tolerance;
      for (int chunk : {2, 3, 4, 5, 6, 7, 12, 13, kRows}) invariant &= logits(device, format, chunk) == alone;
      if (format == Format::int16_compressed) agrees &= logits(device, Format::int16, 1) == alone;
      const SamplingRule rule{0.8f, 50, 0.9f, 0.01f, 17, 3, 1.2f, {1, 2}, {3}, {0.5f}};
      agrees &= rank(*device, expected.data(), kVocabulary, rule, 8).first ==
                rank(*portable, expected.data(), kVocabulary, rule, 8).first;
      std::printf("%s, %s: %s, %s\n", name.c_str(), kFormats[index].name, agrees ? "agrees" : "DISAGREES",
                  invariant ? "row-invariant" : "NOT ROW-INVARIANT");
      failures += !agrees + !invariant;
    }
  return failures != 0;
}
