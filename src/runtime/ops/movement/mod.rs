//! Operators that move elements without doing arithmetic on them.
//!
//! Their kernels see elements only as so many bytes, so one kernel serves every type. Most build
//! a [`Layout`] and hand it to [`read`] or [`write`].

pub mod gather;
pub mod generate;
pub mod join;
pub mod pad;
pub mod rearrange;
pub mod reshape;
pub mod scatter;
pub mod slice;
pub mod stablehlo;

use super::{Descriptor, Kernel, Scales, Site, Version, Violation};
use crate::model::numeric::packing;
use crate::model::schema::{BuiltinOperator, TensorType};
use crate::model::tensor::{Pool, Shape, Tensor};
use crate::runtime::kernels::strided::{self, Layout};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, invalid, unsupported};
use crate::support::limits;

/// An operator whose outputs repeat elements of its inputs, and which every CPU runs on floats.
const fn moving(code: BuiltinOperator, prepare: fn(&Site) -> Result<Kernel>) -> Descriptor {
    Descriptor::new(code, prepare).scales(Scales::Selected).float(Backends::CPU)
}

fn rank(site: &Site) -> usize {
    site.optional_input(0).map_or(0, |input| input.shape.len())
}

fn version_if(applies: bool, version: Version) -> Version {
    if applies { version } else { Version::FIRST }
}

/// The back ends whose limit on axes the first input or output is past.
fn rank_limits(site: &Site, limits: &[(Backends, usize)]) -> Vec<Violation> {
    let rank = rank(site).max(site.output(0).map_or(0, |output| output.shape.len()));
    let past = limits.iter().filter(|&&(_, most)| rank > most);
    past.map(|&(hurts, most)| {
        Violation::fails(hurts, format!("it has {rank} axes, more than {most}"))
    })
    .collect()
}

/// An axis as files give it, where negative ones count from the end.
pub(super) fn axis(index: impl Into<i64>, rank: usize) -> Result<usize> {
    let index = index.into();
    let count = rank as i64;
    ensure!((-count..count).contains(&index), "there is no axis {index} among {rank}");
    Ok(index.rem_euclid(count) as usize)
}

/// An operand that holds one or two integers for each axis.
pub(super) fn integers(tensor: &Tensor) -> Result<Vec<i64>> {
    ensure!(tensor.len() <= 2 * limits::RANK, "{tensor:?} is too long to describe axes");
    tensor.to_i64()
}

/// An operand that holds exactly `count` integers.
fn per_axis(tensor: &Tensor, count: usize) -> Result<Vec<i64>> {
    ensure!(tensor.len() == count, "expected {count} integers, found {tensor:?}");
    tensor.to_i64()
}

pub(super) fn scalar(tensor: &Tensor) -> Result<i64> {
    Ok(per_axis(tensor, 1)?[0])
}

/// A number that can be the length of an axis.
pub(super) fn length(number: impl Into<i64>) -> Result<usize> {
    let number = number.into();
    ensure!((0..=i32::MAX.into()).contains(&number), "{number} cannot be a length");
    Ok(number as usize)
}

pub(super) fn lengths(tensor: &Tensor) -> Result<Shape> {
    integers(tensor)?.into_iter().map(length).collect()
}

/// An index from the data, checked against the axis that it points into.
#[inline]
pub(super) fn position(index: i64, len: usize) -> Result<usize> {
    let position = usize::try_from(index).ok().filter(|&position| position < len);
    position.ok_or_else(|| invalid!("the index {index} is outside an axis of length {len}"))
}

/// A tensor of any integer type, filled from `values`.
pub(super) fn integer_tensor(
    dtype: TensorType,
    shape: &[usize],
    values: impl IntoIterator<Item = i64>,
    pool: &mut Pool,
) -> Result<Tensor> {
    use TensorType as T;
    ensure!(
        matches!(dtype, T::INT8 | T::INT16 | T::INT32 | T::INT64),
        "{dtype} is not a signed integer type"
    );
    let size = element_size(dtype)?;
    let mut tensor = pool.zeros(dtype, shape)?;
    for (element, value) in tensor.bytes_mut().chunks_exact_mut(size).zip(values) {
        element.copy_from_slice(&value.to_le_bytes()[..size]);
    }
    Ok(tensor)
}

pub(super) fn element_size(dtype: TensorType) -> Result<usize> {
    let bits = dtype.bits().filter(|&bits| bits >= 8);
    bits.map(|bits| bits / 8).ok_or_else(|| unsupported!("{dtype} elements cannot be moved"))
}

fn same_type(a: &Tensor, b: &Tensor) -> Result<()> {
    ensure!(a.dtype() == b.dtype(), "it mixes {} with {}", a.dtype(), b.dtype());
    Ok(())
}

/// Applies `change` to `source`, by way of int8 if several of its elements share a byte.
fn bytewise(
    source: &Tensor,
    pool: &mut Pool,
    change: &dyn Fn(&Tensor, &mut Pool) -> Result<Tensor>,
) -> Result<Tensor> {
    let Some(bits @ ..8) = source.dtype().bits() else { return change(source, pool) };
    let mut unpacked = pool.tensor(TensorType::INT8, source.shape())?;
    packing::unpack(source.bytes(), bits, unpacked.cast_mut());
    let changed = change(&unpacked, pool)?;
    let mut packed = pool.tensor(source.dtype(), changed.shape())?;
    packing::pack(changed.cast(), bits, packed.bytes_mut());
    Ok(packed)
}

/// The elements that `view` sees of `source`, in a tensor of `shape`, which holds as many.
fn read_as(source: &Tensor, view: &Layout, shape: &[usize], pool: &mut Pool) -> Result<Tensor> {
    bytewise(source, pool, &|source, pool| {
        let size = element_size(source.dtype())?;
        let all = Layout::dense(view.shape());
        let mut target = pool.tensor(source.dtype(), shape)?;
        strided::copy(size, source.bytes(), view, target.bytes_mut(), &all);
        Ok(target)
    })
}

/// The elements that `view` sees of `source`.
fn read(source: &Tensor, view: &Layout, pool: &mut Pool) -> Result<Tensor> {
    read_as(source, view, view.shape(), pool)
}

/// Copies what `view` sees of `source` to `place` in `target`.
fn write(source: &Tensor, view: &Layout, target: &mut Tensor, place: &Layout) -> Result<()> {
    same_type(source, target)?;
    let found = view.shape();
    let expected = place.shape();
    ensure!(found == expected, "an operand has the shape {found:?}, not {expected:?}");
    strided::copy(element_size(source.dtype())?, source.bytes(), view, target.bytes_mut(), place);
    Ok(())
}

/// Sets `place` in `target` to the one element of `value`.
fn fill(value: &Tensor, target: &mut Tensor, place: &Layout) -> Result<()> {
    ensure!(value.len() == 1, "its fill value is {value:?}, not one element");
    write(value, &Layout::dense(&[]).broadcast(place.shape())?, target, place)
}

/// A tensor of `shape` that holds the one element of `value` throughout.
fn filled(value: &Tensor, shape: &[usize], pool: &mut Pool) -> Result<Tensor> {
    let mut target = pool.tensor(value.dtype(), shape)?;
    fill(value, &mut target, &Layout::dense(shape))?;
    Ok(target)
}

fn whole(tensor: &Tensor) -> Layout {
    Layout::dense(tensor.shape())
}
