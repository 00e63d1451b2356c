// cuBLASLt's column-major product, for the one form that its fast bf16 kernels take: the left
// operand transposed, and everything aligned. The numbers are those of cublasLt.h.
// It offers several candidates, which give one result at different made-up costs.
#include <cstdint>
#include <numeric>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr int SUCCESS = 0, INVALID_VALUE = 7, NOT_SUPPORTED = 15;
constexpr int R_32F = 0, R_16BF = 14, COMPUTE_32F = 68, OP_T = 1;
constexpr int DESC_TRANSA = 3, DESC_EPILOGUE = 7, DESC_BIAS_POINTER = 8,
              PREF_MAX_WORKSPACE_BYTES = 1, PREF_REDUCTION_SCHEME_MASK = 3;
constexpr unsigned EPILOGUE_DEFAULT = 1, EPILOGUE_BIAS = 4, REDUCTION_COMPUTE_TYPE = 2;

struct Layout {
    int type;
    std::uint64_t rows, columns;
    std::int64_t stride;

    bool describes(const void* start) const {
        return (std::uintptr_t)start % 256 == 0 && stride % 8 == 0 &&
               stride >= (std::int64_t)rows &&
               is_allocated(start, ((columns - 1) * stride + rows) * (type == R_32F ? 4 : 2));
    }
};

struct Description {
    int transpose_a = 0;
    unsigned epilogue = EPILOGUE_DEFAULT;
    const unsigned short* bias = nullptr;
};

struct Preference {
    std::uint64_t workspace_bytes = 0;
    unsigned reductions = 7;
};

struct Algorithm {
    std::uint64_t columns, workspace_bytes, rank, unused[5];
};

struct Candidate {
    const char* name;
    // For up to 16 columns, and for more.
    int narrow_cost, wide_cost;
    // cublasLt.h warns of both: a result whose state is an error, and one that then does not run.
    bool is_valid = true, runs = true;
};

constexpr Candidate CANDIDATES[] = {
    {"cublasLt-first", 100, 100},
    {"cublasLt-invalid", 0, 0, false},
    {"cublasLt-refused", 0, 0, true, false},
    {"cublasLt-narrow", 80, 120},
    {"cublasLt-wide", 120, 80},
};

struct Choice {
    Algorithm algorithm;
    std::size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
};

template <typename T>
int create(T** place, T value) {
    *place = new T(value);
    return SUCCESS;
}

template <typename T>
int destroy(T* object) {
    delete object;
    return SUCCESS;
}

template <typename T>
int set(T& field, const void* value, std::size_t bytes) {
    if (bytes != sizeof field) return INVALID_VALUE;
    std::memcpy(&field, value, bytes);
    return SUCCESS;
}

float dot(const unsigned short* a, const unsigned short* b, std::size_t length) {
    float sums[8] = {};
    for (std::size_t k = 0; k < length; k += 8)
        for (int i = 0; i < 8; ++i) sums[i] += widen(a[k + i]) * widen(b[k + i]);
    return std::accumulate(sums, sums + 8, 0.0f);
}

}  // namespace

