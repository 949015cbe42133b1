//! Lays out text in columns.

/// Returns a line for each row. The columns whose indices are in `numeric` are aligned to the right,
/// and empty columns are left out.
pub fn table<const N: usize>(rows: &[[String; N]], numeric: &[usize]) -> String {
    let widths: [usize; N] = std::array::from_fn(|at| {
        rows.iter().map(|row| row[at].chars().count()).fold(0, usize::max)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().filter(|(_, (_, width))| *width > 0);
        let cells = cells.map(|(at, (cell, width))| {
            if numeric.contains(&at) { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        Vec::from_iter(cells).join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
