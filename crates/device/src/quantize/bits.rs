//! Chooses each matrix's bit width for `--quantize int4`, within the size of the model's Q4_K_M.

use wingbeat_model::{Model, Role};

use super::rounding::fitted;

/// The order in which matrices gain a bit, ranked by how much each bit reduces the divergence from
/// the unquantised model. On SmolLM2, an error in the QKV projection costs five times as much as
/// one in the MLP's up projection, and an error in the down projection three times as much. Each
/// further bit gains a quarter as much as the one before.
const UPGRADES: [(Role, usize); 6] = [
    (Role::Projection, 5),
    (Role::Down, 5),
    (Role::Projection, 6),
    (Role::Up, 5),
    (Role::AttentionOutput, 5),
    (Role::Down, 6),
];

struct Matrix {
    role: Role,
    rows: usize,
    columns: usize,
    bits: usize,
}

impl Matrix {
    fn bytes(&self, bits: usize) -> usize {
        self.rows * fitted(bits).row_bytes(self.columns)
    }

    /// The matrix's size in Q4_K_M. That format uses a larger type for the down projection in half
    /// of the layers, and other types for rows that are not whole blocks of 256. Its extra bits for
    /// the value projection are not counted.
    fn q4_k_m_bytes(&self) -> usize {
        let (usual, larger) =
            if self.columns.is_multiple_of(256) { (144, 210) } else { (176, 272) };
        let block_bytes = match self.role {
            Role::Head => larger,
            Role::Down => (usual + larger) / 2,
            _ => usual,
        };
        self.rows * self.columns * block_bytes / 256
    }
}

/// Gives each matrix's bits, in the order of [`Model::linears`].
pub fn for_int4(model: &Model) -> Vec<usize> {
    let mut matrices = Vec::new();
    model.map_linears(|role, linear| {
        let (columns, bits) = (linear.inputs(), if role == Role::Head { 6 } else { 4 });
        matrices.push(Matrix { role, rows: linear.parameters() / columns, columns, bits });
        linear.clone()
    });
    spend(&mut matrices);
    matrices.iter().map(|matrix| matrix.bits).collect()
}

fn spend(matrices: &mut [Matrix]) {
    let room: usize = matrices.iter().map(Matrix::q4_k_m_bytes).sum();
    let mut taken: usize = matrices.iter().map(|matrix| matrix.bytes(matrix.bits)).sum();
    for (role, bits) in UPGRADES {
        // Later layers are more sensitive to quantisation, so they gain bits first.
        for matrix in matrices.iter_mut().rev().filter(|matrix| matrix.role == role) {
            taken += matrix.bytes(bits) - matrix.bytes(matrix.bits);
            if taken > room {
                return;
            }
            matrix.bits = bits;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes are those of the weights in llama.cpp's Q4_K_M files of these shapes.
    #[test]
    fn a_model_takes_nearly_what_its_q4_k_m_does_and_no_more() {
        for (layers, hidden, keys, inner, vocab, limit) in
            [(30, 576, 192, 1536, 49_152, 103_527_936), (28, 1536, 256, 8960, 151_936, 979_517_952)]
        {
            let layer = [
                (Role::Projection, hidden + 2 * keys, hidden),
                (Role::AttentionOutput, hidden, hidden),
                (Role::Up, 2 * inner, hidden),
                (Role::Down, hidden, inner),
            ];
            let matrix = |(role, rows, columns)| Matrix { role, rows, columns, bits: 4 };
            let mut matrices = Vec::from_iter(layer.repeat(layers).into_iter().map(matrix));
            matrices.push(Matrix { role: Role::Head, rows: vocab, columns: hidden, bits: 6 });
            spend(&mut matrices);
            let bytes: usize = matrices.iter().map(|matrix| matrix.bytes(matrix.bits)).sum();
            assert!((limit / 100 * 98..=limit).contains(&bytes), "{bytes}");
            assert!(matrices[0].bits > matrices[2].bits);
        }
    }
}
