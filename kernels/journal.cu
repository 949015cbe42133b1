// Writes the journals of the states that a step saves, once `recur` has read the old ones. The grid is
// [share of the segments][run of columns], and a thread keeps to one column.
#include "recurrence.cuh"

DEVICE void write_journals(const Recur& r) {
    begin_kernel();
    int column = blockIdx.y * RECUR_THREADS + threadIdx.x;
    if (column >= r.journal_width()) return;
    NO_UNROLL for (int index = blockIdx.x; index < r.segments(); index += gridDim.x) {
        Recurrence own = r.segment(index);
        // Only the last save may overwrite the journal that they all read.
        NO_UNROLL for (int i = 0; i < own.saves; i++) {
            Save save = r.save(own, i);
            int first = max(save.start - r.taps + 1, save.state == own.state ? own.position : 0);
            NO_UNROLL for (int position = first; position < save.end; position++) {
                r.journal(save.state, position)[column] = r.inputs(own, position)[column];
            }
        }
    }
}

KERNEL(journal, Recur, RECUR_THREADS, 4, write_journals)
