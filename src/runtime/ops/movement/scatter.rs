//! Operators that place elements by index, and combine those that meet in one place.

use bytemuck::Pod;

use super::gather::Addresses;
use super::{filled, length, lengths, moving, position, same_type, scalar, whole, write};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::model::tensor::{Element, Shape, Tensor, element_count};
use crate::runtime::kernels::lanes::{larger, smaller};
use crate::runtime::kernels::strided::Layout;
use crate::runtime::ops::violation::miscomputes_if;
use crate::runtime::ops::{Compute, Descriptor, Kernel, Operands, Site, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, invalid, unsupported};

/// An operator whose int8 kernel fills with the code 0, and so is right only if that means zero.
const fn zero_filling(code: Op, prepare: fn(&Site) -> Result<Kernel>) -> Descriptor {
    const REASON: &str = "it fills with the code 0, whatever the zero point";
    moving(code, prepare)
        .float(Backends::LITERT)
        .int8(Backends::LITERT, v(1, 2, 1))
        .refusals(|_, compute| miscomputes_if(compute == Compute::Int8, Backends::ALL, REASON))
        .violations(|site| {
            let shifted = site.output_affine(0).is_ok_and(|affine| affine.zero_point != 0);
            miscomputes_if(shifted, Backends::ALL, REASON)
        })
}

pub const OPERATORS: &[Descriptor] = &[
    zero_filling(Op::SCATTER_ND, scatter_nd).data(Operands::At(&[1])),
    zero_filling(Op::MATRIX_DIAG, matrix_diag).int16(Backends::LITERT, v(1, 1, 14)),
    moving(Op::MATRIX_SET_DIAG, matrix_set_diag)
        .data(Operands::All)
        .float(Backends::LITERT)
        .int8(Backends::LITERT, v(1, 1, 14))
        .int16(Backends::LITERT, v(1, 1, 14)),
    moving(Op::SPARSE_TO_DENSE, sparse_to_dense)
        .data(Operands::At(&[2, 3]))
        .float(Backends::LITERT)
        .int8(Backends::LITERT, v(3, 1, 15)),
    Descriptor::new(Op::SEGMENT_SUM, |_| segments(Combine::Add))
        .float(Backends::LITERT.difference(Backends::REFERENCE)),
    Descriptor::new(Op::UNSORTED_SEGMENT_SUM, |_| segments(Combine::Add)),
    Descriptor::new(Op::UNSORTED_SEGMENT_PROD, |_| segments(Combine::Multiply)),
    Descriptor::new(Op::UNSORTED_SEGMENT_MAX, |_| segments(Combine::Maximum)),
    Descriptor::new(Op::UNSORTED_SEGMENT_MIN, |_| segments(Combine::Minimum)),
];

/// What becomes of an element when another lands on it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Combine {
    Replace,
    Add,
    Multiply,
    Minimum,
    Maximum,
}

/// Combines runs of elements, given as bytes, into the first.
pub(super) type Merge = fn(&mut [u8], &[u8]);

impl Combine {
    pub fn merge(self, dtype: TensorType) -> Result<Merge> {
        fn pairs<T: Pod>(targets: &mut [u8], sources: &[u8], f: impl Fn(T, T) -> T) {
            let targets = bytemuck::cast_slice_mut(targets).iter_mut();
            targets.zip(bytemuck::cast_slice(sources)).for_each(|(a, &b)| *a = f(*a, b));
        }
        macro_rules! by {
            ($type:ty, $add:expr, $multiply:expr, $minimum:expr, $maximum:expr) => {
                match self {
                    Self::Replace => <[u8]>::copy_from_slice,
                    Self::Add => |a, b| pairs::<$type>(a, b, $add),
                    Self::Multiply => |a, b| pairs::<$type>(a, b, $multiply),
                    Self::Minimum => |a, b| pairs::<$type>(a, b, $minimum),
                    Self::Maximum => |a, b| pairs::<$type>(a, b, $maximum),
                }
            };
            ($type:ty) => {
                by!($type, <$type>::wrapping_add, <$type>::wrapping_mul, Ord::min, Ord::max)
            };
        }
        Ok(match dtype {
            TensorType::FLOAT32 => by!(f32, |a, b| a + b, |a, b| a * b, smaller, larger),
            TensorType::BOOL => by!(u8, Ord::max, Ord::min, Ord::min, Ord::max),
            TensorType::UINT8 => by!(u8),
            TensorType::INT8 => by!(i8),
            TensorType::INT16 => by!(i16),
            TensorType::INT32 => by!(i32),
            TensorType::INT64 => by!(i64),
            _ => return Err(unsupported!("{dtype} elements cannot be combined")),
        })
    }

