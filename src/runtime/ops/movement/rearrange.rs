//! Operators that reorder or repeat the elements of one tensor.

use super::pad::{margins, padded, real_zero};
use super::{axis, integers, length, lengths, moving, per_axis, rank, read, read_as};
use super::{version_if, whole, write};
use crate::model::schema::{
    BuiltinOperator as Op, DepthToSpaceOptions, ReverseSequenceOptions, SpaceToDepthOptions,
};
use crate::model::tensor::{Shape, Tensor, element_count};
use crate::runtime::ops::class::Commutes;
use crate::runtime::ops::violation::miscomputes_if;
use crate::runtime::ops::{Compute, Descriptor, Kernel, Site, Violation, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, invalid};

const fn batching(code: Op, prepare: fn(&Site) -> Result<Kernel>) -> Descriptor {
    moving(code, prepare)
        .int8(Backends::CPU, v(2, 1, 14))
        .int16(Backends::LITERT, v(4, 2, 12))
        .form_version(|site| version_if(rank(site) != 4, v(3, 2, 3)))
}

pub const OPERATORS: &[Descriptor] = &[
    moving(Op::TRANSPOSE, transpose)
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(5, 2, 4))
        .form_version(|site| version_if(rank(site) > 4, v(4, 2, 3))),
    moving(Op::BROADCAST_TO, broadcast_to)
        .int8(Backends::CPU, v(3, 2, 5))
        .int16(Backends::CPU, v(3, 2, 5))
        .form_version(|_| v(2, 2, 5)),
    // The reference resolver refuses the versions meant for int8 TILE and DEPTH_TO_SPACE.
    moving(Op::TILE, tile)
        .float(Backends::LITERT)
        .int8(Backends::LITERT, v(1, 2, 8))
        .int16(Backends::LITERT, v(1, 2, 20)),
    moving(Op::DEPTH_TO_SPACE, depth_to_space).int8(Backends::CPU, v(1, 2, 5)),
    moving(Op::SPACE_TO_DEPTH, space_to_depth).int8(Backends::CPU, v(2, 1, 14)),
    batching(Op::SPACE_TO_BATCH_ND, space_to_batch)
        .commutes(Commutes::First)
        .refusals(|site, compute| raw_padding(site, compute == Compute::Int8))
        .violations(|site| {
            raw_padding(site, site.output_affine(0).is_ok_and(|a| a.zero_point != 0))
        }),
    batching(Op::BATCH_TO_SPACE_ND, batch_to_space).commutes(Commutes::First),
    moving(Op::REVERSE_V2, reverse)
        .int8(Backends::CPU, v(3, 2, 5))
        .int16(Backends::CPU, v(1, 1, 14)),
    moving(Op::REVERSE_SEQUENCE, reverse_sequence)
        .float(Backends::LITERT)
        .int16(Backends::LITERT, v(1, 1, 14)),
];

fn raw_padding(site: &Site, has_zero_point: bool) -> Vec<Violation> {
    let margins = site.constant(2).ok().flatten();
    let pads = margins.is_none_or(|margins| margins.bytes().iter().any(|&byte| byte != 0));
    let reason = "it pads with the code 0, whatever the zero point";
    miscomputes_if(has_zero_point && pads, Backends::MICRO, reason)
}

fn axes(tensor: &Tensor, rank: usize) -> Result<Shape> {
    integers(tensor)?.into_iter().map(|index| axis(index, rank)).collect()
}

fn transpose(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let input = inputs.get(0)?;
        let order = axes(inputs.get(1)?, input.shape().len())?;
        let view = whole(input).permuted(&order)?;
        if order.iter().filter(|&&axis| input.shape()[axis] != 1).is_sorted() {
            return inputs.take(0, pool)?.reshaped(view.shape());
        }
        read(input, &view, pool)
    })
}

fn broadcast_to(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let input = inputs.get(0)?;
        read(input, &whole(input).broadcast(&lengths(inputs.get(1)?)?)?, pool)
    })
}

fn tile(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let input = inputs.get(0)?;
        let mut view = whole(input);
        let mut shape = Shape::from(input.shape());
        for (axis, times) in per_axis(inputs.get(1)?, shape.len())?.into_iter().enumerate() {
            view = view.repeated(2 * axis, length(times)?);
            shape[axis] *= length(times)?;
        }
        read_as(input, &view, &shape, pool)
    })
}

fn image_shape(input: &Tensor) -> Result<[usize; 4]> {
    input.shape().try_into().map_err(|_| invalid!("its input is {input:?}, not 4 axes"))
}

