// Wheels before 1.5 export ExecuTorch's Module but lack its header. This declares what the runner calls.
#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/event_tracer.h>
#include <executorch/runtime/core/memory_allocator.h>
#include <executorch/runtime/core/result.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace executorch::runtime {
class HierarchicalAllocator;
class LoadBackendOptionsMap;
struct Kernel { void* name; };
}  // namespace executorch::runtime

namespace executorch::extension::module {

class Module {
  using Allocator = std::unique_ptr<runtime::MemoryAllocator>;
  using Tracer = std::unique_ptr<runtime::EventTracer>;

 public:
  enum class LoadMode { File, Mmap };
#if MINOR_VERSION < 1
  Module(const std::string&, const std::string&, LoadMode, Tracer = {});
#elif MINOR_VERSION < 3
  Module(const std::string&, const std::string&, LoadMode, Tracer = {}, Allocator = {}, Allocator = {});
#else
  Module(const std::string&, const std::string&, LoadMode, Tracer = {}, Allocator = {}, Allocator = {}, bool = false);
#endif
#if MINOR_VERSION < 3
  runtime::Error load_method(const std::string&, runtime::HierarchicalAllocator* = {}, runtime::EventTracer* = {});
#else
  runtime::Error load_method(const std::string&, runtime::HierarchicalAllocator* = {}, runtime::EventTracer* = {},
                             const runtime::LoadBackendOptionsMap* = {}, std::vector<runtime::Kernel> = {});
#endif
  runtime::Result<std::vector<runtime::EValue>> execute(const std::string&, const std::vector<runtime::EValue>&);

 private:
  alignas(16) char members_[4096];
};

}  // namespace executorch::extension::module

namespace executorch::extension {
using module::Module;
}
