//! What elementwise operators share: the loops that turn a function of numbers into a kernel.
//!
//! An operator has up to three functions, one for each [`Domain`]. Results overwrite the first
//! input where nothing else reads it.

use bytemuck::Pod;

use super::cast::{computed_in, with_code_type};
use super::{Inputs, Kernel, Operands, Site, single};
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::numeric::{Affine, Codes};
use crate::model::schema::TensorType;
use crate::model::tensor::{Element, Pool, Shape, Tensor};
use crate::runtime::kernels::broadcast::{BLOCK, Broadcast};
use crate::runtime::kernels::fixed_math::Rescale;
use crate::runtime::kernels::lanes;
use crate::support::error::{Error, Result, ensure, invalid, unsupported};

pub const FIRST: Operands = Operands::At(&[0]);
pub const BOTH: Operands = Operands::At(&[0, 1]);

/// The kind of number in an operator's first input.
#[derive(Clone, Copy, PartialEq)]
pub enum Domain {
    /// Computed in float32.
    Float,
    /// int8, uint8 or int16 codes, computed in int32.
    Quantized,
    /// Plain integers and booleans, computed in int64.
    Integer,
}

impl Domain {
    pub fn of(site: &Site) -> Result<Self> {
        use TensorType as T;
        let input = site.input(0)?;
        Ok(match input.dtype {
            T::FLOAT32 | T::FLOAT16 | T::BFLOAT16 => Self::Float,
            T::INT8 | T::UINT8 | T::INT16 if input.is_quantized() => Self::Quantized,
            T::INT8 | T::INT16 | T::INT32 | T::INT64 => Self::Integer,
            T::BOOL | T::UINT8 | T::UINT16 | T::UINT32 => Self::Integer,
            other => return Err(unsupported!("there is no kernel for {other}")),
        })
    }

    /// Makes `inner`, which takes this domain's widest type, serve the types of `site`.
    pub fn serve(self, site: &Site, data: Operands, inner: Result<Kernel>) -> Result<Kernel> {
        let wide = match self {
            Self::Float => TensorType::FLOAT32,
            Self::Quantized => TensorType::INT32,
            Self::Integer => TensorType::INT64,
        };
        computed_in(wide, site, data, inner?)
    }

    /// The error for an operator that has no kernel in this domain.
    pub fn refusal(self) -> Error {
        let kind = match self {
            Self::Float => "floats",
            Self::Quantized => "quantized values",
            Self::Integer => "plain integers",
        };
        unsupported!("there is no kernel for {kind}")
    }

    fn require(self, site: &Site) -> Result<()> {
        let found = Self::of(site)?;
        if found == self { Ok(()) } else { Err(found.refusal()) }
    }
}

/// The parameters of a quantized node's first input and its output.
#[derive(Clone, Copy)]
pub struct Ends {
    pub input: Affine,
    pub output: Affine,
    /// What the output can hold.
    pub codes: Codes,
}

impl Ends {
    pub fn of(site: &Site) -> Result<Self> {
        let dtype = site.output(0)?.dtype;
        let codes = dtype.codes().ok_or_else(|| unsupported!("the output cannot be {dtype}"))?;
        Ok(Self { input: site.input_affine(0)?, output: site.output_affine(0)?, codes })
    }

    /// Multiplies by `ratio`, and gives a code of the output.
    pub fn rescale(self, ratio: impl Into<f64>) -> Rescale {
        Rescale::new(Multiplier::new(ratio.into()), self.output.zero_point, self.codes)
    }
}

/// A kernel that lets `update` rewrite the elements of its first input, given their shape.
pub fn in_place<T: Element>(
    update: impl Fn(&mut [T], &[usize]) -> Result<()> + Send + Sync + 'static,
) -> Result<Kernel> {
    single(move |inputs, pool| {
        let mut tensor = inputs.take(0, pool)?;
        if !tensor.values::<T>()?.is_empty() {
            let shape = Shape::from(tensor.shape());
            update(tensor.cast_mut(), &shape)?;
        }
        Ok(tensor)
    })
}

/// A function of one float that vectorizes.
pub fn floats(
    site: &Site,
    f: impl Fn(f32) -> f32 + Copy + Send + Sync + 'static,
) -> Result<Kernel> {
    Domain::Float.require(site)?;
    let update = move |values: &mut [f32], _: &[usize]| {
        lanes::update(values, f);
        Ok(())
    };
    Domain::Float.serve(site, FIRST, in_place(update))
}

/// A function of one plain integer.
pub fn integers(site: &Site, f: fn(i64) -> i64) -> Result<Kernel> {
    Domain::Integer.require(site)?;
    let update = move |values: &mut [i64], _: &[usize]| {
        values.iter_mut().for_each(|x| *x = f(*x));
        Ok(())
    };
    Domain::Integer.serve(site, FIRST, in_place(update))
}

