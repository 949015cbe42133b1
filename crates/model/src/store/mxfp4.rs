//! Reads gpt-oss's MXFP4 experts, which are stored as two byte tensors: the codes, and an exponent
//! for every 32 weights.

use anyhow::{Result, ensure};

use super::{Element, MISMATCH, Store};
use crate::Tensor;
use crate::tensor::coding::{Coding, GROUP, Group, Levels};

/// Returns the rows of all the experts, stacked in order.
pub fn experts(store: &Store, name: &str, [count, rows, columns]: [usize; 3]) -> Result<Tensor> {
    let per_row = columns / GROUP;
    let codes = store.take_raw(&format!("{name}_blocks"), &[count, rows, per_row, GROUP / 2])?;
    let exponents = store.take_raw(&format!("{name}_scales"), &[count, rows, per_row])?;
    ensure!(
        columns.is_multiple_of(GROUP) && [codes.element, exponents.element] == [Element::U8; 2],
        "the weight {name} is not whole blocks of MXFP4; {MISMATCH}"
    );
    Ok(Tensor::of_groups(count * rows, columns, Coding::of(Levels::Fp4), move |rows, out| {
        let codes = codes.bytes_of(rows.start * per_row..rows.end * per_row)?;
        let blocks = codes.chunks_exact(GROUP / 2).zip(exponents.bytes_of(rows)?);
        for (group, (codes, exponent)) in out.iter_mut().zip(blocks) {
            *group = Group::of_mxfp4(exponent, |at| codes[at / 2] >> (at % 2 * 4));
        }
        Ok(())
    }))
}
