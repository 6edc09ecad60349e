// Every kernel, instantiated for one set of vector operations.
#pragma once

#include "attention/attend.h"
#include "attention/store.h"
#include "bag/found_kernel.h"
#include "bag/kernel.h"
#include "linear/float_product.h"
#include "linear/integers.h"
#include "linear/rounding.h"
#include "lora/kernel.h"
#include "packed/kernel.h"
#include "tables/map_kernel.h"

namespace tensorsmith {
namespace {

template <class V>
constexpr Kernels kKernels = {V::kLanes,
                              bag::pool_bags<V>,
                              tables::find_rows<V>,
                              bag::pool_found<V>,
                              linear::round_rows<V>,
                              linear::multiply_floats<V>,
                              linear::multiply_integers<V>,
                              attention::store_tokens<V>,
                              attention::attend<V>,
                              lora::project<V>,
                              packed::attend<V>};

}  // namespace
}  // namespace tensorsmith
