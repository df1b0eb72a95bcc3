// Eager mode calls a kernel as a plain function. To put that on a stream too, an entry takes every
// place in which x86-64 passes arguments, and reads them by the kernel's description.
#include <array>
#include <cstring>
#include <deque>
#include <utility>

#include "kernels.h"

namespace {

using Word = uintptr_t;
using Tensors = std::vector<const DenseTensor*>;
constexpr size_t kMostKernels = 1536;

struct Stack {
  Word words[40];
};

class Arguments {
 public:
  Arguments(std::array<Word, 5> words, std::array<double, 8> floats, const Stack& stack)
      : words(words), floats(floats), stack(stack.words) {}

  template <typename T>
  T Next() {
    const void* place = std::is_floating_point_v<T> && used_floats < floats.size()
                            ? static_cast<const void*>(&floats[used_floats++])
                        : !std::is_floating_point_v<T> && used_words < words.size()
                            ? &words[used_words++]
                            : stack++;
    T value;
    std::memcpy(&value, place, sizeof value);
    return value;
  }

  phi::Attribute NextAttribute(phi::AttributeType type) {
    using Type = phi::AttributeType;
    switch (type) {
      case Type::BOOL: return Next<bool>();
      case Type::INT32: return Next<int>();
      case Type::INT64: return Next<int64_t>();
      case Type::FLOAT32: return Next<float>();
      case Type::FLOAT64: return Next<double>();
      case Type::DATA_TYPE: return Next<DataType>();
      case Type::DATA_LAYOUT: return Next<phi::DataLayout>();
      case Type::STRING: return *Next<std::string*>();
      case Type::INT32S: return *Next<std::vector<int>*>();
      case Type::INT64S: return *Next<std::vector<int64_t>*>();
      case Type::FLOAT32S: return *Next<std::vector<float>*>();
      case Type::SCALAR: return *Next<phi::Scalar*>();
      case Type::SCALARS: return *Next<std::vector<phi::Scalar>*>();
      case Type::INT_ARRAY: return *Next<phi::IntArray*>();
      default: throw std::runtime_error("sim: an eager call has an attribute of an unknown type");
    }
  }

 private:
  std::array<Word, 5> words;
  std::array<double, 8> floats;
  const Word* stack;
  size_t used_words = 0, used_floats = 0;
};

auto& kernels = *new std::deque<std::pair<phi::KernelArgsDef, phi::KernelFn>>;

void Dispatch(size_t number, phi::DeviceContext* device, Arguments given) {
  const auto& [definition, launch] = kernels[number];
  phi::KernelContext context(device);
  for (const auto& input : definition.input_defs()) {
    if (input.type_index == typeid(DenseTensor)) {
      context.EmplaceBackInput(given.Next<DenseTensor*>());
    } else if (input.type_index == typeid(Optional)) {
      context.EmplaceBackInput(given.Next<Optional*>()->get_ptr());
    } else {
      const Tensors& list = *given.Next<Tensors*>();
      context.EmplaceBackInputs({list.begin(), list.end()});
    }
  }
  for (const auto& attribute : definition.attribute_defs()) {
    context.EmplaceBackAttr(given.NextAttribute(attribute.type_index));
  }
  for (const auto& output : definition.output_defs()) {
    if (output.type_index == typeid(DenseTensor*)) {
      context.EmplaceBackOutput(given.Next<DenseTensor*>());
    } else {
      const auto& list = *given.Next<std::vector<DenseTensor*>*>();
      context.EmplaceBackOutputs({list.begin(), list.end()});
    }
  }
  launch(&context);
}

template <size_t number>
void Entry(phi::DeviceContext* device, Word a, Word b, Word c, Word d, Word e, double s, double t,
           double u, double v, double w, double x, double y, double z, Stack stack) {
  Dispatch(number, device, Arguments({a, b, c, d, e}, {s, t, u, v, w, x, y, z}, stack));
}

template <size_t... numbers>
void* EntryAt(size_t number, std::index_sequence<numbers...>) {
  static const std::array entries{reinterpret_cast<void*>(&Entry<numbers>)...};
  return entries.at(number);
}

}  // namespace

void* EagerEntry(const phi::KernelArgsDef& arguments, phi::KernelFn launch) {
  for (const auto& input : arguments.input_defs()) {
    const auto& type = input.type_index;
    if (type != typeid(DenseTensor) && type != typeid(Optional) && type != typeid(Tensors) &&
        type != typeid(std::vector<const phi::TensorBase*>)) {
      return nullptr;
    }
  }
  kernels.emplace_back(arguments, launch);
  return EntryAt(kernels.size() - 1, std::make_index_sequence<kMostKernels>());
}
