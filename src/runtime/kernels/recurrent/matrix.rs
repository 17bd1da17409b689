//! Matrices that multiply one vector at a time, as each step needs the result of the last.

use crate::model::numeric::{Affine, Codes, Range};
use crate::runtime::kernels::simd::vectorized;

/// What a hybrid kernel does to a vector before it meets int8 weights.
#[derive(Clone, Copy, PartialEq)]
pub enum InputRounding {
    None,
    Symmetric,
    Asymmetric,
}

/// Outputs that are summed together, in registers.
const PANEL: usize = 32;

/// Real weights, in panels of `PANEL` rows that are stored column by column.
pub struct Matrix {
    panels: Vec<[f32; PANEL]>,
    columns: usize,
    rounding: InputRounding,
}

impl Matrix {
    /// `weights` holds whole rows of `columns` values.
    pub fn new(weights: &[f32], columns: usize, rounding: InputRounding) -> Self {
        let panel = |rows: &[f32], column: usize| {
            std::array::from_fn(|row| rows.get(row * columns + column).copied().unwrap_or(0.0))
        };
        let panels = weights.chunks(PANEL * columns);
        let panels = panels.flat_map(|rows| (0..columns).map(move |column| panel(rows, column)));
        Self { panels: panels.collect(), columns, rounding }
    }

    /// Adds the product with `vector` to `sums`.
    pub fn accumulate(&self, vector: &[f32], sums: &mut [f32]) {
        let range = || Range::of(vector.iter().copied());
        let narrow = Codes::INT8.narrow();
        let (affine, codes) = match self.rounding {
            InputRounding::None => return self.accumulate_exact(vector, sums),
            InputRounding::Symmetric => (Affine::symmetric(range(), narrow), narrow),
            InputRounding::Asymmetric => (Affine::asymmetric(range(), Codes::INT8), Codes::INT8),
        };
        let rounded = vector.iter().map(|&x| affine.dequantize(affine.quantize(x, codes)));
        self.accumulate_exact(&rounded.collect::<Vec<_>>(), sums);
    }

    fn accumulate_exact(&self, vector: &[f32], sums: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || {
                for (panel, sums) in self.panels.chunks(self.columns).zip(sums.chunks_mut(PANEL)) {
                    let mut products = [0.0; PANEL];
                    for (column, &x) in panel.iter().zip(vector) {
                        products.iter_mut().zip(column).for_each(|(sum, w)| *sum += w * x);
                    }
                    sums.iter_mut().zip(products).for_each(|(sum, product)| *sum += product);
                }
            },
        );
    }
}

/// int8 weights, row by row.
pub struct CodeMatrix {
    pub codes: Vec<i8>,
    pub columns: usize,
}

impl CodeMatrix {
    /// Calls `finish` with each output and the exact product of its row with `vector`.
    #[inline(always)]
    pub(super) fn products<T>(
        &self,
        vector: &[i16],
        outputs: impl Iterator<Item = T>,
        mut finish: impl FnMut(T, i64),
    ) {
        // This many products of 8 and 16 bits cannot overflow 32.
        const RUN: usize = 256;
        for (row, output) in self.codes.chunks_exact(self.columns).zip(outputs) {
            let mut sum = 0;
            for (weights, values) in row.chunks(RUN).zip(vector.chunks(RUN)) {
                let terms = weights.iter().zip(values).map(|(&w, &x)| i32::from(w) * i32::from(x));
                sum += i64::from(terms.fold(0, i32::wrapping_add));
            }
            finish(output, sum);
        }
    }
}
