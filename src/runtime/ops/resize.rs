//! Resizing NHWC images.

use super::elementwise::{Domain, FIRST};
use super::{Compute, Descriptor, Kernel, Scales, Site, Version, Violation, single, v};
use crate::model::schema::{BuiltinOperator as Op, BuiltinOptions, TensorType};
use crate::model::tensor::Tensor;
use crate::runtime::kernels::resize::{self, Sampling};
use crate::runtime::ops::class::Commutes;
use crate::runtime::ops::violation::{fails_if, falls_back_if};
use crate::runtime::target::Backends as B;
use crate::support::error::{Result, ensure, invalid};

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::RESIZE_BILINEAR, bilinear)
        .commutes(Commutes::First)
        .scales(Scales::Averaged)
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL.difference(B::MICRO), v(4, 2, 5))
        .refusals(refusals)
        .form_version(|site| if alignment(site).1 { v(3, 2, 2) } else { Version::FIRST }),
    Descriptor::new(Op::RESIZE_NEAREST_NEIGHBOR, nearest)
        .commutes(Commutes::First)
        .scales(Scales::Selected)
        .micro_types(&[])
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(4, 2, 4))
        .refusals(refusals)
        .form_version(|site| match alignment(site) {
            (false, false) => Version::FIRST,
            _ => v(3, 2, 3),
        }),
];

/// The options `align_corners` and `half_pixel_centers`.
fn alignment(site: &Site) -> (bool, bool) {
    match &site.node.options {
        BuiltinOptions::ResizeBilinearOptions(o) => (o.align_corners, o.half_pixel_centers),
        BuiltinOptions::ResizeNearestNeighborOptions(o) => (o.align_corners, o.half_pixel_centers),
        _ => (false, false),
    }
}

fn refusals(site: &Site, _: Compute) -> Vec<Violation> {
    let (Ok(input), Ok(output)) = (site.input(0), site.output(0)) else { return Vec::new() };
    let (&[_, height, width, _], &[_, new_height, new_width, _]) =
        (&input.shape[..], &output.shape[..])
    else {
        return Vec::new();
    };
    let (align_corners, half_pixel_centers) = alignment(site);
    let span = |len: usize| len.saturating_sub(align_corners.into());
    let grows_by = |&factor: &usize| {
        (span(height) * factor, span(width) * factor) == (span(new_height), span(new_width))
    };
    let only_doubles = half_pixel_centers && site.node.code == Op::RESIZE_BILINEAR;
    let factors: &[usize] = if only_doubles { &[1, 2] } else { &[1, 2, 4, 8] };
    let fits = (height, width) == (1, 1) || factors.iter().any(grows_by);
    let computed_size = site.input(1).is_ok_and(|size| !size.is_constant());
    [
        falls_back_if(!fits, B::ETHOS_U, "the Ethos-U55 cannot resize by this factor"),
        fails_if(computed_size, B::MICRO | B::ETHOS_U, "the new size must be a constant"),
    ]
    .concat()
}

/// A kernel that has `fill` write an output that is not empty.
fn resizing(
    site: &Site,
    fill: fn(&Tensor, &mut Tensor, [Sampling; 2]) -> Result<()>,
) -> Result<Kernel> {
    let (align_corners, half_pixel_centers) = alignment(site);
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let size = inputs.get(1)?.to_i64()?;
        let (
            &[batch, height @ (1..), width @ (1..), channels],
            &[new_height @ (1..), new_width @ (1..)],
        ) = (input.shape(), &size[..])
        else {
            return Err(invalid!(
                "cannot resize {input:?} to the size {:?}",
                &size[..size.len().min(4)]
            ));
        };
        let samplings = [(height, new_height as usize), (width, new_width as usize)]
            .map(|(from, to)| Sampling { from, to, align_corners, half_pixel_centers });
        let shape = [batch, samplings[0].to, samplings[1].to, channels];
        let mut output = pool.tensor(input.dtype(), &shape)?;
        if !output.is_empty() {
            fill(input, &mut output, samplings)?;
        }
        Ok(output)
    })
}

fn nearest(site: &Site) -> Result<Kernel> {
    resizing(site, |input, output, samplings| {
        ensure!(input.dtype().bits() >= Some(8), "cannot resize {input:?}");
        let pixel = input.dtype().bytes_for(&input.shape()[3..])?;
        resize::nearest(input.bytes(), output.bytes_mut(), pixel, samplings);
        Ok(())
    })
}

fn bilinear(site: &Site) -> Result<Kernel> {
    let inner = resizing(site, |input, output, samplings| {
        let channels = input.shape()[3];
        macro_rules! blend {
            ($tap:ident, $blend:expr) => {
                resize::bilinear(
                    input.cast(),
                    output.cast_mut(),
                    channels,
                    samplings,
                    Sampling::$tap,
                    $blend,
                )
            };
        }
        match input.dtype() {
            TensorType::FLOAT32 => blend!(tap, float_blend),
            TensorType::UINT8 => blend!(tap, |[a, b, c, d]: [u8; 4], down, right| {
                (float_blend([a.into(), b.into(), c.into(), d.into()], down, right) + 0.5) as u8
            }),
            TensorType::INT8 => {
                blend!(fixed_tap, |x, down, right| fixed_blend::<i8>(x, down, right) as i8)
            }
            TensorType::INT16 => {
                blend!(fixed_tap, |x, down, right| fixed_blend::<i16>(x, down, right) as i16)
            }
            other => return Err(invalid!("cannot interpolate {other} values")),
        }
        Ok(())
    });
    match Domain::of(site)? {
        Domain::Float => Domain::Float.serve(site, FIRST, inner),
        _ => inner,
    }
}

#[inline(always)]
fn float_blend([a, b, c, d]: [f32; 4], down: f32, right: f32) -> f32 {
    let up = 1.0 - down;
    let left = 1.0 - right;
    a * up * left + b * down * left + c * up * right + d * down * right
}

#[inline(always)]
fn fixed_blend<T: Into<i64>>([a, b, c, d]: [T; 4], down: i64, right: i64) -> i64 {
    let mix = |low: i64, high: i64, weight: i64| low * Sampling::ONE + (high - low) * weight;
    let sum = mix(mix(a.into(), b.into(), down), mix(c.into(), d.into(), down), right);
    (sum + (1 << 19) - i64::from(sum < 0)) >> 20
}
