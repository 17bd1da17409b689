//! Operators that add elements around or between those of a tensor.

use super::{element_size, fill, filled, length, moving, per_axis, rank, version_if, whole, write};
use crate::model::schema::{
    BuiltinOperator as Op, BuiltinOptions2, MirrorPadMode, MirrorPadOptions,
};
use crate::model::tensor::{Pool, Shape, Tensor};
use crate::runtime::kernels::strided::Layout;
use crate::runtime::ops::class::Commutes;
use crate::runtime::ops::{Descriptor, Kernel, Operands, Site, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, invalid};

const fn padding(code: Op) -> Descriptor {
    moving(code, pad)
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(3, 2, 4))
        .form_version(|site| version_if(rank(site) > 4, v(4, 2, 6)))
}

pub const OPERATORS: &[Descriptor] = &[
    padding(Op::PAD).commutes(Commutes::Padding),
    padding(Op::PADV2).commutes(Commutes::Padding).data(Operands::At(&[0, 2])),
    moving(Op::MIRROR_PAD, mirror_pad)
        .commutes(Commutes::Padding)
        .int8(Backends::ALL, v(2, 2, 3))
        .int16(Backends::LITERT, v(3, 2, 12)),
    moving(Op::DILATE, dilate).data(Operands::At(&[0, 2])).float(Backends::LITERT),
    moving(Op::STABLEHLO_PAD, stablehlo_pad).data(Operands::All).float(Backends::LITERT),
];

/// The element of the node's output that stands for zero.
pub(super) fn real_zero(site: &Site) -> Result<Tensor> {
    let output = site.output(0)?;
    let code = i128::from(output.affine().map_or(0, |affine| affine.zero_point));
    let mut zero = Pool::default().tensor(output.dtype, &[])?;
    zero.bytes_mut().copy_from_slice(&code.to_le_bytes()[..element_size(output.dtype)?]);
    Ok(zero)
}

/// An operand that says how many elements come before and after each of `count` axes.
pub(super) fn margins(tensor: &Tensor, count: usize) -> Result<Vec<[usize; 2]>> {
    let numbers = per_axis(tensor, 2 * count)?;
    numbers.as_chunks().0.iter().map(|&[a, b]| Ok([length(a)?, length(b)?])).collect()
}

/// `input` within margins of `value`, one pair for each axis. No element is written twice.
pub(super) fn padded(
    input: &Tensor,
    margins: &[[usize; 2]],
    value: &Tensor,
    pool: &mut Pool,
) -> Result<Tensor> {
    let axes = input.shape().iter().zip(margins);
    let shape: Shape = axes.clone().map(|(len, [before, after])| before + len + after).collect();
    let mut output = pool.tensor(input.dtype(), &shape)?;
    let mut inside = Layout::dense(&shape);
    for (axis, (&len, &[before, after])) in axes.enumerate() {
        fill(value, &mut output, &inside.clone().narrowed(axis, 0, before)?)?;
        fill(value, &mut output, &inside.clone().narrowed(axis, before + len, after)?)?;
        inside = inside.narrowed(axis, before, len)?;
    }
    write(input, &whole(input), &mut output, &inside)?;
    Ok(output)
}

fn pad(site: &Site) -> Result<Kernel> {
    let zero = real_zero(site)?;
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let margins = margins(inputs.get(1)?, input.shape().len())?;
        padded(input, &margins, inputs.optional(2).unwrap_or(&zero), pool)
    })
}

fn mirror_pad(site: &Site) -> Result<Kernel> {
    // A reflection does not repeat the element at the edge.
    let skip = i64::from(site.options::<MirrorPadOptions>().mode == MirrorPadMode::REFLECT);
    single(move |inputs, pool| {
        let mut tensor = inputs.take(0, pool)?;
        let margins = margins(inputs.get(1)?, tensor.shape().len())?;
        for (axis, [before, after]) in margins.into_iter().enumerate().rev() {
            if before + after == 0 {
                continue;
            }
            let mut shape = Shape::from(tensor.shape());
            let len = std::mem::replace(&mut shape[axis], before + tensor.shape()[axis] + after);
            let mut wider = pool.tensor(tensor.dtype(), &shape)?;
            for (first, count, step, start) in [
                (before as i64 - 1 + skip, before, -1, 0),
                (0, len, 1, before),
                (len as i64 - 1 - skip, after, -1, before + len),
            ] {
                let view = whole(&tensor).stepped(axis, first, count, step)?;
                let place = Layout::dense(&shape).narrowed(axis, start, count)?;
                write(&tensor, &view, &mut wider, &place)?;
            }
            pool.recycle(std::mem::replace(&mut tensor, wider));
        }
        Ok(tensor)
    })
}

/// How one axis is spread out: margins, which crop if negative, and the step between elements.
struct Spread {
    before: i64,
    after: i64,
    step: usize,
}

fn spread(input: &Tensor, axes: &[Spread], value: &Tensor, pool: &mut Pool) -> Result<Tensor> {
    ensure!(axes.len() == input.shape().len(), "it pads {} axes of {input:?}", axes.len());
    let new_length = |(&len, axis): (&usize, &Spread)| {
        let span = if len == 0 { 0 } else { (len as i64 - 1) * axis.step as i64 + 1 };
        length(span.saturating_add(axis.before).saturating_add(axis.after).max(0))
    };
    let shape: Shape = input.shape().iter().zip(axes).map(new_length).collect::<Result<_>>()?;
    let mut output = filled(value, &shape, pool)?;
    let mut view = whole(input);
    let mut place = whole(&output);
    for (axis, &Spread { before, after, step }) in axes.iter().enumerate() {
        let cropped = |margin: i64| (margin.min(0).unsigned_abs() as usize).div_ceil(step);
        let count = input.shape()[axis].saturating_sub(cropped(before));
        let count = count.saturating_sub(cropped(after));
        let start = if before < 0 { before.rem_euclid(step as i64) } else { before };
        view = view.narrowed(axis, cropped(before), count)?;
        place = place.stepped(axis, start, count, step as i64)?;
    }
    write(input, &view, &mut output, &place)?;
    Ok(output)
}

fn dilate(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let steps = super::lengths(inputs.get(1)?)?;
        ensure!(!steps.contains(&0), "it has a dilation of zero");
        let axes: Vec<_> = steps.iter().map(|&step| Spread { before: 0, after: 0, step }).collect();
        spread(inputs.get(0)?, &axes, inputs.get(2)?, pool)
    })
}

fn stablehlo_pad(site: &Site) -> Result<Kernel> {
    let Some(BuiltinOptions2::StablehloPadOptions(options)) = site.node.options_2.as_deref() else {
        return Err(invalid!("its options are missing"));
    };
    let margins = options.edge_padding_low.iter().zip(&options.edge_padding_high);
    let axes: Vec<Spread> = (margins.zip(&options.interior_padding))
        .map(|((&before, &after), &gap)| Ok(Spread { before, after, step: length(gap)? + 1 }))
        .collect::<Result<_>>()?;
    single(move |inputs, pool| spread(inputs.get(0)?, &axes, inputs.get(1)?, pool))
}
