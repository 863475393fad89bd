// Gives a CPU build of torch a "cuda" device whose memory is the host's.
//
// Here is what Python cannot reach (torch's device guard, allocators and hooks) and what runs for every op
// (the race check, and the CPU's kernel on the same memory). All that is rare is in kernels.py.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using namespace c10;
using at::Tensor;

static const Device GPU(kCUDA, 0);
static thread_local StreamId current_stream = 0;  // autograd sets it on its device thread, as on a GPU
static int64_t capture = 0;                       // the number of the capture in progress, if any
static PyObject *race_error, *launch_counts;

// Memory

using Clock = std::map<StreamId, int64_t>;  // for each stream, how many of its ops are known to be done
struct Use {
  int64_t time;
  std::string name;
};
struct Uses {  // by one stream
  int64_t latest = 0;
  std::map<std::tuple<int64_t, int64_t, bool>, Use> by_range;  // first byte, end, whether it wrote
};
struct Block {
  void* data;
  int64_t capture;
  std::map<StreamId, Uses> uses;
};

static void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  std::free(block->data);
  delete block;
}

static Block* block_of(const Storage& storage) { return storage.data_ptr().cast_context<Block>(free_block); }

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = bytes ? std::aligned_alloc(512, (bytes + 511) / 512 * 512) : nullptr;
    if (bytes) std::memset(data, 0xFF, bytes);  // NaN in every float format
    return {data, new Block{data, capture, {}}, free_block, GPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} device_memory;

static std::map<const char*, size_t> pinned;
static std::mutex pinned_lock;

static void pin(int64_t address, int64_t bytes) {  // no bytes: unpin
  std::lock_guard guard(pinned_lock);
  if (bytes) pinned[(char*)address] = bytes;
  else pinned.erase((char*)address);
}

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = std::aligned_alloc(512, bytes / 512 * 512 + 512);
    pin((int64_t)data, bytes + 1);
    return {data, data, [](void* freed) { pin((int64_t)freed, 0); std::free(freed); }, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} pinned_memory;

static Tensor empty_strided(IntArrayRef size, IntArrayRef stride, ScalarType dtype) {
  return at::detail::empty_strided_generic(size, stride, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype);
}

// The same memory as a CPU tensor, which keeps the storage alive.
static Tensor on_host(const Tensor& tensor) {
  auto* kept = new Storage(tensor.storage());
  DataPtr data(kept->mutable_data(), kept, [](void* storage) { delete (Storage*)storage; }, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), kept->nbytes(), std::move(data), nullptr, false);
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

static Tensor to_device(const Tensor& tensor) {
  Tensor copy = empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (tensor.numel()) std::memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), copy.storage().nbytes());
  return copy;
}