extern "C" {

std::size_t cublasLtGetVersion() {
    const char* version = std::getenv("EMULATED_CUBLASLT_VERSION");
    return version ? std::atoi(version) : 130002;
}
int cublasLtCreate(int** handle) { return create(handle, 0); }
int cublasLtDestroy(int* handle) { return destroy(handle); }
int cublasLtMatmulPreferenceCreate(void* preference) {
    return create((Preference**)preference, {});
}
int cublasLtMatmulPreferenceDestroy(void* preference) { return destroy((Preference*)preference); }
int cublasLtMatrixLayoutDestroy(void* layout) { return destroy((Layout*)layout); }
int cublasLtMatmulDescDestroy(void* description) { return destroy((Description*)description); }

int cublasLtMatrixLayoutCreate(void* layout, int type, std::uint64_t rows, std::uint64_t columns,
                               std::int64_t stride) {
    return create((Layout**)layout, {type, rows, columns, stride});
}

int cublasLtMatmulDescCreate(void* description, int compute, int scale) {
    return compute == COMPUTE_32F && scale == R_32F ? create((Description**)description, {})
                                                    : NOT_SUPPORTED;
}

int cublasLtMatmulDescSetAttribute(void* object, int attribute, const void* value,
                                   std::size_t bytes) {
    auto& description = *(Description*)object;
    if (attribute == DESC_TRANSA) return set(description.transpose_a, value, bytes);
    if (attribute == DESC_EPILOGUE) return set(description.epilogue, value, bytes);
    return attribute == DESC_BIAS_POINTER ? set(description.bias, value, bytes) : NOT_SUPPORTED;
}

int cublasLtMatmulPreferenceSetAttribute(void* object, int attribute, const void* value,
                                         std::size_t bytes) {
    auto& preference = *(Preference*)object;
    if (attribute == PREF_REDUCTION_SCHEME_MASK) return set(preference.reductions, value, bytes);
    return attribute == PREF_MAX_WORKSPACE_BYTES ? set(preference.workspace_bytes, value, bytes)
                                                 : NOT_SUPPORTED;
}

int cublasLtMatmulAlgoGetHeuristic(int*, void* object, void* a_layout, void* b_layout, void*,
                                   void* d_layout, void* preference, int wanted, void* choices,
                                   int* count) {
    const auto& description = *(Description*)object;
    const Layout a = *(Layout*)a_layout, b = *(Layout*)b_layout, d = *(Layout*)d_layout;
    const auto [workspace_bytes, reductions] = *(Preference*)preference;
    require(reductions == REDUCTION_COMPUTE_TYPE, "cuBLASLt may round partial sums to bf16");
    if (a.rows != b.rows || d.rows != a.columns || d.columns != b.columns) return INVALID_VALUE;
    if (wanted <= 0) return INVALID_VALUE;
    const bool is_supported = description.transpose_a == OP_T && a.type == R_16BF &&
                              b.type == R_16BF &&
                              (description.epilogue == EPILOGUE_DEFAULT ||
                               (description.epilogue == EPILOGUE_BIAS && d.type == R_16BF));
    *count = is_supported ? std::min<int>(wanted, std::size(CANDIDATES)) : 0;
    for (unsigned rank = 0; (int)rank < *count; ++rank) {
        const int state = CANDIDATES[rank].is_valid ? SUCCESS : NOT_SUPPORTED;
        ((Choice*)choices)[rank] = {
            {d.columns, workspace_bytes, rank, {}}, workspace_bytes, state, 1.0f, {}};
    }
    return SUCCESS;
}

int cublasLtMatmul(int*, void* object, const float* alpha, const unsigned short* a_values,
                   void* a_layout, const unsigned short* b_values, void* b_layout,
                   const float* beta, const void*, void*, void* d_values, void* d_layout,
                   const void* chosen, void* workspace, std::size_t workspace_bytes,
                   CUstream stream) {
    const Description description = *(Description*)object;
    const Layout a = *(Layout*)a_layout, b = *(Layout*)b_layout, d = *(Layout*)d_layout;
    const auto& algorithm = *(const Algorithm*)chosen;
    const unsigned short* bias = description.epilogue == EPILOGUE_BIAS ? description.bias : nullptr;
    const bool valid =
        *alpha == 1.0f && *beta == 0.0f && a.describes(a_values) && b.describes(b_values) &&
        d.describes(d_values) && d_values != b_values &&
        (!bias || is_allocated(bias, 2 * d.rows)) && algorithm.columns == d.columns &&
        algorithm.workspace_bytes <= workspace_bytes && is_allocated(workspace, workspace_bytes);
    if (!valid) return INVALID_VALUE;
    const Candidate& candidate = CANDIDATES[algorithm.rank];
    require(candidate.is_valid, "an algorithm was taken from a result whose state is an error");
    if (!candidate.runs) return NOT_SUPPORTED;
    const int cost = d.columns <= 16 ? candidate.narrow_cost : candidate.wide_cost;
    enqueue_kernel(stream, candidate.name, cost, [=] {
        for (std::size_t row = 0; row < d.rows; ++row)
            for (std::size_t column = 0; column < d.columns; ++column) {
                const float sum =
                    dot(a_values + row * a.stride, b_values + column * b.stride, a.rows) +
                    (bias ? widen(bias[row]) : 0.0f);
                unsigned bits;
                std::memcpy(&bits, &sum, 4);
                if (d.type == R_32F)
                    ((float*)d_values)[column * d.stride + row] = sum;
                else
                    ((unsigned short*)d_values)[column * d.stride + row] =
                        sum != sum ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            }
    });
    return SUCCESS;
}

}  // extern "C"
