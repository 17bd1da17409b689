//! Pools. Padding counts for nothing, and the integer forms work on raw codes.

use super::{Descriptor, Kernel, Scales, Site, Violation, layers::clamp_of, single, v};
use crate::model::numeric::{Codes, Range};
use crate::model::schema::{BuiltinOperator as Op, Padding, Pool2DOptions, TensorType};
use crate::model::tensor::Element;
use crate::runtime::kernels::pool::{Reduction, reduce_windows};
use crate::runtime::kernels::window::Slide;
use crate::runtime::ops::class::{Commutes, NoiseGain};
use crate::runtime::ops::violation::falls_back_if;
use crate::runtime::target::Backends;
use crate::support::error::{Result, invalid, unsupported};

const fn quantizable(code: Op, scales: Scales) -> Descriptor {
    Descriptor::new(code, prepare)
        .scales(scales)
        .float(Backends::CPU)
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(3, 2, 3))
        .refusals(|site, _| npu_limits(site))
}

pub const OPERATORS: &[Descriptor] = &[
    quantizable(Op::AVERAGE_POOL_2D, Scales::Averaged)
        .noise_gain(NoiseGain::Average)
        .commutes(Commutes::First),
    quantizable(Op::MAX_POOL_2D, Scales::Selected).commutes(Commutes::First),
    Descriptor::new(Op::L2_POOL_2D, prepare).float(Backends::CPU),
];

fn npu_limits(site: &Site) -> Vec<Violation> {
    let options: Pool2DOptions = site.options();
    let is_padded_average =
        site.node.code == Op::AVERAGE_POOL_2D && options.padding == Padding::SAME;
    let too_large = is_padded_average && options.filter_height.max(options.filter_width) > 8;
    falls_back_if(too_large, Backends::ETHOS_U, "a padded window is larger than 8x8")
}

fn prepare(site: &Site) -> Result<Kernel> {
    let options = site.options();
    let bounds = clamp_of(site);
    let code = site.node.code;
    let dtype = site.input(0)?.dtype;
    if dtype == TensorType::FLOAT32 {
        return match code {
            Op::MAX_POOL_2D => pooling::<f32, _>(options, Maximum(bounds)),
            Op::AVERAGE_POOL_2D => pooling::<f32, _>(options, Average(bounds)),
            _ => pooling(options, RootMeanSquare(bounds)),
        };
    }
    let refusal = || unsupported!("there is no kernel for {dtype} values");
    let all = dtype.codes().ok_or_else(refusal)?;
    let output = site.output_affine(0)?;
    let codes =
        Codes { min: output.quantize(bounds.min, all), max: output.quantize(bounds.max, all) };
    match (code, dtype) {
        (Op::MAX_POOL_2D, TensorType::INT8) => pooling::<i8, _>(options, Maximum(codes)),
        (Op::MAX_POOL_2D, TensorType::UINT8) => pooling::<u8, _>(options, Maximum(codes)),
        (Op::MAX_POOL_2D, TensorType::INT16) => pooling::<i16, _>(options, Maximum(codes)),
        (Op::AVERAGE_POOL_2D, TensorType::INT8) => pooling::<i8, _>(options, Average(codes)),
        (Op::AVERAGE_POOL_2D, TensorType::UINT8) => pooling::<u8, _>(options, Average(codes)),
        (Op::AVERAGE_POOL_2D, TensorType::INT16) => pooling::<i16, _>(options, Average(codes)),
        _ => Err(refusal()),
    }
}

fn pooling<T: Element, R>(options: Pool2DOptions, reduction: R) -> Result<Kernel>
where
    R: Reduction<T> + Send + Sync + 'static,
{
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let &[batch, height, width, channels] = input.shape() else {
            return Err(invalid!("its input has the shape {:?}, not 4 axes", input.shape()));
        };
        let slide = |len, taps: i32, stride| {
            Slide::new(len, taps.max(0) as usize, stride, 1, options.padding == Padding::SAME)
        };
        let down = slide(height, options.filter_height, options.stride_h)?;
        let across = slide(width, options.filter_width, options.stride_w)?;
        let mut output = pool.tensor(T::TYPE, &[batch, down.output, across.output, channels])?;
        if !output.is_empty() {
            let geometry = ([down, across], channels);
            reduce_windows(&reduction, geometry, input.values()?, output.cast_mut(), pool)?;
        }
        Ok(output)
    })
}

/// Each reduction holds the bounds of the fused activation.
struct Maximum<B>(B);
struct Average<B>(B);
struct RootMeanSquare(Range);

macro_rules! reduction {
    ($name:ty: $type:ty => $total:ty, from $empty:expr, $lift:expr, $join:expr, $finish:expr) => {
        impl Reduction<$type> for $name {
            type Total = $total;
            const EMPTY: $total = $empty;

            #[inline(always)]
            fn lift(x: $type) -> $total {
                $lift(x)
            }

            #[inline(always)]
            fn join(a: $total, b: $total) -> $total {
                $join(a, b)
            }

            #[inline(always)]
            fn finish(&self, total: $total, count: usize) -> $type {
                self.0.clamp($finish(total, count)) as $type
            }
        }
    };
}

reduction!(Maximum<Range>: f32 => f32, from f32::MIN,
    |x| x, |a, b| if b > a { b } else { a }, |most, _| most);
reduction!(Average<Range>: f32 => f32, from 0.0,
    |x| x, |a, b| a + b, |sum, count| sum / count as f32);
reduction!(RootMeanSquare: f32 => f32, from 0.0,
    |x| x * x, |a, b| a + b, |sum, count| f32::sqrt(sum / count as f32));

macro_rules! integer_reductions {
    ($($type:ty),*) => {$(
        reduction!(Maximum<Codes>: $type => $type, from <$type>::MIN,
            |x| x, Ord::max, |most, _| i32::from(most));
        reduction!(Average<Codes>: $type => f64, from 0.0,
            f64::from, |a, b| a + b, |sum, count| f64::round(sum / count as f64) as i32);
    )*};
}

integer_reductions!(i8, u8, i16);
