//! Loops that only read memory, or only multiply, as fast as an instruction set can.

use std::hint::black_box;

use crate::matmul::layout::Instruction;
use crate::matmul::prefetch::CACHE_LINE;
use crate::runtime::memory::stream_stride;
use crate::simd::Simd;

pub const ROUNDS: usize = 1 << 17;

/// The length of each stream. A few bytes are left out, so that the streams are spaced like the
/// weights' streams.
pub fn stream_bytes(bytes: usize, streams: usize) -> usize {
    stream_stride(bytes / streams - (64 << 10))
}

/// Reads every cache line of `bytes` in `streams` interleaved streams.
#[inline(always)]
pub fn read<S: Simd>(bytes: &[u8], streams: usize, ahead: usize) {
    match streams {
        1 => read_streams::<S, 1>(bytes, ahead),
        4 => read_streams::<S, 4>(bytes, ahead),
        8 => read_streams::<S, 8>(bytes, ahead),
        _ => unreachable!("{streams} streams"),
    }
}

#[inline(always)]
fn read_streams<S: Simd, const STREAMS: usize>(bytes: &[u8], ahead: usize) {
    let (length, mut sum) = (stream_bytes(bytes.len(), STREAMS), 0);
    let streams: [&[u8]; STREAMS] = std::array::from_fn(|index| &bytes[index * length..][..length]);
    for offset in (0..length).step_by(CACHE_LINE) {
        if ahead > 0 {
            for stream in streams {
                S::prefetch(stream.as_ptr().wrapping_add(offset + ahead));
            }
        }
        for stream in streams {
            sum ^= stream[offset];
        }
    }
    black_box(sum);
}

/// Multiplies in a loop, with as many independent accumulators as fit in the registers.
///
/// # Safety
///
/// `S` must be supported.
#[inline(always)]
pub unsafe fn multiply_registers<S: Simd>(instruction: Instruction) {
    macro_rules! chains {
        ($dot:ident) => {
            // SAFETY: the caller upholds this function's safety requirements.
            unsafe {
                let (x, mut sums) = black_box((S::splat(0), [S::splat(0); 24]));
                for _ in 0..ROUNDS {
                    for sum in &mut sums[..2 * S::TILE_ROWS] {
                        *sum = S::$dot(*sum, x, x);
                    }
                }
                black_box(sums);
            }
        };
    }
    match instruction {
        Instruction::F32 => chains!(dot_f32),
        Instruction::Bf16 if const { S::BF16_DOT } => chains!(dot_bf16),
        Instruction::Bf16 | Instruction::I16 => chains!(dot_i16),
        Instruction::I8 => chains!(dot_bytes),
    }
}
