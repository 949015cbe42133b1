// Every kernel, compiled once for each 16-bit type: WINGBEAT_F16 is 0 for bf16 and 1 for f16.
//
// A kernel takes one struct, which arguments.rs in crates/cuda mirrors. From sm_90 on, a kernel may
// start before the previous one has ended (programmatic dependent launch). So it touches nothing but
// weights and the step buffer until it has called wait_for_inputs(). Its first block always calls
// that, so that kernels also end in order.
//
// `nvcc-options` has the compiler's flags. With --fmad=false it never fuses a multiply with an add by
// itself, so two kernels cannot round one formula differently.
//
// Terms that the kernels use:
//   row          One token of the batch.
//   step buffer  The description of one forward pass, which the host uploads: tokens, page tables,
//                attention tiles and sampling requests.
//   tile         In a matmul, 16 outputs. In attention, the queries that one block takes together.
//   step         In a matmul, 64 inputs: one iteration of the loop over K.
//   record       The packed weights of one tile for one step.
//   run          One of the consecutive parts that K is split into (split-K).
//   ring         A circular buffer in shared memory, whose stages are filled by asynchronous copies.
//   split, span  In attention, 64 and 2,048 consecutive positions of the context.
//   fold         To merge partial softmax results, as flash attention does.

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
