// The path for CPUs with AVX-512.
#ifdef __x86_64__
#include <immintrin.h>

#include "vector_path.h"

TENSORSMITH_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "paths/kernels.h"
#include "vector/avx512.h"
TENSORSMITH_END_TARGET

tensorsmith::Kernels tensorsmith::avx512_kernels() { return kKernels<Avx512>; }
#endif
