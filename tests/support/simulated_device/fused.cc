// Stand-ins for CUDA's fused RMS norms, rotary embeddings and dropout.
#include <cmath>

#include "kernels.h"

namespace {

using Host = phi::CPUContext;
using T = const DenseTensor&;
using O = const Optional&;
using Out = DenseTensor*;

void RmsNorm(const Host&, T x, T gain, float epsilon, Out y, Out inverses) {
  const int64_t width = gain.numel();
  Require(inverses->numel() * width == x.numel(), "the norm's statistics do not fit");
  for (int64_t row = 0; row < inverses->numel(); ++row) {
    const float* own = x.data<float>() + row * width;
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += own[i] * own[i];
    const float inverse = inverses->data<float>()[row] = 1 / std::sqrt(squares / width + epsilon);
    float* result = y->data<float>() + row * width;
    for (int64_t i = 0; i < width; ++i) result[i] = own[i] * inverse * gain.data<float>()[i];
  }
}

void DescribeNorm(phi::KernelContext* context) {
  const int64_t rows = context->InputAt<DenseTensor>(0).numel() / context->InputAt<DenseTensor>(1).numel();
  context->MutableOutputAt<DenseTensor>(1)->Resize({rows});
}

// As on CUDA, the gradient of `x` must be wanted.
void RmsNormGrad(const Host&, T x, T gain, T inverses, T gradient, float, Out of_x, Out of_gain) {
  const int64_t width = gain.numel();
  Require(of_x && inverses.numel() * width == x.numel(), "the norm's gradient does not fit");
  const float* gains = gain.data<float>();
  std::vector<double> sums(width);
  for (int64_t row = 0; row < inverses.numel(); ++row) {
    const float *own = x.data<float>() + row * width, *dy = gradient.data<float>() + row * width;
    const double inverse = inverses.data<float>()[row];
    double along = 0;
    for (int64_t i = 0; i < width; ++i) along += dy[i] * gains[i] * own[i] / width;
    float* result = of_x->data<float>() + row * width;
    for (int64_t i = 0; i < width; ++i) {
      sums[i] += dy[i] * own[i] * inverse;
      result[i] = inverse * (dy[i] * gains[i] - own[i] * along * inverse * inverse);
    }
  }
  if (of_gain) std::copy(sums.begin(), sums.end(), of_gain->data<float>());
}

void ShapedNorm(const Host& host, T x, O gain, const std::vector<int64_t>&, double epsilon, Out y,
                Out inverses) {
  RmsNorm(host, x, *gain, epsilon, y, inverses);
}

void ShapedNormGrad(const Host& host, T x, O gain, T inverses, T gradient,
                    const std::vector<int64_t>&, double epsilon, Out of_x, Out of_gain) {
  RmsNormGrad(host, x, *gain, inverses, gradient, epsilon, of_x, of_gain);
}

// Turns pairs of neighbours, or else pairs half a head apart. The gradient turns them back.
void Rotate(const DenseTensor* x, O sin, O cos, O positions, bool neighbours, bool time_major,
            float base, float direction, Out y) {
  if (!x || !y) return;
  Require(!time_major, "rows come first");
  const int64_t tokens = x->dims()[1], heads = x->dims()[2], size = x->dims()[3];
  for (int64_t n = 0; n < x->numel() / size; ++n) {
    const int64_t at = positions ? positions->data<int64_t>()[n / heads] : n / heads % tokens;
    for (int64_t pair = 0; pair < size / 2; ++pair) {
      const int64_t i = neighbours ? 2 * pair : pair, j = neighbours ? i + 1 : i + size / 2;
      const double angle = at * std::pow(base, -2.0 * pair / size);
      const float s = direction * (sin ? sin->data<float>()[at * size + i] : std::sin(angle));
      const float c = cos ? cos->data<float>()[at * size + i] : std::cos(angle);
      const float a = x->data<float>()[n * size + i], b = x->data<float>()[n * size + j];
      y->data<float>()[n * size + i] = a * c - b * s;
      y->data<float>()[n * size + j] = b * c + a * s;
    }
  }
}

void Rotary(const Host&, T q, O k, O v, O sin, O cos, O positions, bool neighbours, bool time_major,
            float base, Out new_q, Out new_k, Out new_v) {
  for (auto [x, y] : {std::pair(&q, new_q), {k.get_ptr(), new_k}, {v.get_ptr(), new_v}}) {
    Rotate(x, sin, cos, positions, neighbours, time_major, base, 1, y);
  }
}

void RotaryGrad(const Host&, O sin, O cos, O positions, T q, O k, O v, bool neighbours,
                bool time_major, float base, Out of_q, Out of_k, Out of_v) {
  for (auto [x, y] : {std::pair(&q, of_q), {k.get_ptr(), of_k}, {v.get_ptr(), of_v}}) {
    Rotate(x, sin, cos, positions, neighbours, time_major, base, -1, y);
  }
}

// It drops nothing.
void DropoutAdd(const Host&, T x, T y, O, const phi::Scalar&, bool, const std::string&, int, bool,
                Out sum, Out) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    sum->data<float>()[i] = x.data<float>()[i] + y.data<float>()[i];
  }
}

void DropoutAddGrad(const Host&, T, T gradient, const phi::Scalar&, bool, const std::string&, bool,
                    Out of_x, Out of_y) {
  for (Out each : {of_x, of_y}) {
    if (each) std::copy_n(gradient.data<float>(), gradient.numel(), each->data<float>());
  }
}

}  // namespace

std::vector<StandIn> FusedKernels() {
  const std::vector<DataType> no_half{DataType::FLOAT32, DataType::BFLOAT16};
  const std::vector<DataType> all{DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
  return {
      {"fused_rms_norm_ext", HostKernel<RmsNorm>(), no_half, -1, -1, DescribeNorm},
      {"fused_rms_norm_ext_grad", HostKernel<RmsNormGrad>(), no_half},
      {"rms_norm", HostKernel<ShapedNorm>(), all},
      {"rms_norm_grad", HostKernel<ShapedNormGrad>(), all},
      {"fused_rotary_position_embedding", HostKernel<Rotary>(), all},
      {"fused_rotary_position_embedding_grad", HostKernel<RotaryGrad>(), all},
      {"fused_dropout_add", HostKernel<DropoutAdd>(), all, -1, 1},
      {"fused_dropout_add_grad", HostKernel<DropoutAddGrad>(), all, 0},
  };
}