fn space_to_depth(site: &Site) -> Result<Kernel> {
    let block = length(site.options::<SpaceToDepthOptions>().block_size)?;
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let [batch, height, width, depth] = image_shape(input)?;
        let view = whole(input).split(2, block)?.split(1, block)?.permuted(&[0, 1, 3, 2, 4, 5])?;
        let shape = [batch, height / block, width / block, depth.saturating_mul(block * block)];
        read_as(input, &view, &shape, pool)
    })
}

fn depth_to_space(site: &Site) -> Result<Kernel> {
    let block = length(site.options::<DepthToSpaceOptions>().block_size)?;
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let [batch, height, width, depth] = image_shape(input)?;
        ensure!(
            block > 0 && depth.is_multiple_of(block * block),
            "{depth} channels do not make blocks of {block} by {block}"
        );
        let view = whole(input).split(3, depth / block)?.permuted(&[0, 1, 3, 2, 4])?;
        let shape = [batch, height * block, width * block, depth / (block * block)];
        read_as(input, &view, &shape, pool)
    })
}

/// The size of a block along each spatial axis. Those axes follow the batch.
fn blocks(tensor: &Tensor, input: &Tensor) -> Result<Shape> {
    let blocks = lengths(tensor)?;
    ensure!(
        blocks.len() < input.shape().len() && !blocks.contains(&0),
        "blocks of {blocks:?} do not suit {input:?}"
    );
    Ok(blocks)
}

fn space_to_batch(site: &Site) -> Result<Kernel> {
    let zero = real_zero(site)?;
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let blocks = blocks(inputs.get(1)?, input)?;
        let rank = input.shape().len();
        let spatial = blocks.len();
        let mut all_margins = vec![[0, 0]; rank];
        all_margins[1..=spatial].copy_from_slice(&margins(inputs.get(2)?, spatial)?);
        let padded = padded(input, &all_margins, &zero, pool)?;
        let mut view = whole(&padded);
        let mut shape = Shape::from(padded.shape());
        for (index, &block) in blocks.iter().enumerate() {
            view = view.split(1 + 2 * index, block)?;
            shape[1 + index] /= block;
            shape[0] = shape[0].saturating_mul(block);
        }
        // The position within a block becomes the slowest part of the batch.
        let within = (1..=spatial).map(|index| 2 * index);
        let between = (1..=spatial).map(|index| 2 * index - 1);
        let order: Shape =
            within.chain([0]).chain(between).chain(2 * spatial + 1..rank + spatial).collect();
        let output = read_as(&padded, &view.permuted(&order)?, &shape, pool);
        pool.recycle(padded);
        output
    })
}

fn batch_to_space(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let input = inputs.get(0)?;
        let blocks = blocks(inputs.get(1)?, input)?;
        let rank = input.shape().len();
        let spatial = blocks.len();
        let mut view = whole(input);
        let mut shape = Shape::from(input.shape());
        ensure!(
            shape[0].is_multiple_of(element_count(&blocks)),
            "a batch of {} does not make blocks of {blocks:?}",
            shape[0]
        );
        for (index, &block) in blocks.iter().enumerate() {
            shape[0] /= block;
            shape[1 + index] *= block;
            view = view.split(index, shape[0])?;
        }
        let interleaved = (0..spatial).flat_map(|index| [spatial + 1 + index, index]);
        let order: Shape = [spatial]
            .into_iter()
            .chain(interleaved)
            .chain(2 * spatial + 1..rank + spatial)
            .collect();
        let uncropped = read_as(input, &view.permuted(&order)?, &shape, pool)?;
        let mut view = whole(&uncropped);
        for (axis, [before, after]) in (1..).zip(margins(inputs.get(2)?, spatial)?) {
            view = view.narrowed(axis, before, shape[axis].saturating_sub(before + after))?;
        }
        let output = read(&uncropped, &view, pool);
        pool.recycle(uncropped);
        output
    })
}

fn reverse(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let input = inputs.get(0)?;
        let mut view = whole(input);
        for axis in axes(inputs.get(1)?, input.shape().len())? {
            let len = input.shape()[axis];
            view = view.stepped(axis, len as i64 - 1, len, -1)?;
        }
        read(input, &view, pool)
    })
}

/// Reverses the start of each sequence in a batch, and leaves the rest.
fn reverse_sequence(site: &Site) -> Result<Kernel> {
    let options: ReverseSequenceOptions = site.options();
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let rank = input.shape().len();
        let time = axis(options.seq_dim, rank)?;
        let batch = axis(options.batch_dim, rank)?;
        let mut output = pool.copy(input)?;
        for (item, len) in per_axis(inputs.get(1)?, input.shape()[batch])?.into_iter().enumerate() {
            let sequence = whole(input).narrowed(batch, item, 1)?;
            let count = length(len)?;
            let backwards = sequence.clone().stepped(time, len - 1, count, -1)?;
            write(input, &backwards, &mut output, &sequence.narrowed(time, 0, count)?)?;
        }
        Ok(output)
    })
}
