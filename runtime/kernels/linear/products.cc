// Rounds or copies the inputs of products, and cuts their outputs into tiles.
#include "linear/products.h"

namespace tensorsmith::linear {
namespace {

// Work is counted in multiplications. Less than this is done sooner than other threads could join in.
constexpr int64_t kSharedWork = 1 << 19;
// Reading a weight costs about as much as multiplying it by this many rows.
constexpr int64_t kReadingRows = 3;
// Tiles are narrowed until there are this many, so that threads finish together, but keep this much work.
constexpr int64_t kEnoughTiles = 64, kTileWork = 1 << 17;
// How many input values one task rounds or scales.
constexpr int64_t kValuesPerTask = 1 << 14;

class Products {
 public:
  Products(const ort::Call& call, const Kernels& kernels, Product* products, int64_t count)
      : call_(call),
        kernels_(kernels),
        begin_(products),
        end_(products + count),
        weights_(products->job.weights) {
    for (Product* product = begin_; product < end_; ++product) {
      product->first_row = rows_;
      rows_ += product->rows;
    }
  }

  void run_floats() {
    if (!begin_->job.sources && !begin_->job.input_scale) return multiply(kernels_.multiply_floats);
    const int64_t inputs = weights_.inputs;
    const Buffer<float> copies(rows_ * inputs);
    for_rows([&](const Product& product, int64_t first, int64_t last) {
      const Job& job = product.job;
      for (int64_t row = first; row < last; ++row) {
        const float* from = job.x + (job.sources ? job.sources[row] : row) * inputs;
        float* to = copies.get() + (product.first_row + row) * inputs;
        for (int64_t i = 0; i < inputs; ++i) to[i] = job.input_scale ? from[i] * job.input_scale[i] : from[i];
      }
    });
    for (Product* product = begin_; product < end_; ++product)
      product->job.x = copies.get() + product->first_row * inputs;
    multiply(kernels_.multiply_floats);
  }

  void run_integers() {
    const Buffer<uint8_t> codes(rows_ * weights_.depth);
    const Buffer<float> scales(rows_ * weights_.blocks);
    const Buffer<int32_t> starts(rows_ * weights_.blocks);
    for (Product* product = begin_; product < end_; ++product) {
      const int64_t row = product->first_row;
      product->job.rounded = {codes.get() + row * weights_.depth, scales.get() + row * weights_.blocks,
                              starts.get() + row * weights_.blocks};
    }
    for_rows([&](const Product& product, int64_t first, int64_t last) {
      kernels_.round_rows(product.job, first, last);
    });
    multiply(kernels_.multiply_integers);
  }

 private:
  // Calls `task(product, index)` for each of a product's `tasks_of(product)` tasks.
  template <class Count, class Task>
  void for_tasks(bool shared, Count tasks_of, Task task) {
    int64_t tasks = 0;
    for (Product* product = begin_; product < end_; ++product) {
      product->first_task = tasks;
      tasks += tasks_of(*product);
    }
    call_.for_each(tasks, shared, [&](int64_t index) {
      const Product& product = std::partition_point(
          begin_, end_, [&](const Product& each) { return each.first_task <= index; })[-1];
      task(product, index - product.first_task);
    });
  }

  // Calls `task(product, first, last)` on ranges of each product's rows.
  template <class Task>
  void for_rows(Task task) {
    const int64_t each = divide_up(kValuesPerTask, weights_.inputs + 1);
    for_tasks(
        rows_ > 2 * each, [&](const Product& product) { return divide_up(product.rows, each); },
        [&](const Product& product, int64_t index) {
          task(product, index * each, std::min(product.rows, (index + 1) * each));
        });
  }

  void multiply(void (*kernel)(const Job&, const Tile&)) {
    auto bands_of = [](const Product& product) { return divide_up(product.rows, kTileRows); };
    int64_t all_bands = 0;
    for (const Product* product = begin_; product < end_; ++product) all_bands += bands_of(*product);
    const int64_t panels = weights_.panels, panel_width = 2 * kernels_.lanes;
    const int64_t panel_work = (rows_ / all_bands + kReadingRows) * (weights_.depth + 1) * panel_width;
    const int64_t wanted = std::max(all_bands * panels / kEnoughTiles, divide_up(kTileWork, panel_work));
    const int64_t tile_panels = std::min(wanted, kTileColumns / panel_width);

    // A thread tends to get neighbouring tasks, so those share their weights.
    for_tasks(
        all_bands * panels * panel_work >= kSharedWork,
        [&](const Product& product) { return bands_of(product) * divide_up(panels, tile_panels); },
        [&](const Product& product, int64_t index) {
          const int64_t bands = bands_of(product), row = index % bands * kTileRows,
                        panel = index / bands * tile_panels;
          kernel(product.job, {row, std::min(kTileRows, product.rows - row), panel,
                               std::min(tile_panels, panels - panel)});
        });
  }

  const ort::Call& call_;
  const Kernels& kernels_;
  Product *const begin_, *const end_;
  const Weights& weights_;
  int64_t rows_ = 0;
};

}  // namespace

void compute(const ort::Call& call, const Kernels& kernels, Product* products, int64_t count) {
  Products all(call, kernels, products, count);
  products->job.weights.rounds_input ? all.run_integers() : all.run_floats();
}

}  // namespace tensorsmith::linear
