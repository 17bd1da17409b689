//! Operators that read or replace a box within a tensor.

use super::{integers, length, moving, per_axis, rank, rank_limits, read, read_as, version_if};
use super::{whole, write};
use crate::model::schema::{BuiltinOperator as Op, StridedSliceOptions};
use crate::model::tensor::Shape;
use crate::runtime::kernels::strided::Layout;
use crate::runtime::ops::violation::Effect;
use crate::runtime::ops::{Descriptor, Kernel, Operands, Site, Violation, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure};

pub const OPERATORS: &[Descriptor] = &[
    moving(Op::SLICE, slice)
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(4, 2, 4))
        .form_version(|site| version_if(rank(site) > 4, v(5, 2, 5)))
        .refusals(|site, _| slice_limits(site))
        .violations(slice_limits),
    moving(Op::STRIDED_SLICE, strided_slice)
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(1, 2, 3))
        .form_version(|site| version_if(rank(site) > 4, v(4, 2, 2)))
        .refusals(|site, _| strided_slice_limits(site))
        .violations(strided_slice_limits),
    moving(Op::DYNAMIC_UPDATE_SLICE, dynamic_update_slice)
        .data(Operands::At(&[0, 1]))
        .int8(Backends::CPU, v(1, 2, 9))
        .int16(Backends::CPU, v(1, 2, 20)),
];

fn slice_limits(site: &Site) -> Vec<Violation> {
    rank_limits(site, &[(Backends::MICRO, 5)])
}

fn strided_slice_limits(site: &Site) -> Vec<Violation> {
    let options: StridedSliceOptions = site.options();
    let is_rare = options.offset || options.ellipsis_mask | options.new_axis_mask != 0;
    let rare = (is_rare, Backends::MICRO, "it has an ellipsis, a new axis or relative ends");
    [rank_limits(site, &[(Backends::MICRO, 4)]), Violation::among(Effect::Fails, [rare])].concat()
}

fn slice(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let input = inputs.get(0)?;
        let shape = input.shape();
        let starts = per_axis(inputs.get(1)?, shape.len())?;
        let sizes = per_axis(inputs.get(2)?, shape.len())?;
        let mut view = whole(input);
        for (axis, (start, size)) in starts.into_iter().zip(sizes).enumerate() {
            let start = length(start)?;
            let len = if size == -1 { shape[axis].saturating_sub(start) } else { length(size)? };
            view = view.narrowed(axis, start, len)?;
        }
        read(input, &view, pool)
    })
}

fn strided_slice(site: &Site) -> Result<Kernel> {
    let options: StridedSliceOptions = site.options();
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let begins = integers(inputs.get(1)?)?;
        let ends = per_axis(inputs.get(2)?, begins.len())?;
        let steps = per_axis(inputs.get(3)?, begins.len())?;
        let (view, shape) = subscript(input.shape(), &options, [&begins, &ends, &steps])?;
        read_as(input, &view, &shape, pool)
    })
}

/// What a Python subscript sees of `old`, and the shape of its result. Each entry of the subscript
/// is an ellipsis, a new axis, one index or a range, as the masks say.
fn subscript(
    old: &[usize],
    options: &StridedSliceOptions,
    [begins, ends, steps]: [&[i64]; 3],
) -> Result<(Layout, Shape)> {
    let has = |mask: i32, entry: usize| mask >> entry & 1 == 1;
    let uses_axis = |&entry: &usize| !has(options.ellipsis_mask | options.new_axis_mask, entry);
    let used = (0..begins.len()).filter(uses_axis).count();
    ensure!(used <= old.len(), "it slices {used} axes of the shape {old:?}");
    let mut view = Layout::dense(old);
    let mut shape = Shape::new();
    let mut axis = 0;
    let mut unnamed = old.len() - used;
    for (entry, &step) in steps.iter().enumerate() {
        if has(options.ellipsis_mask, entry) {
            shape.extend_from_slice(&old[axis..][..unnamed]);
            axis += std::mem::take(&mut unnamed);
            continue;
        }
        if has(options.new_axis_mask, entry) {
            shape.push(1);
            continue;
        }
        ensure!(step != 0, "it has a stride of zero");
        let len = old[axis] as i64;
        let (first, past) = if step > 0 { (0, len) } else { (len - 1, -1) };
        let place = |index: i64| {
            let index = if index < 0 { index + len } else { index };
            index.clamp(first.min(past), first.max(past))
        };
        let begin = if has(options.begin_mask, entry) { first } else { place(begins[entry]) };
        let end = ends[entry].saturating_add(if options.offset { begin } else { 0 });
        let end = if has(options.end_mask, entry) { past } else { place(end) };
        let span = ((end - begin) * step.signum()).max(0) as usize;
        let mut count = span.div_ceil(step.unsigned_abs() as usize);
        if has(options.shrink_axis_mask, entry) {
            count = 1;
        } else {
            shape.push(count);
        }
        view = view.stepped(axis, begin, count, step)?;
        axis += 1;
    }
    shape.extend_from_slice(&old[axis..]);
    Ok((view, shape))
}

/// The start moves as far as it must for the update to fit.
fn dynamic_update_slice(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let mut output = inputs.take(0, pool)?;
        let update = inputs.get(1)?;
        let rank = output.shape().len();
        ensure!(update.shape().len() == rank, "{update:?} cannot update {output:?}");
        let mut place = whole(&output);
        for (axis, start) in per_axis(inputs.get(2)?, rank)?.into_iter().enumerate() {
            let len = update.shape()[axis];
            let start = (start.max(0) as usize).min(output.shape()[axis].saturating_sub(len));
            place = place.narrowed(axis, start, len)?;
        }
        write(update, &whole(update), &mut output, &place)?;
        Ok(output)
    })
}
