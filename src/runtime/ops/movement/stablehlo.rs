//! The operators that work on windows of a tensor in StableHLO's general terms.

use super::scatter::Combine;
use super::{
    element_size, filled, length, moving, per_axis, position, read, same_type, whole, write,
};
use crate::model::ir::{Graph, Node};
use crate::model::schema::{BuiltinOperator as Op, BuiltinOptions2, ReduceWindowFunction};
use crate::model::tensor::{Pool, Shape, Tensor, element_count};
use crate::runtime::kernels::dilated_window::{DilatedWindow, Slide};
use crate::runtime::kernels::strided::{self, Layout};
use crate::runtime::ops::control::control;
use crate::runtime::ops::{Descriptor, Inputs, Kernel, Site, single};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, invalid, unsupported};

pub const OPERATORS: &[Descriptor] = &[
    moving(Op::STABLEHLO_GATHER, gather).float(Backends::LITERT),
    control(Op::STABLEHLO_SCATTER).float(Backends::LITERT),
    Descriptor::new(Op::REDUCE_WINDOW, reduce_window),
];

/// As in LiteRT, the subgraph is never run: it holds at most one operator, which is recognised.
fn combine_of(body: &Graph) -> Result<Combine> {
    let codes: Vec<Op> = body.nodes().map(|(_, node)| node.code).collect();
    Ok(match codes[..] {
        [] => Combine::Replace,
        [Op::ADD | Op::STABLEHLO_ADD] => Combine::Add,
        [Op::MUL | Op::STABLEHLO_MULTIPLY] => Combine::Multiply,
        [Op::MINIMUM | Op::STABLEHLO_MINIMUM | Op::LOGICAL_AND | Op::STABLEHLO_AND] => {
            Combine::Minimum
        }
        [Op::MAXIMUM | Op::STABLEHLO_MAXIMUM | Op::LOGICAL_OR | Op::STABLEHLO_OR] => {
            Combine::Maximum
        }
        _ => {
            return Err(unsupported!("it combines by {codes:?}, not by a sum, product or extreme"));
        }
    })
}

fn axes(numbers: &[i64], rank: usize) -> Result<Shape> {
    ensure!(numbers.len() <= rank, "{numbers:?} names more than {rank} axes");
    numbers.iter().map(|&number| position(number, rank)).collect()
}

/// The axes of a tensor of windows: those that count the windows, then those within one.
fn windows_last(within: &[i64], rank: usize) -> Result<Shape> {
    let within = axes(within, rank)?;
    Ok((0..rank).filter(|axis| !within.contains(axis)).chain(within.iter().copied()).collect())
}

/// Where each of a batch of windows starts.
struct Starts {
    batch: Shape,
    /// The axes of the operand that an index vector speaks of.
    axes: Shape,
    vectors: Vec<i64>,
}

impl Starts {
    fn new(indices: &Tensor, vector_axis: i64, map: &[i64], rank: usize) -> Result<Self> {
        let mut view = whole(indices);
        if vector_axis == indices.shape().len() as i64 {
            view = view.repeated(indices.shape().len(), 1);
        }
        let order = windows_last(&[vector_axis], view.shape().len())?;
        let vectors = read(indices, &view.permuted(&order)?, &mut Pool::default())?;
        let mut batch = Shape::from(vectors.shape());
        ensure!(
            !map.is_empty() && batch.pop() == Some(map.len()),
            "{indices:?} does not hold starts for the axes {map:?}"
        );
        Ok(Self { batch, axes: axes(map, rank)?, vectors: vectors.to_i64()? })
    }

    /// For each window, its start along every axis of the operand.
    fn iter(&self, rank: usize) -> impl Iterator<Item = impl Iterator<Item = (usize, i64)>> {
        self.vectors.chunks(self.axes.len()).map(move |vector| {
            let start = |axis| self.axes.iter().position(|&a| a == axis).map_or(0, |at| vector[at]);
            (0..rank).map(move |axis| (axis, start(axis)))
        })
    }
}

/// A start moves as far as it must for its window to fit.
fn gather(site: &Site) -> Result<Kernel> {
    let Some(BuiltinOptions2::StablehloGatherOptions(options)) = site.node.options_2.as_deref()
    else {
        return Err(invalid!("its options are missing"));
    };
    let options = options.clone();
    let window: Shape =
        options.slice_sizes.iter().map(|&len| length(len)).collect::<Result<_>>()?;
    single(move |inputs, pool| {
        let table = inputs.get(0)?;
        let rank = window.len();
        ensure!(table.shape().len() == rank, "{table:?} has no windows of shape {window:?}");
        let starts =
            Starts::new(inputs.get(1)?, options.index_vector_dim, &options.start_index_map, rank)?;
        let mut windows = pool.tensor(table.dtype(), &[&starts.batch[..], &window].concat())?;
        let size = element_size(table.dtype())?;
        let all = Layout::dense(&window);
        let run = size.saturating_mul(element_count(&window)).max(1);
        for (target, start) in windows.bytes_mut().chunks_mut(run).zip(starts.iter(rank)) {
            let mut view = whole(table);
            for (axis, start) in start {
                let last = table.shape()[axis].saturating_sub(window[axis]);
                view = view.narrowed(axis, last.min(start.max(0) as usize), window[axis])?;
            }
            strided::copy(size, table.bytes(), &view, target, &all);
        }

        let collapsed = axes(&options.collapsed_slice_dims, rank)?;
        let mut shape = starts.batch;
        shape.extend((0..rank).filter(|axis| !collapsed.contains(axis)).map(|axis| window[axis]));
        let windows = windows.reshaped(&shape)?;
        let order = windows_last(&options.offset_dims, shape.len())?;
        let inverse = (0..order.len()).filter_map(|axis| order.iter().position(|&a| a == axis));
        read(&windows, &whole(&windows).permuted(&inverse.collect::<Shape>())?, pool)
    })
}

