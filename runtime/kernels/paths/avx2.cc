// The path for CPUs with AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "vector_path.h"

TENSORSMITH_BEGIN_TARGET("avx2,fma,f16c")
#include "paths/kernels.h"
#include "vector/avx2.h"
TENSORSMITH_END_TARGET

tensorsmith::Kernels tensorsmith::avx2_kernels() { return kKernels<Avx2>; }
#endif
