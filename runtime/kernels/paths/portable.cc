// The path for any CPU.
#include "vector/portable.h"

#include "paths/kernels.h"

tensorsmith::Kernels tensorsmith::portable_kernels() { return kKernels<Portable>; }