static void resize(Storage storage, int64_t bytes) {
  DataPtr fresh = device_memory.allocate(bytes);
  if (size_t kept = std::min<size_t>(bytes, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

static void place(const Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
}

// The order of streams, by vector clocks. The GIL guards them.

static constexpr StreamId HOST = -1;
static std::map<StreamId, Clock> clocks;

static void learn(StreamId stream, const Clock& done) {
  Clock& clock = clocks[stream];
  for (auto& [other, time] : done) clock[other] = std::max(clock[other], time);
}

[[noreturn]] static void race(const std::string& message) {
  PyErr_SetString(race_error, message.c_str());
  throw py::error_already_set();
}

static void check_use(const std::string& name, StreamId stream, const Tensor& tensor, bool writes) {
  if (!tensor.is_cuda() || !tensor.numel()) return;
  int64_t span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) span += (tensor.size(dim) - 1) * tensor.stride(dim);
  int64_t first = tensor.storage_offset() * tensor.itemsize(), end = first + span * tensor.itemsize();
  if (end > (int64_t)tensor.storage().nbytes()) race(name + " uses freed memory");
  Block* block = block_of(tensor.storage());
  if (!block) return;
  Clock& clock = clocks[stream];
  for (auto& [other, uses] : block->uses) {
    int64_t done = clock[other];
    if (other == stream || done >= uses.latest) continue;
    for (auto& [range, use] : uses.by_range) {
      auto [other_first, other_end, wrote] = range;
      if ((writes || wrote) && other_first < end && first < other_end && done < use.time)
        race(str(name, " on stream ", stream, " races with ", use.name, " on stream ", other));
    }
  }
  Uses& own = block->uses[stream];
  own.latest = clock[stream];
  own.by_range[{first, end, writes}] = {own.latest, name};
}

// Puts an op on a stream. It starts after all that the host has waited for.
static void enqueue(
    const std::string& name, StreamId stream, const std::vector<Tensor>& reads, const std::vector<Tensor>& writes) {
  learn(stream, clocks[HOST]);
  clocks[stream][stream]++;
  for (auto& tensor : reads) check_use(name, stream, tensor, false);
  for (auto& tensor : writes) check_use(name, stream, tensor, true);
}

// Kernels

static const DispatchKeySet CPU_KERNEL(DispatchKey::CPU), PYTHON_KERNEL(DispatchKey::PrivateUse3);

template <class Function>
static IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

static void view_kernel(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(CPU_KERNEL, stack); }

// The common case of `kernels.run`, which takes captures, outputs to resize and operands on the host.
static void common_kernel(const OperatorHandle& op, Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const std::string name = op.schema().name().substr(std::strlen("aten::"));
  const size_t base = stack->size() - arguments.size();
  std::vector<Tensor> reads, writes;
  std::vector<std::pair<Tensor, Tensor>> views;
  Stack operands;
  bool common = !capture;
  for (size_t i = 0; i < arguments.size(); i++) {
    const IValue& value = (*stack)[base + i];
    const bool written = arguments[i].alias_info() && arguments[i].alias_info()->isWrite();
    operands.push_back(value.isDevice() ? IValue(Device(kCPU)) : map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) {
        common &= !tensor.dim() && !written && name != "copy_";
        return tensor;
      }
      common &= !written || tensor.numel();
      (written ? writes : reads).push_back(tensor);
      return views.emplace_back(on_host(tensor), tensor).first;
    }));
  }
  if (!common) return op.redispatchBoxed(PYTHON_KERNEL, stack);
  {
    py::gil_scoped_acquire gil;
    py::handle counts(launch_counts);
    counts[name.c_str()] = counts[name.c_str()].cast<int64_t>() + 1;
    enqueue(name, current_stream, reads, writes);
  }
  {
    impl::ExcludeDispatchKeyGuard plain(autocast_dispatch_keyset | python_ks);
    op.redispatchBoxed(CPU_KERNEL, &operands);
  }
  stack->resize(base);
  for (auto& result : operands)
    stack->push_back(map_tensors(result, [&](const Tensor& tensor) {
      for (auto& [view, original] : views)
        if (view.is_same(tensor)) return original;
      return to_device(tensor);
    }));
}

static Tensor empty_kernel(
    IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device>,
    std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

static Tensor empty_strided_kernel(
    IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device>, std::optional<bool>) {
  return empty_strided(size, stride, dtype_or_default(dtype));
}

static torch::Library& library() {
  static auto* made = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  return *made;
}

template <void (*kernel)(const OperatorHandle&, Stack*)>
static void add_kernel(const std::string& op) {
  library().impl(op.c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
}

// What torch asks of a device

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::UNSAFE, GPU, current_stream); }
  Stream getDefaultStream(Device) const override { return Stream(Stream::UNSAFE, GPU, 0); }
  Stream exchangeStream(Stream stream) const override {
    return Stream(Stream::UNSAFE, GPU, std::exchange(current_stream, stream.id()));
  }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* pointer) const override {
    std::lock_guard guard(pinned_lock);
    auto at = pinned.upper_bound((const char*)pointer);
    return at != pinned.begin() && (--at, (const char*)pointer < at->first + at->second);
  }
};

static void install(py::object race, py::object launches) {
  race_error = race.release().ptr();
  launch_counts = launches.release().ptr();
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new Guard);
  SetAllocator(kCUDA, &device_memory);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // torch has cached its stub
  library().impl("empty.memory_format", empty_kernel).impl("empty_strided", empty_strided_kernel);
}

PYBIND11_MODULE(_simcuda, module) {
  module.attr("HOST") = HOST;
  module.def("install", install)
      .def("add_common_kernel", add_kernel<common_kernel>)
      .def("add_view_kernel", add_kernel<view_kernel>)
      .def("empty_strided", empty_strided)
      .def("on_host", on_host)
      .def("to_device", to_device)
      .def("resize", resize)
      .def("place", place)
      .def("pin", pin)
      .def("enqueue", enqueue)
      .def("learn", learn)
      .def("clock", [](StreamId stream) { return clocks[stream]; })
      .def("all_clocks", [] { return clocks; })
      .def("current_stream", [] { return current_stream; })
      .def("exchange_stream", [](StreamId stream) { return std::exchange(current_stream, stream); })
      .def("set_capture", [](int64_t number) { capture = number; })
      .def("capture_of", [](Storage storage) { return block_of(storage) ? block_of(storage)->capture : 0; });
}
