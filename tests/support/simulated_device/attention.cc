// Stand-ins for CUDA's attention kernels, without dropout. Operands are [rows, tokens, heads, size].
#include <cmath>
#include <functional>

#include "kernels.h"

namespace {

using Host = phi::CPUContext;
// What is added to the score of a row, a head, a query and a key.
using Bias = std::function<float(int64_t, int64_t, int64_t, int64_t)>;

struct Attention {
  const DenseTensor &q, &k, &v;
  float scale;  // the usual one if negative
  bool causal;
  Bias bias;
  bool aligns_last = true;  // a causal mask ends at the last key, or else starts at the first

  // Calls `use(query, sum, keys, scores)` with the offsets of the vectors and of the log-sum-exp.
  template <typename Use>
  void ForEachQuery(const DenseTensor& sums, Use use) {
    const int64_t queries = q.dims()[1], heads = q.dims()[2], size = q.dims()[3];
    const int64_t length = k.dims()[1], groups = k.dims()[2];
    Require(q.dims()[0] == k.dims()[0] && heads % groups == 0 && k.dims() == v.dims(),
            "q, k and v do not fit");
    Require(sums.dims()[0] == q.dims()[0] && sums.dims()[1] == heads && sums.dims()[2] >= queries,
            "the log-sum-exp does not fit");
    if (scale < 0) scale = 1 / std::sqrt(size);
    const float *qs = q.data<float>(), *ks = k.data<float>();
    for (int64_t n = 0; n < q.numel() / size; ++n) {
      const int64_t row = n / heads / queries, token = n / heads % queries, head = n % heads;
      const int64_t seen = causal ? token + 1 + (aligns_last ? length - queries : 0) : length;
      std::vector<int64_t> keys;
      std::vector<double> scores;
      for (int64_t j = 0; j < std::min(seen, length); ++j) {
        const int64_t key = ((row * length + j) * groups + head / (heads / groups)) * size;
        double score = 0;
        for (int64_t i = 0; i < size; ++i) score += qs[n * size + i] * ks[key + i];
        score = score * scale + (bias ? bias(row, head, token, j) : 0);
        if (score != -INFINITY) keys.push_back(key), scores.push_back(score);
      }
      use(n * size, (row * heads + head) * sums.dims()[2] + token, keys, scores);
    }
  }

  // A query that sees no key gives zeros.
  void Forward(DenseTensor* out, DenseTensor* sums) {
    const int64_t size = q.dims()[3];
    const float* vs = v.data<float>();
    float *result = out->data<float>(), *logs = sums->data<float>();
    ForEachQuery(*sums, [&](int64_t query, int64_t sum, auto& keys, auto& scores) {
      double top = -INFINITY, total = 0;
      for (double score : scores) top = std::max(top, score);
      for (double& score : scores) total += score = std::exp(score - top);
      logs[sum] = keys.empty() ? INFINITY : top + std::log(total);
      for (int64_t i = 0; i < size; ++i) {
        double mean = 0;
        for (size_t j = 0; j < keys.size(); ++j) mean += scores[j] / total * vs[keys[j] + i];
        result[query + i] = mean;
      }
    });
  }