    /// The result of combining no elements, where `T` runs from `least` to `most`.
    fn identity<T: Element + From<u8>>(self, least: T, most: T) -> Result<Tensor> {
        let value = match self {
            Self::Replace | Self::Add => T::from(0),
            Self::Multiply => T::from(1),
            Self::Minimum => most,
            Self::Maximum => least,
        };
        Tensor::new(&[], &[value])
    }

    /// Lands each row of `source` on the row of `target` that `rows` names, if it names one.
    fn scatter(
        self,
        source: &Tensor,
        rows: impl IntoIterator<Item = Option<usize>>,
        row: usize,
        target: &mut Tensor,
    ) -> Result<()> {
        same_type(source, target)?;
        let merge = self.merge(source.dtype())?;
        let run = source.dtype().bytes_for(&[row])?;
        for (source, row) in source.bytes().chunks(run.max(1)).zip(rows) {
            if let Some(row) = row {
                merge(&mut target.bytes_mut()[row * run..][..run], source);
            }
        }
        Ok(())
    }
}

fn scatter_nd(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let updates = inputs.get(1)?;
        let mut output = pool.zeros(updates.dtype(), &lengths(inputs.get(2)?)?)?;
        let Addresses { rows, shape, row } = Addresses::new(inputs.get(0)?, output.shape())?;
        ensure!(updates.shape() == shape, "its updates are {updates:?}, not of shape {shape:?}");
        Combine::Add.scatter(updates, rows.into_iter().map(Some), row, &mut output)?;
        Ok(output)
    })
}

fn sparse_to_dense(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let mut output = filled(inputs.get(3)?, &lengths(inputs.get(1)?)?, pool)?;
        let indices = pool.copy(inputs.get(0)?)?;
        let rank = output.shape().len();
        let count = indices.shape().first().copied().unwrap_or(1);
        let rows = Addresses::new(&indices.reshaped(&[count, rank])?, output.shape())?.rows;
        let values = match inputs.get(2)? {
            value if value.len() == 1 => filled(value, &[count], pool)?,
            values => pool.copy(values)?.reshaped(&[count])?,
        };
        Combine::Replace.scatter(&values, rows.into_iter().map(Some), 1, &mut output)?;
        Ok(output)
    })
}

/// Without a third input, the largest id gives the number of segments. Negative ids are dropped.
fn segments(combine: Combine) -> Result<Kernel> {
    single(move |inputs, pool| {
        let data = inputs.get(0)?;
        let ids = inputs.get(1)?;
        let row = data.shape().strip_prefix(ids.shape());
        let row =
            row.ok_or_else(|| invalid!("the ids {ids:?} do not label the rows of {data:?}"))?;
        let ids = ids.to_i64()?;
        let count = length(match inputs.optional(2) {
            Some(count) => scalar(count)?,
            None => ids.iter().max().map_or(0, |last| last.saturating_add(1)),
        })?;
        let rows = ids.iter().map(|&id| (id >= 0).then(|| position(id, count)).transpose());
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let identity = match data.dtype() {
            TensorType::FLOAT32 => combine.identity(f32::MIN, f32::MAX)?,
            _ => combine.identity(i32::MIN, i32::MAX)?,
        };
        let mut output = filled(&identity, &[&[count], row].concat(), pool)?;
        combine.scatter(data, rows, element_count(row), &mut output)?;
        Ok(output)
    })
}

fn matrix_diag(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let diagonals = inputs.get(0)?;
        let mut shape = Shape::from(diagonals.shape());
        shape.extend(diagonals.shape().last().copied());
        with_diagonals(pool.zeros(diagonals.dtype(), &shape)?, diagonals)
    })
}

fn matrix_set_diag(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| with_diagonals(inputs.take(0, pool)?, inputs.get(1)?))
}

fn with_diagonals(mut matrices: Tensor, diagonals: &Tensor) -> Result<Tensor> {
    let &[ref batch @ .., rows, columns] = matrices.shape() else {
        return Err(invalid!("{matrices:?} holds no matrices"));
    };
    let flat = Layout::dense(&[batch, &[rows * columns]].concat());
    let place = flat.stepped(batch.len(), 0, rows.min(columns), columns as i64 + 1)?;
    write(diagonals, &whole(diagonals), &mut matrices, &place)?;
    Ok(matrices)
}
