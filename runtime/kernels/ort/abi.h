// The few parts of ONNX Runtime's C interface that we use, as they stand at API version 17.
// Its function table only ever grows, so an entry's index is the same in every later release.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorsmith::ort {

constexpr uint32_t kApiVersion = 17;

struct Api;
struct Domain;
struct KernelContext;
struct KernelInfo;
struct SessionOptions;
struct Status;
struct TensorInfo;
struct Value;

enum class Code : int { kFail = 1, kInvalidArgument = 2, kInvalidGraph = 10 };
enum class Type : int {
  kAny = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kHalf = 10
};
enum class Presence : int { kRequired, kOptional, kVariadic };

struct ApiBase {
  const Api* (*get_api)(uint32_t version);
  const char* (*get_version)();
};

struct CustomOp {
  using Self = const CustomOp*;
  uint32_t version;
  void* create_without_status;
  const char* (*name)(Self);
  const char* (*provider)(Self);
  Type (*input_type)(Self, size_t);
  size_t (*input_count)(Self);
  Type (*output_type)(Self, size_t);
  size_t (*output_count)(Self);
  void* compute_without_status;
  void (*destroy)(void* kernel);
  Presence (*input_presence)(Self, size_t);
  Presence (*output_presence)(Self, size_t);
  int (*input_memory)(Self, size_t);
  int (*fewest_variadic_inputs)(Self);
  int (*variadic_inputs_alike)(Self);
  int (*fewest_variadic_outputs)(Self);
  int (*variadic_outputs_alike)(Self);
  Status* (*create)(Self, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, KernelContext*);
  void* infer_shapes;
  int (*first_version)(Self);
  int (*last_version)(Self);
};

template <size_t Index, class Signature>
struct Entry {
  static constexpr size_t kIndex = Index;

  template <class... Arguments>
  auto operator()(const Api* api, Arguments... arguments) const {
    return reinterpret_cast<Signature* const*>(api)[kIndex](arguments...);
  }
};

// Each has the name of its member of `OrtApi`.
constexpr Entry<0, Status*(Code, const char*)> CreateStatus;
constexpr Entry<2, const char*(const Status*)> GetErrorMessage;
constexpr Entry<26, Status*(const char*, Domain**)> CreateCustomOpDomain;
constexpr Entry<27, Status*(Domain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Entry<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
constexpr Entry<51, Status*(const Value*, void**)> GetTensorMutableData;
constexpr Entry<60, Status*(const TensorInfo*, Type*)> GetTensorElementType;
constexpr Entry<61, Status*(const TensorInfo*, size_t*)> GetDimensionsCount;
constexpr Entry<62, Status*(const TensorInfo*, int64_t*, size_t)> GetDimensions;
constexpr Entry<65, Status*(const Value*, TensorInfo**)> GetTensorTypeAndShape;
constexpr Entry<85, Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float;
constexpr Entry<86, Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Entry<87, Status*(const KernelInfo*, const char*, char*, size_t*)> KernelInfoGetAttribute_string;
constexpr Entry<90, Status*(const KernelContext*, size_t, const Value**)> KernelContext_GetInput;
constexpr Entry<91, Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)> KernelContext_GetOutput;
constexpr Entry<93, void(Status*)> ReleaseStatus;
constexpr Entry<99, void(TensorInfo*)> ReleaseTensorTypeAndShapeInfo;
constexpr Entry<163, Status*(const KernelInfo*, const char*, int64_t*, size_t*)>
    KernelInfoGetAttributeArray_int64;
constexpr Entry<230, Status*(const KernelInfo*, size_t*)> KernelInfo_GetInputCount;
constexpr Entry<231, Status*(const KernelInfo*, size_t*)> KernelInfo_GetOutputCount;
constexpr Entry<232, Status*(const KernelInfo*, size_t, char*, size_t*)> KernelInfo_GetInputName;
constexpr Entry<249, Status*(const KernelInfo*, size_t, int*, const Value**)>
    KernelInfoGetConstantInput_tensor;
constexpr Entry<274, Status*(const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor;

}  // namespace tensorsmith::ort