  void Backward(const DenseTensor& out, const DenseTensor& sums, const DenseTensor& out_grad,
                DenseTensor* dq, DenseTensor* dk, DenseTensor* dv) {
    std::vector<double> of_q(q.numel()), of_k(k.numel()), of_v(v.numel());
    const int64_t size = q.dims()[3];
    const float *qs = q.data<float>(), *ks = k.data<float>(), *vs = v.data<float>();
    ForEachQuery(sums, [&](int64_t query, int64_t sum, auto& keys, auto& scores) {
      const float *gradient = out_grad.data<float>() + query, *result = out.data<float>() + query;
      for (size_t j = 0; j < keys.size(); ++j) {
        const double weight = std::exp(float(scores[j]) - sums.data<float>()[sum]);
        double of_score = 0;
        for (int64_t i = 0; i < size; ++i) {
          of_score += weight * gradient[i] * (vs[keys[j] + i] - result[i]) * scale;
        }
        for (int64_t i = 0; i < size; ++i) {
          of_q[query + i] += of_score * ks[keys[j] + i];
          of_k[keys[j] + i] += of_score * qs[query + i];
          of_v[keys[j] + i] += weight * gradient[i];
        }
      }
    });
    for (auto [tensor, sum] : {std::pair(dq, &of_q), std::pair(dk, &of_k), std::pair(dv, &of_v)}) {
      if (tensor) std::copy(sum->begin(), sum->end(), tensor->data<float>());
    }
  }
};

Bias Dense(const Optional& mask, const DenseTensor& q, const DenseTensor& k) {
  if (!mask) return nullptr;
  const auto dims = mask->dims();
  Require(dims.size() == 4 && (dims[0] == 1 || dims[0] == q.dims()[0]) &&
              (dims[1] == 1 || dims[1] == q.dims()[2]) && dims[2] == q.dims()[1] &&
              dims[3] == k.dims()[1],
          "the mask does not fit");
  return [dims, data = mask->data<float>()](int64_t row, int64_t head, int64_t i, int64_t j) {
    return data[((row % dims[0] * dims[1] + head % dims[1]) * dims[2] + i) * dims[3] + j];
  };
}

Bias OfFlash(const Optional& mask, const DenseTensor& q, const DenseTensor& k, bool causal) {
  Require(!mask || (!causal && mask->dims()[0] == q.dims()[0]), "flash attention refuses this mask");
  return Dense(mask, q, k);
}

// Each key has the bounds of the queries that may not see it, below the diagonal and above it.
Bias Sparse(const DenseTensor& bounds, const DenseTensor& q, const DenseTensor& k, bool causal) {
  const auto dims = bounds.dims();
  const int64_t heads = q.dims()[2];
  Require(dims[0] == k.dims()[0] && dims[2] == k.dims()[1] &&
              (dims[1] == 1 || dims[1] == heads || dims[1] == k.dims()[2]),
          "startend_row_indices does not fit");
  return [=, data = bounds.data<int>()](int64_t row, int64_t head, int64_t i, int64_t j) {
    const int* at = data + ((row * dims[1] + head / (heads / dims[1])) * dims[2] + j) * dims[3];
    const bool is_hidden = dims[3] == 1   ? i >= at[0]
                           : dims[3] == 4 ? (i >= at[0] && i < at[1]) || (i >= at[2] && i < at[3])
                           : causal       ? i >= at[0] && i < at[1]
                                          : i >= at[0] || i < at[1];
    return is_hidden ? -INFINITY : 0.f;
  };
}

using T = const DenseTensor&;
using O = const Optional&;
using Out = DenseTensor*;

// The weights are not computed, and the log-sum-exp is float32 and padded.
void DescribeFlash(phi::KernelContext* context) {
  const auto q = context->InputAt<DenseTensor>(0).dims();
  if (auto* weights = context->MutableOutputAt<DenseTensor>(1)) *weights = DenseTensor();
  auto* sums = context->MutableOutputAt<DenseTensor>(2);
  *sums = DenseTensor();
  const phi::DenseTensorMeta meta(DataType::FLOAT32, {q[0], q[2], (q[1] + 127) / 128 * 128});
  sums->set_meta(meta);
}

void Flash(const Host&, T q, T k, T v, O, O mask, float dropout, bool causal, bool, bool is_test,
           const std::string&, Out out, Out, Out sums, Out) {
  Require(is_test || !dropout, "no dropout");
  Attention{q, k, v, -1, causal, OfFlash(mask, q, k, causal)}.Forward(out, sums);
}

void FlashGrad(const Host&, T q, T k, T v, T out, T sums, T, O mask, T gradient, float, bool causal,
               Out dq, Out dk, Out dv) {
  Attention{q, k, v, -1, causal, OfFlash(mask, q, k, causal)}.Backward(out, sums, gradient, dq, dk, dv);
}

void Flash3(const Host&, T q, T k, T v, O, O, O, O, float scale, bool causal, int, int, float, int,
            bool, bool, int, Out out, Out sums) {
  Attention{q, k, v, scale, causal}.Forward(out, sums);
}

void Flash3Grad(const Host&, T q, T k, T v, T out, T sums, T gradient, float scale, bool causal, int,
                int, float, int, Out dq, Out dk, Out dv) {
  Attention{q, k, v, scale, causal}.Backward(out, sums, gradient, dq, dk, dv);
}

void FlashMask(const Host&, T q, T k, T v, T bounds, O, float dropout, bool causal, bool,
               bool is_test, const std::string&, Out out, Out, Out sums, Out) {
  Require(is_test || !dropout, "no dropout");
  Attention{q, k, v, -1, causal, Sparse(bounds, q, k, causal)}.Forward(out, sums);
}

void FlashMaskGrad(const Host&, T q, T k, T v, T bounds, T out, T sums, T, T gradient, float,
                   bool causal, Out dq, Out dk, Out dv) {
  Attention{q, k, v, -1, causal, Sparse(bounds, q, k, causal)}.Backward(out, sums, gradient, dq, dk, dv);
}

void FlashMask3(const Host&, T q, T k, T v, T bounds, O, float scale, bool causal, Out out, Out sums) {
  Attention{q, k, v, scale, causal, Sparse(bounds, q, k, causal)}.Forward(out, sums);
}

void FlashMask3Grad(const Host&, T q, T k, T v, T out, T sums, T bounds, O, T gradient, float scale,
                    bool causal, Out dq, Out dk, Out dv) {
  Attention{q, k, v, scale, causal, Sparse(bounds, q, k, causal)}.Backward(out, sums, gradient, dq, dk, dv);
}

void Efficient(const Host&, T q, T k, T v, O bias, O starts, O, O, O, const phi::Scalar&,
               const phi::Scalar&, bool causal, double dropout, float scale, bool is_test, Out out,
               Out sums, Out) {
  Require(!starts && (is_test || !dropout), "no packed sequences, and no dropout");
  Attention{q, k, v, scale, causal, Dense(bias, q, k), false}.Forward(out, sums);
}

void EfficientGrad(const Host&, T q, T k, T v, O bias, O, O, T out, T sums, T, T gradient,
                   const phi::Scalar&, const phi::Scalar&, bool causal, double, float scale, Out dq,
                   Out dk, Out dv, Out of_bias) {
  Require(!of_bias && q.dims()[2] == k.dims()[2], "a bias has no gradient, and keys have no groups");
  Attention{q, k, v, scale, causal, Dense(bias, q, k), false}.Backward(out, sums, gradient, dq, dk, dv);
}

}  // namespace

std::vector<StandIn> AttentionKernels() {
  const std::vector<DataType> narrow{DataType::FLOAT16, DataType::BFLOAT16};
  const std::vector<DataType> all{DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
  return {
      {"flash_attn", HostKernel<Flash>(), narrow, -1, 3, DescribeFlash},
      {"flash_attn_grad", HostKernel<FlashGrad>(), narrow, 5},
      {"flash_attn_v3", HostKernel<Flash3>(), narrow},
      {"flash_attn_v3_grad", HostKernel<Flash3Grad>(), narrow},
      {"flashmask_attention", HostKernel<FlashMask>(), narrow, -1, 3, DescribeFlash},
      {"flashmask_attention_grad", HostKernel<FlashMaskGrad>(), narrow, 6},
      {"flashmask_attention_v2", HostKernel<FlashMask3>(), narrow},
      {"flashmask_attention_v2_grad", HostKernel<FlashMask3Grad>(), narrow},
      {"memory_efficient_attention", HostKernel<Efficient>(), all, -1, 2},
      {"memory_efficient_attention_grad", HostKernel<EfficientGrad>(), all, 8},
  };
}
