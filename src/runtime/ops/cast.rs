//! CAST, and the conversions that let other operators compute many types in one.

use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};
use num_complex::Complex32;

use super::{Descriptor, Kernel, Operand, Operands, Site, kernel, single};
use crate::model::schema::{BuiltinOperator as Op, TensorType as T};
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::kernels::broadcast::BLOCK;
use crate::runtime::kernels::lanes;
use crate::runtime::ops::violation::fails_if;
use crate::runtime::target::Backends;
use crate::support::error::Result;

pub const OPERATORS: &[Descriptor] =
    &[Descriptor::new(Op::CAST, cast).float(Backends::CPU).violations(|site| {
        let known = [T::FLOAT32, T::INT8, T::INT16, T::INT32, T::UINT32, T::BOOL];
        let mut ends = site.input(0).into_iter().chain(site.output(0));
        let unknown = ends.any(|value| !known.contains(&value.dtype));
        fails_if(unknown, Backends::MICRO, "there is no kernel for these types")
    })];

/// Codes are converted as they are, with no regard to scales.
fn cast(site: &Site) -> Result<Kernel> {
    let dtype = site.output(0)?.dtype;
    single(move |inputs, pool| convert(inputs.get(0)?, dtype, pool))
}

/// Evaluates `$body` with `$code` naming the Rust type of quantized activations.
macro_rules! with_code_type {
    ($dtype:expr, $code:ident => $body:expr) => {
        with_code_type!($dtype, $code => $body; INT8 i8, UINT8 u8, INT16 i16)
    };
    ($dtype:expr, $code:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $dtype {
            $($crate::model::schema::TensorType::$name => {
                type $code = $type;
                $body
            })*
            other => return Err($crate::support::error::unsupported!("there is no kernel for {other}")),
        }
    };
}
pub(super) use with_code_type;

/// Makes `inner`, which takes `wide` values at the positions in `data`, serve the types of `site`.
pub fn computed_in(wide: T, site: &Site, data: Operands, inner: Kernel) -> Result<Kernel> {
    let declared = site.output(0)?.dtype;
    kernel(move |inputs, pool| {
        for position in (0..inputs.len()).filter(|&position| data.contains(position)) {
            if inputs.get(position)?.dtype() != wide {
                let widened = Operand::Owned(convert(inputs.get(position)?, wide, pool)?);
                if let Operand::Owned(old) = std::mem::replace(&mut inputs.0[position], widened) {
                    pool.recycle(old);
                }
            }
        }
        let mut outputs = inner(inputs, pool)?;
        for output in outputs.iter_mut().filter(|output| output.dtype() != declared) {
            let narrowed = convert(output, declared, pool)?;
            pool.recycle(std::mem::replace(output, narrowed));
        }
        Ok(outputs)
    })
}

/// Converts as C does: integers wrap, and floats lose their fraction.
pub fn convert(source: &Tensor, dtype: T, pool: &mut Pool) -> Result<Tensor> {
    if source.dtype() == dtype {
        return pool.copy(source);
    }
    let mut target = pool.tensor(dtype, source.shape())?;
    match (source.dtype(), dtype) {
        (T::INT8 | T::UINT8 | T::INT16, T::INT32) => with_code_type!(source.dtype(), Code => {
            lanes::map::<Code, i32>(source.cast(), target.cast_mut(), i32::from)
        }),
        (T::INT32, T::INT8 | T::UINT8 | T::INT16) => with_code_type!(dtype, Code => {
            lanes::map::<i32, Code>(source.cast(), target.cast_mut(), |x| x as Code)
        }),
        (T::INT4 | T::INT2, _) => {
            return convert(&Tensor::new(source.shape(), &source.to_i8()?)?, dtype, pool);
        }
        (T::FLOAT32 | T::FLOAT64 | T::FLOAT16 | T::BFLOAT16 | T::COMPLEX64, _) => {
            by_way_of(source, &mut target, read_floats, write_floats)?;
        }
        _ => by_way_of(source, &mut target, read_integers, write_integers)?,
    }
    Ok(target)
}

/// Going through the widest type of its kind takes two loops for each type, not one for each pair.
fn by_way_of<Wide: Pod>(
    source: &Tensor,
    target: &mut Tensor,
    read: fn(&Tensor, usize, &mut [Wide]) -> Result<()>,
    write: fn(&[Wide], &mut Tensor, usize) -> Result<()>,
) -> Result<()> {
    let mut block = vec![Wide::zeroed(); source.len().min(BLOCK)];
    for start in (0..source.len()).step_by(BLOCK) {
        block.truncate(source.len() - start);
        read(source, start, &mut block)?;
        write(&block, target, start)?;
    }
    Ok(())
}

fn each<A: Copy, B>(sources: &[A], targets: &mut [B], f: impl Fn(A) -> B) {
    targets.iter_mut().zip(sources).for_each(|(target, &source)| *target = f(source));
}

fn read_floats(source: &Tensor, start: usize, block: &mut [f64]) -> Result<()> {
    match source.dtype() {
        T::FLOAT16 => each(&source.cast()[start..], block, f16::to_f64),
        T::BFLOAT16 => each(&source.cast()[start..], block, bf16::to_f64),
        T::COMPLEX64 => each(&source.cast()[start..], block, |x: Complex32| x.re.into()),
        T::FLOAT64 => each(&source.cast()[start..], block, |x: f64| x),
        _ => each(&source.values()?[start..], block, |x: f32| x.into()),
    }
    Ok(())
}

fn read_integers(source: &Tensor, start: usize, block: &mut [i64]) -> Result<()> {
    with_code_type!(
        source.dtype(), Narrow => each(&source.cast()[start..], block, |x: Narrow| x as _);
        BOOL u8, UINT8 u8, UINT16 u16, UINT32 u32, UINT64 u64,
        INT8 i8, INT16 i16, INT32 i32, INT64 i64
    );
    Ok(())
}

macro_rules! writer {
    ($name:ident, $wide:ty) => {
        fn $name(block: &[$wide], target: &mut Tensor, start: usize) -> Result<()> {
            let dtype = target.dtype();
            let rest = &mut target.bytes_mut()[dtype.bytes_for(&[start])?..];
            match dtype {
                T::BOOL => each(block, rest, |x| u8::from(x != <$wide>::default())),
                T::FLOAT16 => each(block, cast_slice_mut(rest), |x| f16::from_f32(x as _)),
                T::BFLOAT16 => each(block, cast_slice_mut(rest), |x| bf16::from_f32(x as _)),
                T::COMPLEX64 => each(block, cast_slice_mut(rest), |x| Complex32::new(x as _, 0.0)),
                _ => with_code_type!(
                    dtype, Narrow => each::<_, Narrow>(block, cast_slice_mut(rest), |x| x as _);
                    FLOAT32 f32, FLOAT64 f64, UINT8 u8, UINT16 u16, UINT32 u32, UINT64 u64,
                    INT8 i8, INT16 i16, INT32 i32, INT64 i64
                ),
            }
            Ok(())
        }
    };
}

writer!(write_floats, f64);
writer!(write_integers, i64);