/// Runs a STABLEHLO_SCATTER whose subgraph is `body`. What falls outside the operand is dropped.
pub fn stablehlo_scatter(
    node: &Node,
    body: &Graph,
    inputs: &mut Inputs,
    pool: &mut Pool,
) -> Result<Tensor> {
    let Some(BuiltinOptions2::StablehloScatterOptions(options)) = node.options_2.as_deref() else {
        return Err(invalid!("its options are missing"));
    };
    let mut output = inputs.take(0, pool)?;
    let indices = inputs.get(1)?;
    let updates = inputs.get(2)?;
    let rank = output.shape().len();
    same_type(&output, updates)?;
    let map = &options.scatter_dims_to_operand_dims;
    let starts = Starts::new(indices, options.index_vector_dim, map, rank)?;
    let order = windows_last(&options.update_window_dims, updates.shape().len())?;
    let windows = read(updates, &whole(updates).permuted(&order)?, pool)?;
    let misfit = || invalid!("the updates {updates:?} do not match the indices {indices:?}");
    let mut lens = windows.shape().strip_prefix(&starts.batch[..]).ok_or_else(misfit)?.iter();
    let inserted = axes(&options.inserted_window_dims, rank)?;
    let len = |axis| if inserted.contains(&axis) { Some(1) } else { lens.next().copied() };
    let window: Shape = (0..rank).map(len).collect::<Option<_>>().ok_or_else(misfit)?;
    let shape = [&[element_count(&starts.batch)], &window[..]].concat();
    let windows = windows.reshaped(&shape)?;
    let merge = combine_of(body)?.merge(output.dtype())?;

    for (index, start) in starts.iter(rank).enumerate() {
        let mut view = whole(&windows).narrowed(0, index, 1)?;
        let mut place = whole(&output);
        for (axis, start) in start {
            let inside = |at: i64| at.clamp(0, output.shape()[axis] as i64);
            let first = inside(start);
            let end = inside(start.saturating_add(window[axis] as i64));
            view =
                view.stepped(axis + 1, first.saturating_sub(start), (end - first) as usize, 1)?;
            place = place.stepped(axis, first, (end - first) as usize, 1)?;
        }
        let mut part = read(&output, &place, pool)?;
        let update = read(&windows, &view, pool)?;
        merge(part.bytes_mut(), update.bytes());
        write(&part, &whole(&part), &mut output, &place)?;
        [part, update].into_iter().for_each(|tensor| pool.recycle(tensor));
    }
    Ok(output)
}

/// The forerunner of STABLEHLO_REDUCE_WINDOW, without padding or a subgraph.
fn reduce_window(site: &Site) -> Result<Kernel> {
    let Some(BuiltinOptions2::ReduceWindowOptions(options)) = site.node.options_2.as_deref() else {
        return Err(invalid!("its options are missing"));
    };
    let combine = match options.reduce_function {
        ReduceWindowFunction::ADD => Combine::Add,
        ReduceWindowFunction::MUL => Combine::Multiply,
        ReduceWindowFunction::MINIMUM | ReduceWindowFunction::ALL => Combine::Minimum,
        ReduceWindowFunction::MAXIMUM | ReduceWindowFunction::ANY => Combine::Maximum,
        other => return Err(unsupported!("it reduces by {other}")),
    };
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let initial = inputs.get(1)?;
        same_type(input, initial)?;
        let numbers = |position| per_axis(inputs.get(position)?, input.shape().len());
        let taps = numbers(2)?;
        let strides = numbers(3)?;
        let dilations = numbers(4)?;
        let slide = |(axis, &len): (usize, &usize)| {
            let taps = taps[axis];
            let stride = strides[axis];
            let dilation = dilations[axis];
            Slide { len, spread: 1, padding: [0, 0], taps, dilation, stride }
        };
        let window = DilatedWindow::new(input.shape().iter().enumerate().map(slide).collect())?;
        let mut output = filled(initial, &window.output_shape(), pool)?;
        let mut under = pool.copy(&output)?;
        let merge = combine.merge(input.dtype())?;
        for tap in 0..if output.is_empty() { 0 } else { window.taps() } {
            window.read(tap, input.bytes(), initial.bytes(), under.bytes_mut());
            merge(output.bytes_mut(), under.bytes());
        }
        Ok(output)
    })
}
