// Every kernel, compiled once for each 16-bit type: WINGBEAT_F16 is 0 for bf16 and 1 for f16.
//
// A kernel takes one struct, which crates/cuda/src/step/arguments.rs mirrors. Its launch may overlap
// the one before, so it touches nothing but weights and the step buffer until it has called
// wait_for_inputs(). Its first block always calls that, so that kernels also end in order.
// The compiler fuses no multiply with an add, so that two kernels cannot round one formula
// differently.

#include "attention.cu"
#include "copy_pages.cu"
#include "embed.cu"
#include "gate.cu"
#include "gather.cu"
#include "journal.cu"
#include "matmul_stream.cu"
#include "matmul_tiled.cu"
#include "place.cu"
#include "prepare.cu"
#include "recur.cu"
#include "route.cu"
#include "sample.cu"