/// A function of one code, less its zero point, worked out beforehand for every code.
pub fn tabulated(site: &Site, f: &dyn Fn(i32) -> i32) -> Result<Kernel> {
    fn table<In: Element + Into<i32>, Out: Element>(f: impl Fn(i32) -> Out) -> Result<Kernel> {
        let Codes { min, max } = In::TYPE.codes().unwrap_or(Codes::INT16);
        let table: Vec<Out> = (min..=max).map(f).collect();
        single(move |inputs, pool| {
            let input = inputs.get(0)?;
            let mut output = pool.tensor(Out::TYPE, input.shape())?;
            // Restating the length lets the compiler drop the bounds check.
            let table = &table[..1 << (8 * size_of::<In>())];
            for (result, &code) in output.cast_mut().iter_mut().zip(input.values::<In>()?) {
                *result = table[code.into().wrapping_sub(min) as usize % table.len()];
            }
            Ok(output)
        })
    }
    let Ends { input, codes, .. } = Ends::of(site)?;
    let output = site.output(0)?.dtype;
    with_code_type!(site.input(0)?.dtype, In => with_code_type!(
        output, Out => table::<In, Out>(|code| codes.clamp(f(code - input.zero_point)) as _);
        INT8 i8, UINT8 u8, INT16 i16, INT32 i32
    ))
}

/// Broadcasts two inputs of the same type, which is as wide as `T`, and lets `update` turn each
/// block of the first into the result.
pub fn combine<T: Pod>(
    inputs: &mut Inputs,
    pool: &mut Pool,
    update: &mut dyn FnMut(&mut [T], &[T]),
) -> Result<Tensor> {
    let first = inputs.get(0)?;
    let second = inputs.get(1)?;
    let dtype = first.dtype();
    ensure!(
        dtype == second.dtype() && dtype.bits() == Some(8 * size_of::<T>()),
        "cannot combine {dtype} with {}",
        second.dtype()
    );
    let broadcast = Broadcast::new(&[first.shape(), second.shape()])?;
    let overwrite = inputs.is_owned(0) && first.shape() == broadcast.shape();
    let mut output =
        if overwrite { inputs.take(0, pool)? } else { pool.tensor(dtype, broadcast.shape())? };
    let mut first = inputs.optional(0).map(|first| broadcast.reader(0, first.cast()));
    let mut second = broadcast.reader(1, inputs.get(1)?.cast());
    let results = output.cast_mut();
    for block in broadcast.blocks() {
        let results = &mut results[block.range.clone()];
        if let Some(first) = &mut first {
            results.copy_from_slice(first.read(&block));
        }
        update(results, second.read(&block));
    }
    Ok(output)
}

/// A function of two floats that vectorizes.
pub fn float_pairs(
    site: &Site,
    f: impl Fn(f32, f32) -> f32 + Copy + Send + Sync + 'static,
) -> Result<Kernel> {
    float_blocks(site, Box::new(move |a, b| lanes::update_with(a, b, f)))
}

type Update<T> = Box<dyn Fn(&mut [T], &[T]) + Send + Sync>;

/// A function of two blocks of floats, which leaves its result in the first.
pub fn float_blocks(site: &Site, update: Update<f32>) -> Result<Kernel> {
    Domain::Float.require(site)?;
    let inner = single(move |inputs, pool| combine(inputs, pool, &mut |a, b| update(a, b)));
    Domain::Float.serve(site, BOTH, inner)
}

/// A function of two plain integers, which gives `None` where it is undefined.
pub fn integer_pairs(
    site: &Site,
    f: impl Fn(i64, i64) -> Option<i64> + Send + Sync + 'static,
) -> Result<Kernel> {
    Domain::Integer.require(site)?;
    let inner = single(move |inputs, pool| {
        let mut undefined = None;
        let output = combine(inputs, pool, &mut |firsts, seconds| {
            for (a, &b) in firsts.iter_mut().zip(seconds) {
                match f(*a, b) {
                    Some(result) => *a = result,
                    None => undefined = Some((*a, b)),
                }
            }
        })?;
        match undefined {
            Some((a, b)) => Err(invalid!("it has no result for {a} and {b}")),
            None => Ok(output),
        }
    });
    Domain::Integer.serve(site, BOTH, inner)
}

/// A function of two codes, which must return a code of the first one's type.
pub fn code_pairs(
    site: &Site,
    f: impl Fn(i32, i32) -> i32 + Copy + Send + Sync + 'static,
) -> Result<Kernel> {
    code_blocks(site, Box::new(move |a, b| lanes::update_with(a, b, f)))
}

fn code_blocks(site: &Site, update: Update<i32>) -> Result<Kernel> {
    let dtype = site.input(0)?.dtype;
    ensure!(site.output(0)?.dtype == dtype, "the output must be {dtype}, like the input");
    let inner = with_code_type!(dtype, Code => single(move |inputs, pool| {
    let mut firsts = [0; BLOCK];
    let mut seconds = [0; BLOCK];
            combine::<Code>(inputs, pool, &mut |a, b| {
                lanes::map(a, &mut firsts, i32::from);
                lanes::map(b, &mut seconds, i32::from);
                update(&mut firsts[..a.len()], &seconds);
                lanes::map(&firsts, a, |code| code as Code);
            })
        }));
    computed_in(dtype, site, BOTH, inner?)
}

/// Whether the inputs at `data` are quantized, all with the same scale and zero point.
pub fn share_parameters(site: &Site, data: Operands) -> bool {
    let affine = |position| site.input_affine(position).ok();
    let mut positions = (0..site.node.inputs.len()).filter(|&position| data.contains(position));
    positions.all(|position| affine(position).is_some() && affine(position) == affine(0))
}

/// The rank of the output if the first two inputs differ in shape, and otherwise 0.
pub fn broadcast_rank(site: &Site) -> usize {
    match (site.optional_input(0), site.optional_input(1)) {
        (Some(a), Some(b)) if a.shape != b.shape => a.shape.len().max(b.shape.len()),
        _ => 0,
    }
}
