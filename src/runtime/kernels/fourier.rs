//! The discrete Fourier transform of lengths that are powers of two, in double precision.

use std::f64::consts::TAU;

use num_complex::Complex64;

pub struct Fourier {
    len: usize,
    /// The first half of the roots of unity, clockwise.
    roots: Vec<Complex64>,
}

impl Fourier {
    /// `len` is a power of two.
    pub fn new(len: usize) -> Self {
        let root = |index: usize| {
            let (sine, cosine) = libm::sincos(-TAU * index as f64 / len as f64);
            Complex64::new(cosine, sine)
        };
        Self { len, roots: (0..len / 2).map(root).collect() }
    }

    /// Transforms `input`, cut or padded with zeros to the length, into `output`.
    pub fn transform(&self, input: impl Iterator<Item = Complex64>, output: &mut Vec<Complex64>) {
        let bits = self.len.ilog2();
        output.clear();
        output.resize(self.len, Complex64::ZERO);
        for (index, value) in input.take(self.len).enumerate() {
            output[index.reverse_bits().unbounded_shr(usize::BITS - bits)] = value;
        }
        for half in (0..bits).map(|stage| 1 << stage) {
            for run in output.chunks_exact_mut(2 * half) {
                let (evens, odds) = run.split_at_mut(half);
                let roots = self.roots.iter().step_by(self.roots.len() / half);
                for ((even, odd), root) in evens.iter_mut().zip(odds).zip(roots) {
                    let turned = *odd * root;
                    *odd = *even - turned;
                    *even += turned;
                }
            }
        }
    }
}
