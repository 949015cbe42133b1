// The streaming matmul's kernels. route.cu uses the same loop for the router of a mixture of experts.
#include "matmul_stream.cuh"

template <class Format> DEVICE void stream_weights(const Matmul& m) {
    let_next_start();
    if (m.groups) wait_for_inputs();
    Group group = find_group(m, STREAM_ROWS);
    if (group.count == 0) return;
    stream_runs<Format>(m, group);
    run_epilogue<STREAM_OUTPUTS, STREAM_ROWS>(m, group, block_runs(m));
}

KERNEL(narrow_plain, Matmul, 32 * STREAM_WARPS, STREAM_BLOCKS, stream_weights<HalfTile>)
KERNEL(stream_plain, Matmul, 32 * STREAM_WARPS, STREAM_BLOCKS, stream_weights<Plain>)
KERNEL(stream_bytes, Matmul, 32 * STREAM_WARPS, STREAM_BLOCKS, stream_weights<Bytes>)
KERNEL(stream_planes, Matmul, 32 * STREAM_WARPS, STREAM_BLOCKS, stream_weights<Planes>)
