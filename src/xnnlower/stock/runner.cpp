// Runs one method of a .pte on ExecuTorch's libraries, with no Python. runner.py builds and calls it.
//
//   runner PTE PTD METHOD heap|mmap|dirty CALLS RESULTS
//
// PTD may be empty. "dirty" loads onto the heap, and gives the method memory of the app's own, which is not zeroed.
// CALLS and RESULTS hold lists of values, in 64-bit words: a count, then for each value its tag and content. A tensor's
// content is its scalar type, rank, sizes, dim order, size in bytes, and bytes. After each call, RESULTS also gets the
// process's peak of resident memory so far, in bytes. It starts with that before and after loading.
#include <executorch/extension/module/module.h>
#include <executorch/runtime/core/hierarchical_allocator.h>
#include <executorch/runtime/platform/runtime.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <deque>
#include <fstream>
#include <vector>

#ifndef XNNLOWER_NO_OPTIONS
#include <executorch/runtime/backend/interface.h>
#endif

// Not every wheel has the header.
namespace executorch::extension::threadpool {
class ThreadPool {
 public:
  bool _unsafe_reset_threadpool(uint32_t threads);
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool

namespace {

namespace et = executorch::runtime;
using executorch::extension::Module;

enum Tag : int64_t { kNone, kTensor, kInt, kDouble, kBool };
enum Status { kDone, kDoesNotLoad = 10, kDoesNotRun };
constexpr long kMarker = 0x7e57;  // A system call that does not exist. instruction_counter.c watches for it.
constexpr size_t kOverRead = 128;  // XNNPACK's kernels read past the end of a tensor.
constexpr size_t kDirtyArena = 1 << 24;

template <class Word = int64_t>
Word take(std::istream& file) {
  Word word{};
  file.read(reinterpret_cast<char*>(&word), sizeof word);
  return word;
}

template <class Word = int64_t>
void put(std::ostream& file, std::common_type_t<Word> word) {
  file.write(reinterpret_cast<const char*>(&word), sizeof word);
}

struct OwnedTensor {
  explicit OwnedTensor(std::istream& file) {
    const auto type = static_cast<executorch::aten::ScalarType>(take(file));
    const size_t rank = take(file);
    sizes.resize(rank), strides.resize(rank), order.resize(rank);
    for (auto& size : sizes) size = take(file);
    for (auto& axis : order) axis = take(file);
    int32_t stride = 1;
    for (size_t i = rank; i--; stride *= sizes[order[i]]) strides[order[i]] = stride;
    const size_t length = take(file);
    bytes.resize(length + kOverRead);
    file.read(bytes.data(), length);
    impl.emplace(type, rank, sizes.data(), bytes.data(), order.data(), strides.data());
  }

  std::vector<int32_t> sizes, strides;
  std::vector<uint8_t> order;
  std::vector<char> bytes;
  std::optional<executorch::aten::TensorImpl> impl;
};

et::EValue take_value(std::istream& file, std::deque<OwnedTensor>& tensors) {
  switch (take(file)) {
    case kTensor: return executorch::aten::Tensor(&*tensors.emplace_back(file).impl);
    case kInt: return take(file);
    case kDouble: return take<double>(file);
    case kBool: return take(file) != 0;
    default: return {};
  }
}

void put_value(std::ostream& file, const et::EValue& value) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    put(file, kTensor), put(file, static_cast<int64_t>(tensor.scalar_type())), put(file, tensor.dim());
    for (const auto size : tensor.sizes()) put(file, size);
    for (const auto axis : tensor.dim_order()) put(file, axis);
    put(file, tensor.nbytes());
    file.write(tensor.const_data_ptr<char>(), tensor.nbytes());
  } else if (value.isInt()) {
    put(file, kInt), put(file, value.toInt());
  } else if (value.isDouble()) {
    put(file, kDouble), put<double>(file, value.toDouble());
  } else if (value.isBool()) {
    put(file, kBool), put(file, value.toBool());
  } else {
    put(file, kNone);
  }
}

int64_t peak_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kilobytes;
  }
  return 1024 * kilobytes;
}

// As the Android and Apple builds have it.
void turn_on_weight_cache() {
#ifndef XNNLOWER_NO_OPTIONS
  et::BackendOptions<1> options;
  et::BackendOptionContext context;
  options.set_option("weight_cache_enabled", true);
  ET_CHECK(et::get_backend_class("XnnpackBackend")->set_option(context, options.view()) == et::Error::Ok);
#endif
}

}  // namespace

int main(int, char** arguments) {
  const std::string method = arguments[3], loader = arguments[4];
  std::ifstream calls(arguments[5], std::ios::binary);
  std::ofstream results(arguments[6], std::ios::binary);
  et::runtime_init();
  executorch::extension::threadpool::get_threadpool()->_unsafe_reset_threadpool(1);
  turn_on_weight_cache();

  put(results, peak_bytes());
  Module module(arguments[1], arguments[2], loader == "mmap" ? Module::LoadMode::Mmap : Module::LoadMode::File);
  std::vector<uint8_t> dirt(loader == "dirty" ? 2 * kDirtyArena : 0, 0x7f);
  et::Span<uint8_t> arenas[] = {{dirt.data(), dirt.size() / 2}, {dirt.data() + dirt.size() / 2, dirt.size() / 2}};
  et::HierarchicalAllocator dirty({arenas, 2});
  if (module.load_method(method, dirt.empty() ? nullptr : &dirty) != et::Error::Ok) return kDoesNotLoad;
  put(results, peak_bytes());

  while (calls.peek() != EOF) {
    std::deque<OwnedTensor> tensors;
    std::vector<et::EValue> inputs(take(calls));
    for (auto& input : inputs) input = take_value(calls, tensors);
    syscall(kMarker);
    const auto outputs = module.execute(method, inputs);
    syscall(kMarker);
    if (!outputs.ok()) return kDoesNotRun;
    put(results, outputs->size());
    for (const auto& output : *outputs) put_value(results, output);
    put(results, peak_bytes());
  }
  return kDone;
}
