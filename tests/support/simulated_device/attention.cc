// A stand-in for flash attention, without dropout. Like CUDA's, it takes only 16-bit operands of
// [rows, tokens, heads, size], and a mask with as many rows.
#include <cmath>
#include <vector>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"

namespace {

using phi::DenseTensor;
using Half = phi::dtype::float16;
using Mask = paddle::optional<DenseTensor>;

// Calls `use(query, keys, weights)` for each query, with the offsets of its vector and its keys'.
template <typename Use>
void ForEachQuery(const DenseTensor& q, const DenseTensor& k, const Mask& mask, bool causal, Use use) {
  const int64_t rows = q.dims()[0], queries = q.dims()[1], heads = q.dims()[2], size = q.dims()[3];
  const int64_t length = k.dims()[1], groups = k.dims()[2];
  if (mask && mask->dims() != common::make_ddim({rows, 1, queries, length})) {
    throw std::runtime_error("the mask does not fit");
  }
  for (int64_t n = 0; n < rows * queries * heads; ++n) {
    const int64_t row = n / heads / queries, token = n / heads % queries;
    std::vector<int64_t> keys;
    std::vector<double> weights;
    double total = 0;
    for (int64_t j = 0; j < (causal ? token + 1 + length - queries : length); ++j) {
      keys.push_back(((row * length + j) * groups + n % heads / (heads / groups)) * size);
      double score = 0;
      for (int64_t i = 0; i < size; ++i) {
        score += float(q.data<Half>()[n * size + i]) * float(k.data<Half>()[keys.back() + i]);
      }
      const float bias = mask ? float(mask->data<Half>()[n / heads * length + j]) : 0;
      total += weights.emplace_back(std::exp(score / std::sqrt(size) + bias));
    }
    for (double& weight : weights) weight /= total;
    use(n * size, keys, weights);
  }
}

template <typename T, typename Context>
void Forward(const Context& device, const DenseTensor& q, const DenseTensor& k,
             const DenseTensor& v, const Mask&, const Mask& mask, float, bool causal, bool, bool,
             const std::string&, DenseTensor* out, DenseTensor*, DenseTensor* lse,
             DenseTensor* seed) {
  T* result = device.template Alloc<T>(out);
  device.template Alloc<float>(&lse->Resize({1}));
  device.template HostAlloc<int64_t>(&seed->Resize({2}));
  device.Wait();
  ForEachQuery(q, k, mask, causal, [&](int64_t query, auto& keys, auto& weights) {
    for (int64_t i = 0; i < q.dims()[3]; ++i) {
      double sum = 0;
      for (size_t j = 0; j < keys.size(); ++j) sum += weights[j] * float(v.data<T>()[keys[j] + i]);
      result[query + i] = T(sum);
    }
  });
}

template <typename T, typename Context>
void Backward(const Context& device, const DenseTensor& q, const DenseTensor& k,
              const DenseTensor& v, const DenseTensor& out, const DenseTensor&, const DenseTensor&,
              const Mask& mask, const DenseTensor& out_grad, float, bool causal, DenseTensor* dq,
              DenseTensor* dk, DenseTensor* dv) {
  std::vector<double> of_q(q.numel()), of_k(k.numel()), of_v(v.numel());
  const int64_t size = q.dims()[3];
  device.Wait();
  ForEachQuery(q, k, mask, causal, [&](int64_t query, auto& keys, auto& weights) {
    const T* gradient = out_grad.data<T>() + query;
    for (size_t j = 0; j < keys.size(); ++j) {
      double of_score = 0;
      for (int64_t i = 0; i < size; ++i) {
        const float gap = float(v.data<T>()[keys[j] + i]) - float(out.data<T>()[query + i]);
        of_score += weights[j] * float(gradient[i]) * gap / std::sqrt(size);
      }
      for (int64_t i = 0; i < size; ++i) {
        of_q[query + i] += of_score * float(k.data<T>()[keys[j] + i]);
        of_k[keys[j] + i] += of_score * float(q.data<T>()[query + i]);
        of_v[keys[j] + i] += weights[j] * float(gradient[i]);
      }
    }
  });
  for (auto [tensor, sums] : {std::pair(dq, &of_q), std::pair(dk, &of_k), std::pair(dv, &of_v)}) {
    if (!tensor) continue;
    T* target = device.template Alloc<T>(tensor);
    for (double sum : *sums) *target++ = T(sum);
  }
}

}  // namespace

PD_REGISTER_PLUGIN_KERNEL(flash_attn, sim, ALL_LAYOUT, Forward, Half) {}
PD_REGISTER_PLUGIN_KERNEL(flash_attn_grad, sim, ALL_LAYOUT, Backward, Half) {
  kernel->InputAt(5).SetBackend(phi::Backend::ALL_BACKEND);
}
