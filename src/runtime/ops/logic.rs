//! Comparisons, logical and bitwise operators, and selection by a mask.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use bytemuck::Pod;

use super::cast::with_code_type;
use super::elementwise::{BOTH, Domain, combine, integer_pairs, integers};
use super::{Compute, Descriptor, Kernel, Operands, Scales, Site, Version, Violation, single, v};
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::model::tensor::{Pool, Shape, Tensor};
use crate::runtime::kernels::broadcast::Broadcast;
use crate::runtime::ops::violation::miscomputes_if;
use crate::runtime::target::Backends as B;
use crate::support::error::{Result, ensure};

/// TFLite Micro loads an int16 GREATER, but always answers false.
const fn comparison(code: Op, int16_version: Version) -> Descriptor {
    Descriptor::new(code, compare)
        .data(BOTH)
        .float(B::CPU)
        .int8(B::CPU, v(2, 1, 14))
        .int16(B::LITERT, int16_version)
        .refusals(comparison_refusals)
        .fragile("rounding changes the answer for close values")
}

const fn selection(code: Op) -> Descriptor {
    Descriptor::new(code, select)
        .data(Operands::At(&[1, 2]))
        .scales(Scales::Selected)
        .micro_types(&[])
}

const NOT_ON_REFERENCE: B = B::BUILTIN.union(B::XNNPACK);

pub const OPERATORS: &[Descriptor] = &[
    comparison(Op::EQUAL, v(5, 2, 21)),
    comparison(Op::NOT_EQUAL, v(4, 2, 21)),
    comparison(Op::LESS, v(3, 2, 13)),
    comparison(Op::LESS_EQUAL, v(2, 1, 14)),
    comparison(Op::GREATER, v(2, 1, 14)),
    comparison(Op::GREATER_EQUAL, v(3, 2, 13)),
    Descriptor::new(Op::LOGICAL_AND, |_| logical(|a, b| a & b)).float(B::CPU),
    Descriptor::new(Op::LOGICAL_OR, |_| logical(|a, b| a | b)).float(B::CPU),
    Descriptor::new(Op::LOGICAL_NOT, |site| integers(site, |x| (x == 0).into())).float(B::CPU),
    Descriptor::new(Op::BITWISE_XOR, |site| integer_pairs(site, |a, b| Some(a ^ b))),
    Descriptor::new(Op::RIGHT_SHIFT, right_shift),
    Descriptor::new(Op::STABLEHLO_AND, |site| integer_pairs(site, |a, b| Some(a & b)))
        .float(NOT_ON_REFERENCE),
    Descriptor::new(Op::STABLEHLO_SHIFT_LEFT, |site| {
        integer_pairs(site, |a, b| Some(a.unbounded_shl(b.try_into().unwrap_or(u32::MAX))))
    })
    .float(NOT_ON_REFERENCE),
    selection(Op::SELECT).int8(B::LITERT, v(2, 1, 14)).int16(B::LITERT, v(2, 1, 14)),
    selection(Op::SELECT_V2).float(B::CPU).int8(B::CPU, v(1, 2, 2)).int16(B::CPU, v(1, 2, 2)),
];

fn comparison_refusals(site: &Site, compute: Compute) -> Vec<Violation> {
    let raw = compute == Compute::Int16 && site.input_affine(0).ok() != site.input_affine(1).ok();
    let reason = "int16 codes are compared as they are, so both inputs need one scale";
    miscomputes_if(raw, B::LITERT, reason)
}

fn compare(site: &Site) -> Result<Kernel> {
    let holds = |ordering: Option<Ordering>| match site.node.code {
        Op::EQUAL => ordering == Some(Equal),
        Op::NOT_EQUAL => ordering != Some(Equal),
        Op::LESS => ordering == Some(Less),
        Op::LESS_EQUAL => matches!(ordering, Some(Less | Equal)),
        Op::GREATER => ordering == Some(Greater),
        _ => matches!(ordering, Some(Greater | Equal)),
    };
    let answers = [Some(Less), Some(Equal), Some(Greater), None].map(holds);
    let domain = Domain::of(site)?;
    let inner = match domain {
        Domain::Float => comparing(answers, |a: f32, b: f32| (a, b)),
        Domain::Integer => comparing(answers, |a: i64, b: i64| (a, b)),
        Domain::Quantized => {
            let first = site.input_affine(0)?;
            let second = site.input_affine(1)?;
            if site.input(0)?.dtype == TensorType::INT16 {
                comparing(answers, move |a, b| (first.dequantize(a), second.dequantize(b)))
            } else {
                // The runtimes compare 8-bit values in steps of 1/256.
                let [first, second] = [first, second].map(|side| {
                    let multiplier = Multiplier::new(side.scale.into());
                    move |code: i32| multiplier.apply(code.wrapping_sub(side.zero_point) << 8)
                });
                comparing(answers, move |a, b| (first(a), second(b)))
            }
        }
    };
    domain.serve(site, BOTH, inner)
}

