//! The Fourier transform, and the parts of complex numbers.

use num_complex::{Complex32, Complex64};

use super::movement::lengths;
use super::{Descriptor, Kernel, Site, single};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::runtime::kernels::fourier::Fourier;
use crate::support::error::{Result, ensure, invalid};
use crate::support::limits;

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::RFFT2D, real_fourier),
    Descriptor::new(Op::REAL, |_| part(|z| z.re)),
    Descriptor::new(Op::IMAG, |_| part(|z| z.im)),
    Descriptor::new(Op::COMPLEX_ABS, |_| part(|z| libm::hypotf(z.re, z.im))),
];

fn part(of: impl Fn(Complex32) -> f32 + Send + Sync + 'static) -> Result<Kernel> {
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let mut output = pool.tensor(TensorType::FLOAT32, input.shape())?;
        output.cast_mut().iter_mut().zip(input.values()?).for_each(|(x, &z)| *x = of(z));
        Ok(output)
    })
}

/// Transforms the last two axes, and keeps the half of the last that the rest mirrors.
fn real_fourier(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let input = inputs.get(0)?;
        let lens = lengths(inputs.get(1)?)?;
        let (&[ref batch @ .., rows, columns], &[height, width]) = (input.shape(), &lens[..])
        else {
            return Err(invalid!("it cannot transform {input:?} with the lengths {lens:?}"));
        };
        ensure!(
            lens.iter().all(|len| len.is_power_of_two() && *len <= limits::FOURIER_LENGTH),
            "its lengths {lens:?} are not powers of two up to {}",
            limits::FOURIER_LENGTH
        );
        let kept = width / 2 + 1;
        let mut output = pool.zeros(TensorType::COMPLEX64, &[batch, &[height, kept]].concat())?;
        let across = Fourier::new(width);
        let down = Fourier::new(height);
        let mut line = Vec::new();
        let narrow = |z: &Complex64| Complex32::new(z.re as f32, z.im as f32);
        let images = input.values::<f32>()?.chunks((rows * columns).max(1));
        for (image, spectrum) in images.zip(output.cast_mut().chunks_mut(height * kept)) {
            for (row, result) in image.chunks(columns).zip(spectrum.chunks_mut(kept)) {
                across.transform(row.iter().map(|&x| f64::from(x).into()), &mut line);
                result.iter_mut().zip(&line).for_each(|(result, z)| *result = narrow(z));
            }
            // Signals come as images of one row, which is then all there is to do.
            for first in 0..if height > 1 { kept } else { 0 } {
                let column = spectrum[first..].iter().step_by(kept);
                down.transform(column.map(|z| Complex64::new(z.re.into(), z.im.into())), &mut line);
                let column = spectrum[first..].iter_mut().step_by(kept);
                column.zip(&line).for_each(|(result, z)| *result = narrow(z));
            }
        }
        Ok(output)
    })
}
