// The kernels that ship, over the twin of their primitives. Compiled once for each 16-bit type.
#include "ptx.h"

namespace twin {
namespace {
#include "../../kernels/module.cu"
}
}