/// `answers` are for keys that are less, equal, greater and unordered.
fn comparing<T: Pod, Key: PartialOrd>(
    [less, equal, greater, unordered]: [bool; 4],
    keys: impl Fn(T, T) -> (Key, Key) + Send + Sync + 'static,
) -> Result<Kernel> {
    single(move |inputs, pool| {
        let first = inputs.get(0)?;
        let second = inputs.get(1)?;
        let broadcast = Broadcast::new(&[first.shape(), second.shape()])?;
        let mut output = pool.tensor(TensorType::BOOL, broadcast.shape())?;
        let mut first = broadcast.reader(0, first.cast());
        let mut second = broadcast.reader(1, second.cast());
        for block in broadcast.blocks() {
            let pairs = first.read(&block).iter().zip(second.read(&block));
            for (result, (&a, &b)) in output.bytes_mut()[block.range].iter_mut().zip(pairs) {
                let (a, b) = keys(a, b);
                let below = a < b;
                let same = a == b;
                let above = a > b;
                let ordered = (below & less) | (same & equal) | (above & greater);
                *result = u8::from(ordered | (!(below | same | above) & unordered));
            }
        }
        Ok(output)
    })
}

fn logical(f: impl Fn(bool, bool) -> bool + Send + Sync + 'static) -> Result<Kernel> {
    single(move |inputs, pool| {
        combine::<u8>(inputs, pool, &mut |a, b| {
            a.iter_mut().zip(b).for_each(|(a, &b)| *a = f(*a != 0, b != 0).into());
        })
    })
}

fn right_shift(site: &Site) -> Result<Kernel> {
    let farthest = site.input(0)?.dtype.bits().map_or(0, |bits| bits.min(64) as i64 - 1);
    integer_pairs(site, move |a, b| Some(a >> b.clamp(0, farthest)))
}

fn select(site: &Site) -> Result<Kernel> {
    let picks_rows = site.node.code == Op::SELECT;
    single(move |inputs, pool| {
        let [mask, yes, no] = [inputs.get(0)?, inputs.get(1)?, inputs.get(2)?];
        ensure!(
            mask.dtype() == TensorType::BOOL && yes.dtype() == no.dtype(),
            "cannot select between {yes:?} and {no:?} by {mask:?}"
        );
        // The older operator lines a vector up with the first axis, not the last.
        let mut mask_shape = Shape::from(mask.shape());
        if picks_rows && mask_shape.len() == 1 {
            mask_shape.resize(yes.shape().len().max(1), 1);
        }
        let broadcast = Broadcast::new(&[&mask_shape, yes.shape(), no.shape()])?;
        with_code_type!(
            yes.dtype(), Word => pick::<Word>(&broadcast, [mask, yes, no], pool);
            BOOL u8, INT8 u8, UINT8 u8, INT16 u16, UINT16 u16, FLOAT16 u16, BFLOAT16 u16,
            INT32 u32, UINT32 u32, FLOAT32 u32, INT64 u64, UINT64 u64, FLOAT64 u64, COMPLEX64 u64
        )
    })
}

fn pick<T: Pod>(broadcast: &Broadcast, inputs: [&Tensor; 3], pool: &mut Pool) -> Result<Tensor> {
    let mut output = pool.tensor(inputs[1].dtype(), broadcast.shape())?;
    let mut mask = broadcast.reader(0, inputs[0].bytes());
    let [mut yes, mut no] = [1, 2].map(|index| broadcast.reader::<T>(index, inputs[index].cast()));
    for block in broadcast.blocks() {
        let choices = mask.read(&block).iter().zip(yes.read(&block)).zip(no.read(&block));
        for (result, ((&mask, &yes), &no)) in output.cast_mut()[block.range].iter_mut().zip(choices)
        {
            *result = std::hint::select_unpredictable(mask != 0, yes, no);
        }
    }
    Ok(output)
}
