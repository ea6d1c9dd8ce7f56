// An autograd node that launches kernels with no Python. native.py builds it, and gives it plain data.
// It includes no CUDA header, so a C++ compiler is all that it needs.

#include <dlfcn.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/stl.h>

namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<int64_t>;
using Places = std::vector<int>;

// As in cuda.h.
struct LaunchAttribute { int id, padding, value, rest[15]; };
struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; void* stream; LaunchAttribute* attributes; unsigned count; };
constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;

template <class Function> Function* driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

std::atomic<int64_t> launched;

struct Layout {
  explicit Layout(const Tensor& x)
      : keys(x.key_set()), dtype(x.scalar_type()), device(x.device()), sizes(x.sizes().vec()), strides(x.strides().vec()),
        misalignment(address(x) % 16), requires_grad(x.requires_grad()) {}
  static uintptr_t address(const Tensor& x) { return reinterpret_cast<uintptr_t>(x.const_data_ptr()); }
  bool fits(const Tensor& x) const {
    return x.defined() && x.key_set() == keys && x.scalar_type() == dtype && x.device() == device && x.sizes() == at::IntArrayRef(sizes) &&
           x.strides() == at::IntArrayRef(strides) && x.has_storage() && address(x) % 16 == misalignment && x.requires_grad() == requires_grad;
  }
  c10::DispatchKeySet keys;
  at::ScalarType dtype;
  at::Device device;
  Sizes sizes, strides;
  uintptr_t misalignment;
  bool requires_grad;
};

using Buffer = std::tuple<Sizes, Sizes, at::ScalarType>;
// The function, its grid, threads and shared bytes, whether it may start early, its parameters, and the tensors
// whose addresses they begin with.
using Launch = std::tuple<uintptr_t, unsigned, unsigned, unsigned, bool, std::string, Places>;

// Places count through its inputs, and then its buffers.
struct Pass {
  Pass(const Tensors& examples, std::vector<Buffer> buffers, std::vector<Launch> launches, uintptr_t raw_stream)
      : inputs(examples.begin(), examples.end()), buffers(std::move(buffers)), launches(std::move(launches)),
        stream(gpu()->getStream(examples[0].device())), raw_stream(raw_stream), modes(c10::impl::tls_local_dispatch_key_set()) {}

  static const c10::impl::DeviceGuardImplInterface* gpu() { return c10::impl::getDeviceGuardImpl(at::kCUDA); }

  bool accepts(const Tensors& given) const {
    static const auto current_context = driver<int(void**)>("cuCtxGetCurrent");
    void* context = nullptr;
    current_context(&context);
    const auto now = c10::impl::tls_local_dispatch_key_set();
    if (now.included_ != modes.included_ || now.excluded_ != modes.excluded_) return false;
    return context && !c10::impl::TorchDispatchModeTLS::any_modes_set() && gpu()->getDevice() == stream.device() &&
           gpu()->getStream(stream.device()) == stream &&
           std::equal(inputs.begin(), inputs.end(), given.begin(), given.end(), [](auto& x, auto& y) { return x.fits(y); });
  }

  // Appends the buffers.
  void run(Tensors& tensors) const {
    static const auto launch = driver<int(LaunchConfig*, uintptr_t, void**, void**)>("cuLaunchKernelEx");
    for (const auto& [sizes, strides, dtype] : buffers) {
      tensors.push_back(at::empty_strided(sizes, strides, at::device(stream.device()).dtype(dtype)));
    }
    for (const auto& [function, grid, threads, shared_bytes, early, packed, pointers] : launches) {
      std::string parameters = packed;
      void* start = parameters.data();
      for (size_t n = 0; n < pointers.size(); ++n) static_cast<uintptr_t*>(start)[n] = Layout::address(tensors[pointers[n]]);
      LaunchAttribute attribute{PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1, {}};
      LaunchConfig config{{grid, 1, 1}, {threads, 1, 1}, shared_bytes, reinterpret_cast<void*>(raw_stream), &attribute, early};
      const int status = launch(&config, function, &start, nullptr);
      TORCH_CHECK(!status, "CUDA error ", status, " in a launch of minifuser");
    }
    launched += launches.size();
  }

  std::vector<Layout> inputs;
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  c10::Stream stream;
  uintptr_t raw_stream;
  c10::impl::LocalDispatchKeySet modes;  // such as autocast
};

Tensors pick(const Tensors& tensors, const Places& places) {
  Tensors picked;
  for (int place : places) picked.push_back(place < 0 ? Tensor() : tensors[place]);
  return picked;
}

// The backward pass takes what was saved, and then the gradients. `otherwise` takes those that it refuses.
struct Step : torch::CustomClassHolder {
  Step(Pass forward, Places outputs, Places saved, Pass backward, Places gradients, py::object otherwise)
      : forward(forward), backward(backward), outputs(outputs), saved(saved), gradients(gradients), otherwise(otherwise) {}
  ~Step() override {
    if (!Py_IsInitialized()) { otherwise.release(); return; }
    py::gil_scoped_acquire gil;
    otherwise = py::object();
  }
  Pass forward, backward;
  Places outputs, saved, gradients;
  py::object otherwise;
};

struct Fused : torch::autograd::Function<Fused> {
  static Tensors forward(torch::autograd::AutogradContext* ctx, c10::intrusive_ptr<Step> step, at::TensorList inputs) {
    Tensors tensors = inputs.vec();
    step->forward.run(tensors);
    ctx->save_for_backward(pick(tensors, step->saved));
    ctx->set_materialize_grads(false);
    ctx->saved_data["step"] = c10::IValue::make_capsule(step);
    return pick(tensors, step->outputs);
  }

  static Tensors backward(torch::autograd::AutogradContext* ctx, Tensors upstream) {
    const auto step = c10::static_intrusive_pointer_cast<Step>(ctx->saved_data["step"].toCapsule());
    Tensors tensors = ctx->get_saved_variables(), gradients;
    tensors.insert(tensors.end(), upstream.begin(), upstream.end());
    if (!at::GradMode::is_enabled() && step->backward.accepts(tensors)) {
      step->backward.run(tensors);
      gradients = pick(tensors, step->gradients);
    } else {
      py::gil_scoped_acquire gil;
      for (auto& x : step->otherwise(tensors).cast<std::vector<std::optional<Tensor>>>()) gradients.push_back(x.value_or(Tensor()));
    }
    gradients.insert(gradients.begin(), Tensor());
    return gradients;
  }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::class_<Pass>(module, "Pass").def(py::init<const Tensors&, std::vector<Buffer>, std::vector<Launch>, uintptr_t>());
  py::class_<Step, c10::intrusive_ptr<Step>>(module, "Step")
      .def(py::init([](Pass forward, Places outputs, Places saved, Pass backward, Places gradients, py::object otherwise) {
        return c10::make_intrusive<Step>(forward, outputs, saved, backward, gradients, otherwise);
      }))
      .def("run", [](c10::intrusive_ptr<Step> step, py::args arguments) -> std::optional<Tensors> {
        Tensors inputs;
        for (py::handle x : arguments) {
          if (!THPVariable_CheckExact(x.ptr())) return std::nullopt;
          inputs.push_back(THPVariable_Unpack(x.ptr()));
        }
        if (!at::GradMode::is_enabled() || !step->forward.accepts(inputs)) return std::nullopt;
        return Fused::apply(step, at::TensorList(inputs));
      });
  module.def("launches", [] { return launched.load(); });
}
