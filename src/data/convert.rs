//! Samples into the type that an input takes. No value changes silently, except by quantizing.

use std::borrow::Cow;

use half::{bf16, f16};

use super::Slot;
use crate::model::numeric::Affine;
use crate::model::schema::TensorType as T;
use crate::model::tensor::{Element, Pool, Tensor};
use crate::runtime::kernels::simd::vectorized;
use crate::support::error::{Result, ensure, invalid, unsupported};

impl Slot {
    /// The scale of `sample`, if it holds this input's own codes and not real numbers.
    pub fn codes_in(&self, sample: &Tensor) -> Option<Affine> {
        if sample.dtype() == self.dtype { self.affine } else { None }
    }

    /// `sample` in this input's type. It holds real numbers, or codes with the parameters `coded`.
    pub fn convert(&self, sample: Tensor, coded: Option<Affine>) -> Result<Tensor> {
        let is_float = sample.dtype().is_float();
        if is_float {
            check_finite(&sample.to_f32()?)?;
        }
        if sample.dtype() == self.dtype && coded == self.affine {
            return Ok(sample);
        }
        let reals = || -> Result<Cow<[f32]>> {
            let mut reals = sample.to_f32()?;
            if let Some(affine) = coded {
                reals.to_mut().iter_mut().for_each(|x| *x = affine.dequantize(*x as i32));
            }
            Ok(reals)
        };
        let shape = sample.shape();
        match (self.dtype, self.affine.zip(self.dtype.codes())) {
            (T::FLOAT32, _) => Tensor::new(shape, &reals()?),
            (T::FLOAT64, _) => collect(shape, &reals()?, f64::from),
            (T::FLOAT16, _) => collect(shape, &reals()?, f16::from_f32),
            (T::BFLOAT16, _) => collect(shape, &reals()?, bf16::from_f32),
            (_, Some((Affine { scale, zero_point }, codes))) => {
                // Ties go to even, as in the NumPy code with which users feed such inputs.
                let code = |x: f32| {
                    codes.clamp(((x / scale).round_ties_even() as i32).saturating_add(zero_point))
                };
                let reals = reals()?;
                vectorized(
                    #[inline(always)]
                    || match self.dtype {
                        T::INT8 => collect(shape, &reals, |x| code(x) as i8),
                        T::UINT8 => collect(shape, &reals, |x| code(x) as u8),
                        T::INT16 => collect(shape, &reals, |x| code(x) as i16),
                        T::INT32 => collect(shape, &reals, code),
                        other => Err(unsupported!("{other} inputs cannot be fed")),
                    },
                )
            }
            _ if is_float => self.integers(shape, &whole_numbers(&sample)?),
            _ => self.integers(shape, &sample.to_i64()?),
        }
    }

    fn integers(&self, shape: &[usize], values: &[i64]) -> Result<Tensor> {
        let dtype = self.dtype;
        let width = self.dtype.bytes_for(&[])?;
        let spare_bits = 64_usize.saturating_sub(8 * width);
        let range = match dtype {
            T::BOOL => 0..=1,
            T::INT8 | T::INT16 | T::INT32 | T::INT64 => {
                i64::MIN >> spare_bits..=i64::MAX >> spare_bits
            }
            T::UINT8 | T::UINT16 | T::UINT32 => 0..=i64::MAX >> (spare_bits - 1),
            T::UINT64 => 0..=i64::MAX,
            _ => return Err(unsupported!("the input `{}` takes only {dtype} data", self.name)),
        };
        let mut tensor = Pool::default().tensor(dtype, shape)?;
        for (bytes, value) in tensor.bytes_mut().chunks_exact_mut(width).zip(values) {
            ensure!(
                range.contains(value),
                "{value} does not fit the {dtype} input `{}`",
                self.name
            );
            bytes.copy_from_slice(&value.to_le_bytes()[..width]);
        }
        Ok(tensor)
    }
}

#[inline(always)]
fn collect<E: Element>(shape: &[usize], reals: &[f32], each: impl Fn(f32) -> E) -> Result<Tensor> {
    let mut tensor = Pool::default().tensor(E::TYPE, shape)?;
    tensor.cast_mut().iter_mut().zip(reals).for_each(|(element, &x)| *element = each(x));
    Ok(tensor)
}

/// The elements of a tensor of any numeric type, which must all be integers.
pub fn whole_numbers(tensor: &Tensor) -> Result<Vec<i64>> {
    let whole = |x: f64| match x.fract() == 0.0 {
        true => Ok(x as i64),
        false => Err(invalid!("it holds {x} where a whole number is needed")),
    };
    match tensor.dtype() {
        T::FLOAT64 => tensor.cast().iter().copied().map(whole).collect(),
        T::FLOAT16 | T::BFLOAT16 | T::FLOAT32 => {
            tensor.to_f32()?.iter().map(|&x| whole(x.into())).collect()
        }
        _ => tensor.to_i64(),
    }
}

/// An additive attention mask, of zeros and minus infinity alone, is the one exception.
fn check_finite(values: &[f32]) -> Result<()> {
    let finite = vectorized(
        #[inline(always)]
        || values.iter().fold(true, |all, x| all & x.is_finite()),
    );
    if finite || values.iter().all(|&x| x == 0.0 || x == f32::NEG_INFINITY) {
        return Ok(());
    }
    let at = values.iter().position(|x| !x.is_finite()).unwrap_or_default();
    Err(invalid!("element {at} is {}; repair or remove this sample", values[at]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert<E: Element>(values: &[E], dtype: T, affine: Option<Affine>) -> Result<Tensor> {
        let slot = Slot { dtype, affine, ..Slot::default() };
        let sample = Tensor::new(&[values.len()], values)?;
        let coded = slot.codes_in(&sample);
        slot.convert(sample, coded)
    }

    #[test]
    fn reals_are_quantized_and_codes_kept() {
        let affine = Some(Affine::new(0.5, 3));
        let quantized = convert(&[0.25_f64, 0.75, -1.0, 500.0], T::INT8, affine).unwrap();
        assert_eq!(quantized.values::<i8>().unwrap(), [3, 5, 1, 127]);
        assert_eq!(convert(&[7_i8], T::INT8, affine).unwrap().values::<i8>().unwrap(), [7]);
    }

    #[test]
    fn integers_must_be_whole_and_fit() {
        let ids = convert(&[16_777_217.0_f64, -2.0], T::INT32, None).unwrap();
        assert_eq!(ids.values::<i32>().unwrap(), [16_777_217, -2]);
        assert!(convert(&[255_i64], T::UINT8, None).is_ok());
        assert!(convert(&[256_i64], T::UINT8, None).is_err());
        assert!(convert(&[0.5_f32], T::INT32, None).is_err());
    }

    #[test]
    fn only_masks_may_be_infinite() {
        assert!(convert(&[0.0, f32::NEG_INFINITY], T::FLOAT32, None).is_ok());
        assert!(convert(&[1.0, f32::NEG_INFINITY], T::FLOAT32, None).is_err());
        let error = convert(&[0.0, f64::NAN], T::FLOAT32, None).unwrap_err();
        assert!(error.to_string().contains("element 1 is NaN"), "{error}");
    }
}
