// Times attention and matrix products by themselves, on one thread.
//
//   make kernel-bench ISA=avx2 ARGS="attention 8192"
//   make kernel-bench ARGS="products Q4_K"
#include <cstdio>
#include <ctime>
#include <numeric>
#include <random>

#include "runtime/gguf_blocks.h"
#include "runtime/program.h"

using namespace forerun;

namespace {

constexpr int kRows[] = {1, 2, 4, 6, 8, 12, 16, 256};
constexpr size_t kBeyondCaches = 200 << 20;  // bytes that a pass reads, so that they come from memory

Buffer random_buffer(int rows, int width) {
  const auto memory = map_memory(sizeof(float) * rows * width);
  const Buffer buffer{reinterpret_cast<float*>(memory.get()), rows, width, memory};
  std::mt19937 random(rows);
  std::normal_distribution<float> normal;
  std::generate_n(buffer.data, size_t(rows) * width, [&] { return normal(random); });
  return buffer;
}

// Processor time, and the least of a few runs, since other work can only slow one down.
double seconds(Program& program, const Batch& batch) {
  double least = 1e9, total = 0;
  for (int run = 0; run < 3 || (run < 50 && total < 0.25); ++run) {
    const std::clock_t start = std::clock();
    program.run(batch);
    const double taken = double(std::clock() - start) / CLOCKS_PER_SEC;
    least = std::min(least, taken);
    total += taken;
  }
  return least;
}

template <class Rate> void print_rates(const char* name, const Rate& rate) {
  std::printf("%-17s", name);
  for (const int rows : kRows) std::printf("%7.0f", rate(rows) / 1e9);
  std::printf("\n");
  std::fflush(stdout);
}

// Few rows are a chain of draft tokens, and many are a chunk of a prompt.
void time_attention(const std::shared_ptr<Device>& device, int context, int heads, int kv_heads, int dim) {
  const std::pair<const char*, KVFormat> formats[] = {
      {"float32", KVFormat::float32}, {"int16", KVFormat::int16}, {"int8", KVFormat::int8}};
  const Buffer qkv = random_buffer(256, (heads + 2 * kv_heads) * dim), out = random_buffer(256, heads * dim);
  std::vector<int32_t> pages((context + 256) / kPageSlots + 1);
  std::iota(pages.begin(), pages.end(), 0);
  for (const auto& format : formats) {
    const int layers = int(kBeyondCaches / (pages.size() * KVStore::page_bytes(format.second, 1, kv_heads, dim))) + 1;
    const auto store = std::make_shared<KVStore>(device, format.second, int(pages.size()), layers, kv_heads, dim);
    Program fill(device), every_layer(device), two_layers(device);
    for (int layer = 0; layer < layers; ++layer) {
      fill.cache_kv(qkv, store, layer);
      every_layer.attention(qkv, store, layer, {0.1f, 0, 0}, true, std::nullopt, out);
      if (layer < 2) two_layers.attention(qkv, store, layer, {0.1f, 0, 0}, true, std::nullopt, out);
    }
    for (int start = 0; start < context; start += 256)
      fill.run(Batch({Span{std::vector<int32_t>(256), start, pages, {}, 0}}));
    print_rates(format.first, [&](int rows) {
      Span span{std::vector<int32_t>(rows), context, pages, std::vector<int32_t>(rows < 256 ? rows - 1 : 0), 0};
      std::iota(span.parents.begin(), span.parents.end(), -1);
      const double each = 2. * rows * (context + (rows + 1) / 2.) * heads * dim;
      return rows < 256 ? each * layers / seconds(every_layer, Batch({span}))
                        : each * std::min(layers, 2) / seconds(two_layers, Batch({span}));
    });
  }
}

std::shared_ptr<Matrix> random_matrix(const std::shared_ptr<Device>& device, Format format, int outputs, int inputs) {
  const auto matrix = std::make_shared<Matrix>(device, format, outputs, inputs);
  std::minstd_rand random;
  if (!has_blocks(format)) {
    const Format source = is_float(format) ? format : Format::bfloat16;
    std::vector<uint16_t> halves(size_t(outputs) * inputs * element_bytes(source) / 2);
    for (uint16_t& half : halves) half = (random() & 0x81ff) | 0x3c00;
    matrix->fill(0, FloatRows{halves.data(), source, size_t(outputs), size_t(inputs)});
    return matrix;
  }
  const BlockDecoder& decoder = block_decoder(format);
  const size_t row_bytes = inputs / layout_of(format).block * decoder.block_bytes;
  std::vector<uint8_t> blocks(outputs * row_bytes), codebook(decoder.codebook_bytes);
  for (uint8_t& byte : blocks) byte = (random() & 0xab) | 0x10;  // so that any two are a normal float16
  matrix->fill(0, BlockRows(format, blocks.data(), outputs, row_bytes, codebook.data(), codebook.size()));
  return matrix;
}

void time_products(const std::shared_ptr<Device>& device, Format format, int outputs, int inputs) {
  const Buffer x = random_buffer(256, inputs), out = random_buffer(256, outputs);
  Program all(device), two(device);
  int count = 0;
  for (size_t bytes = 0; bytes < kBeyondCaches || count < 2; ++count) {
    const auto matrix = random_matrix(device, format, outputs, inputs);
    all.linear(x, matrix, out, std::nullopt, false);
    if (count < 2) two.linear(x, matrix, out, std::nullopt, false);
    bytes += matrix->bytes;
  }
  print_rates(kFormats[int(format)].name, [&](int rows) {
    const Batch batch({Span{std::vector<int32_t>(rows), 0, std::vector<int32_t>(8), {}, 0}});
    return 1. * rows * outputs * inputs * (rows < 256 ? count / seconds(all, batch) : 2 / seconds(two, batch));
  });
}

}  // namespace

int main(int count, char** given) {
  const std::vector<std::string> words(given + 1, given + count);
  const auto number = [&](size_t index, int usual) { return index < words.size() ? std::stoi(words[index]) : usual; };
  const auto named = [&](const FormatInfo& info) {
    return (info.layout.block || !info.quantised) && info.name == words[2];
  };
  const FormatInfo* format = words.size() > 2 ? std::find_if(kFormats, std::end(kFormats), named) : std::end(kFormats);
  if (words.size() < 2 || (words[1] != "attention" && (words[1] != "products" || format == std::end(kFormats)))) {
    std::puts("kernel_bench ISA attention [CONTEXT HEADS KV_HEADS DIM]\nkernel_bench ISA products FORMAT [OUTPUTS "
              "INPUTS]");
    return 1;
  }
  const auto device = std::make_shared<Device>(words[0] == "best" ? instruction_sets()[0] : words[0], 1);
  std::printf("%s: billions of multiply-adds a second\n%-17s", device->kernels.name, "rows");
  for (const int rows : kRows) std::printf("%7d", rows);
  std::printf("\n");
  if (words[1] == "attention") time_attention(device, number(2, 8192), number(3, 16), number(4, 4), number(5, 128));
  else time_products(device, Format(format - kFormats), number(3, 11008), number(4, 2048));
}
