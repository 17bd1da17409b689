//! Filters from integers to integers, exact to the last bit.
//!
//! Everything is a product of bytes. Wider operands, such as int16 inputs or weights less their
//! zero point, are cut into base-256 digits, with one pass for each pair of digits.

use fearless_simd::Level;
use ndarray::{Array2, ArrayView2};

use super::{Ends, Filter, Geometry, Requantizer, Sink, periodic};
use crate::model::schema::TensorType;
use crate::model::tensor::Pool;
use crate::runtime::kernels::gemm::Bytes;
use crate::runtime::kernels::lanes;
use crate::support::error::Result;

pub struct IntegerFilter {
    level: Level,
    /// One filter for each digit of the weights, the lowest first.
    digits: Vec<Filter<Bytes>>,
    /// Repeated by [`periodic`]. It is empty if a single pass does all, with the bias in the filter.
    bias: Vec<i64>,
    input: (TensorType, i32),
    output: TensorType,
    requantizer: Requantizer,
}

impl IntegerFilter {
    /// Cuts weights into signed bytes, the lowest first.
    pub fn digits(mut weights: Array2<i32>) -> Vec<Array2<i8>> {
        let mut digits = Vec::new();
        loop {
            digits.push(weights.mapv(|weight| weight as i8));
            weights.mapv_inplace(|weight| (weight + 128) >> 8);
            if weights.fold(0, |any, weight| any | weight) == 0 {
                return digits;
            }
        }
    }

    /// `input` is a type and its zero point. Types are int8, uint8 or int16.
    pub fn new(
        level: Level,
        geometry: &Geometry,
        digits: &[ArrayView2<i8>],
        bias: &[i64],
        input: (TensorType, i32),
        (output, requantizer): (TensorType, Requantizer),
    ) -> Result<Self> {
        let one_pass = digits.len() == 1 && ![input.0, output].contains(&TensorType::INT16);
        let filter = |&digit| {
            let mut ends = Ends::none(geometry.outputs);
            if one_pass {
                ends.bias = bias.iter().map(|&bias| bias as i32).collect();
            }
            Filter::new(level, geometry, digit, ends)
        };
        let digits = digits.iter().map(filter).collect::<Result<_>>()?;
        let bias = if one_pass { Vec::new() } else { periodic(bias.iter().copied(), bias.len()) };
        Ok(Self { level, digits, bias, input, output, requantizer })
    }

    /// `images` and `out` are the bytes of tensors.
    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[u8],
        out: &mut [u8],
        pool: &mut Pool,
    ) -> Result<()> {
        // A word to spare saves the filter a copy.
        let len = geometry.batch * geometry.input_len();
        let mut plane = pool.tensor(TensorType::UINT8, &[len + 4])?;
        if self.bias.is_empty() {
            let zero = self.input_digit(images, 0, plane.cast_mut());
            let finish = &mut |at: usize, sums: &[i32]| {
                self.requantizer.apply(self.level, sums, &mut out[at..at + sums.len()]);
            };
            self.digits[0].run(geometry, plane.cast(), zero, Sink::Finish(finish), pool)?;
            pool.recycle(plane);
            return Ok(());
        }

        let mut totals =
            pool.tensor(TensorType::INT64, &[geometry.batch, geometry.output_len()])?;
        let sums: &mut [i64] = totals.cast_mut();
        for sums in sums.chunks_mut(self.bias.len()) {
            sums.copy_from_slice(&self.bias[..sums.len()]);
        }
        for place in 0..if self.input.0 == TensorType::INT16 { 2 } else { 1 } {
            let zero = self.input_digit(images, place, plane.cast_mut());
            for (shift, filter) in (8 * place..).step_by(8).zip(&self.digits) {
                let add = &mut |at: usize, part: &[i32]| {
                    let add = move |sum: i64, x: i32| sum.wrapping_add(i64::from(x) << shift);
                    lanes::update_with(&mut sums[at..], part, add);
                };
                filter.run(geometry, plane.cast(), zero, Sink::Finish(add), pool)?;
            }
        }
        match self.output {
            TensorType::INT16 => {
                self.requantizer.apply(self.level, sums, bytemuck::cast_slice_mut::<_, i16>(out))
            }
            _ => self.requantizer.apply(self.level, sums, out),
        }
        pool.recycle(totals);
        pool.recycle(plane);
        Ok(())
    }

    /// Writes one byte of each input, counted from the type's lowest code, and returns that byte of
    /// the zero point.
    fn input_digit(&self, images: &[u8], place: u32, plane: &mut [u8]) -> u8 {
        let (dtype, zero_point) = self.input;
        if dtype == TensorType::INT16 {
            let digit = move |code: i16| ((code as u16 ^ 0x8000) >> (8 * place)) as u8;
            lanes::map(bytemuck::cast_slice(images), plane, digit);
            return digit(zero_point as i16);
        }
        let flip = if dtype == TensorType::INT8 { 0x80 } else { 0 };
        lanes::map(images, plane, move |code| code ^ flip);
        zero_point as u8 ^ flip
    }
}
