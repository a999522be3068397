// oneDNN primitives that any thread can run, on XLA's threads.
#pragma once

#include <initializer_list>
#include <oneapi/dnnl/dnnl.hpp>
#include <span>
#include <string>

#include "runtime/array.h"
#include "runtime/threads.h"

namespace jax_mkl {

const dnnl::engine& Engine();

// data_type::undef for a dtype that oneDNN does not compute in.
dnnl::memory::data_type ToOneDnn(DType dtype);

// Dense, with the channels innermost. `dims` is in oneDNN's order: batch, channels, spatial axes.
dnnl::memory::desc ChannelsLast(const dnnl::memory::dims& dims, DType dtype);

// Every descriptor starts from these: plans are shared, so they cannot own their scratch memory.
dnnl::primitive_attr SharedAttributes();

// oneDNN fixes how it splits the work when a descriptor is made. This sets the number of threads
// for descriptors that this thread makes from now on; run them with as many.
void PlanForThreads(int count);

struct Argument {
  int id;  // DNNL_ARG_*
  const void* data;
};

class Primitive {
 public:
  Primitive() = default;
  // `ids` are the arguments that Run may be given. An empty descriptor gives an empty primitive.
  Primitive(const dnnl::primitive_desc_base& descriptor, std::initializer_list<int> ids);

  explicit operator bool() const { return static_cast<bool>(primitive_); }
  const std::string& name() const { return name_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // Arguments with no data are left out. Inside Threads::For, pass Threads() and a part of a
  // Scratch; otherwise `scratch` may be null, and is then borrowed for the call.
  void Run(const Threads& threads, std::initializer_list<Argument> arguments,
           void* scratch = nullptr) const;

 private:
  dnnl::primitive primitive_;
  std::vector<std::pair<int, dnnl::memory::desc>> layouts_;
  std::string name_;
  int64_t scratch_bytes_ = 0;
};

const char* ThreadingRuntime();

}  // namespace jax_mkl
