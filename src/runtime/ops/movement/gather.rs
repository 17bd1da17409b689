//! Operators that pick slices of a tensor by index.

use super::{axis, bytewise, moving, position, version_if};
use crate::model::schema::{BuiltinOperator as Op, GatherOptions, TensorType};
use crate::model::tensor::{Pool, Tensor, element_count};
use crate::runtime::kernels::strided::gather_runs;
use crate::runtime::ops::{Descriptor, Kernel, Site, Version, Violation, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure};

pub const OPERATORS: &[Descriptor] = &[
    moving(Op::GATHER, gather)
        .int8(Backends::CPU, v(2, 1, 14))
        .int16(Backends::LITERT, v(4, 2, 4))
        .form_version(gather_version)
        .refusals(|site, _| index_limits(site))
        .violations(gather_violations),
    moving(Op::GATHER_ND, gather_nd)
        .int8(Backends::CPU, v(1, 1, 14))
        .int16(Backends::LITERT, v(3, 2, 5))
        .refusals(|site, _| index_limits(site))
        .violations(index_limits),
];

fn gather_version(site: &Site) -> Version {
    let int4 = site.optional_input(0).is_some_and(|table| table.dtype == TensorType::INT4);
    let batched = site.options::<GatherOptions>().batch_dims != 0;
    version_if(int4, v(7, 2, 15)).max(version_if(batched, v(5, 2, 5)))
}

fn index_limits(site: &Site) -> Vec<Violation> {
    let wide = site.optional_input(1).filter(|indices| indices.dtype != TensorType::INT32);
    let violation =
        wide.map(|i| Violation::fails(Backends::MICRO, format!("its indices are {}", i.dtype)));
    violation.into_iter().collect()
}

fn gather_violations(site: &Site) -> Vec<Violation> {
    let mut violations = index_limits(site);
    let Some(table) = site.optional_input(0) else { return violations };
    if table.is_quantized() && table.affine().is_none() {
        violations.push(Violation::fails(Backends::ALL, "its table has more than one scale"));
    }
    let along = axis(site.options::<GatherOptions>().axis, table.shape.len());
    let odd_rows = along.is_ok_and(|along| element_count(&table.shape[along + 1..]) % 2 == 1);
    if table.dtype == TensorType::INT4 && odd_rows {
        violations.push(Violation::fails(Backends::ALL, "its int4 rows do not fill whole bytes"));
    }
    violations
}

fn gather(site: &Site) -> Result<Kernel> {
    let options: GatherOptions = site.options();
    single(move |inputs, pool| {
        let table = inputs.get(0)?;
        let indices = inputs.get(1)?;
        let old = table.shape();
        let picks = indices.shape();
        let along = axis(options.axis, old.len())?;
        let batched = match usize::try_from(options.batch_dims) {
            Ok(count) => count,
            Err(_) => axis(options.batch_dims, picks.len())?,
        };
        ensure!(
            batched <= along && picks.get(..batched) == Some(&old[..batched]),
            "{table:?} and {indices:?} do not share {batched} batch axes before axis {along}"
        );
        let shape = [&old[..along], &picks[batched..], &old[along + 1..]].concat();
        let rows = indices.to_i64()?.into_iter().map(|index| position(index, old[along]));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let picking = Picking {
            batches: element_count(&old[..batched]),
            blocks: element_count(&old[..along]),
            row: element_count(&old[along + 1..]),
        };
        picking.apply(table, &rows, &shape, pool)
    })
}

fn gather_nd(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let table = inputs.get(0)?;
        let Addresses { rows, shape, row } = Addresses::new(inputs.get(1)?, table.shape())?;
        Picking { batches: 1, blocks: 1, row }.apply(table, &rows, &shape, pool)
    })
}

/// The slices of a tensor that index vectors name. The vectors lie along the last axis.
pub(super) struct Addresses {
    /// The number of each slice, in row-major order.
    pub rows: Vec<usize>,
    /// The shape of all the named slices together.
    pub shape: Vec<usize>,
    /// The elements of one slice.
    pub row: usize,
}

impl Addresses {
    pub fn new(indices: &Tensor, table: &[usize]) -> Result<Self> {
        let (&depth, outer) = indices.shape().split_last().unwrap_or((&0, &[]));
        ensure!((1..=table.len()).contains(&depth), "{indices:?} cannot index the shape {table:?}");
        let row_of = |vector: &[i64]| {
            let mut steps = vector.iter().zip(table);
            steps.try_fold(0, |row, (&index, &len)| Ok(row * len + position(index, len)?))
        };
        Ok(Self {
            rows: indices.to_i64()?.chunks(depth).map(row_of).collect::<Result<_>>()?,
            shape: [outer, &table[depth..]].concat(),
            row: element_count(&table[depth..]),
        })
    }
}

/// A table as `blocks` blocks of rows of `row` elements. Each of `batches` runs of blocks has its
/// own share of the row numbers.
struct Picking {
    batches: usize,
    blocks: usize,
    row: usize,
}

impl Picking {
    fn apply(
        &self,
        table: &Tensor,
        rows: &[usize],
        shape: &[usize],
        pool: &mut Pool,
    ) -> Result<Tensor> {
        let pick = |table: &Tensor, pool: &mut Pool| {
            let mut output = pool.tensor(table.dtype(), shape)?;
            if output.is_empty() {
                return Ok(output);
            }
            let run = table.dtype().bytes_for(&[self.row])?;
            let sources = table.bytes().chunks(table.bytes().len() / self.blocks);
            let targets = output.bytes_mut().chunks_mut(rows.len() / self.batches * run);
            let shares = rows.chunks(rows.len() / self.batches);
            let shares =
                shares.flat_map(|rows| std::iter::repeat_n(rows, self.blocks / self.batches));
            for ((source, target), rows) in sources.zip(targets).zip(shares) {
                gather_runs(run, source, rows, target);
            }
            Ok(output)
        };
        // Packed rows that fill whole bytes move as they are, which spares unpacking the table.
        match table.dtype().bits() {
            Some(bits) if (bits * (self.row % 8)).is_multiple_of(8) => pick(table, pool),
            _ => bytewise(table, pool, &pick),
        }
    }
}
