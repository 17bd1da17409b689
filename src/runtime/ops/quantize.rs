//! The operators between real numbers and codes.

use super::cast::with_code_type;
use super::elementwise::{Domain, Ends, FIRST, floats, in_place, tabulated};
use super::{Descriptor, Kernel, Site, Version, Violation, single, v};
use crate::model::ir::{Details, Graph, Value};
use crate::model::numeric::{Affine, Codes, Range, packing};
use crate::model::schema::{BuiltinOperator as Op, FakeQuantOptions, TensorType as T};
use crate::model::tensor::element_count;
use crate::runtime::kernels::elementary::round_small;
use crate::runtime::kernels::lanes;
use crate::runtime::ops::violation::{fails_if, miscomputes_if};
use crate::runtime::target::Backends as B;
use crate::support::error::{Result, ensure, invalid, unsupported};

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::QUANTIZE, quantize)
        .float(B::CPU)
        .int8(B::ALL, v(1, 1, 14))
        .int16(B::ALL, v(2, 1, 15))
        .form_version(|site| match site.output(0) {
            Ok(output) if output.dtype == T::INT4 => v(4, 2, 21),
            Ok(output) if is_per_channel(output) => v(3, 2, 7),
            Ok(output) if output.dtype == T::INT16 => v(2, 1, 15),
            _ => v(1, 1, 14),
        })
        .violations(quantize_violations),
    Descriptor::new(Op::DEQUANTIZE, dequantize)
        .float(B::CPU)
        .int8(B::CPU, v(2, 1, 14))
        .int16(B::CPU, v(3, 1, 15))
        .form_version(|site| match site.input(0) {
            Ok(input) if input.dtype == T::INT2 => v(7, 2, 21),
            Ok(input) if input.dtype == T::INT4 => v(6, 2, 18),
            Ok(input) if is_per_channel(input) => v(5, 2, 7),
            Ok(input) if input.dtype == T::FLOAT16 => v(3, 1, 15),
            _ => Version::FIRST,
        })
        .violations(|site| site.input(0).map(storage_violations).unwrap_or_default()),
    Descriptor::new(Op::FAKE_QUANT, fake_quantize).violations(|site| {
        let narrow = site.options::<FakeQuantOptions>().narrow_range;
        fails_if(narrow, B::LITERT, "`narrow_range` is only for converters")
    }),
];

fn is_per_channel(value: &Value) -> bool {
    value.quantization.as_ref().is_some_and(|quantization| quantization.scales.len() > 1)
}

fn has_details(value: &Value) -> bool {
    value.quantization.as_ref().is_some_and(|quantization| quantization.details != Details::None)
}

fn quantize_violations(site: &Site) -> Vec<Violation> {
    let (Ok(input), Ok(output)) = (site.input(0), site.output(0)) else { return Vec::new() };
    let types = [input.dtype, output.dtype];
    let legacy = types.contains(&T::UINT8) && !types.contains(&T::INT8);
    let legacy = fails_if(legacy, B::MICRO, "uint8 converts only to and from int8");
    [legacy, storage_violations(output)].concat()
}

fn storage_violations(stored: &Value) -> Vec<Violation> {
    let unknown = matches!(stored.dtype, T::INT2 | T::INT4 | T::FLOAT16);
    [
        fails_if(unknown, B::MICRO, &format!("there is no kernel for {}", stored.dtype)),
        miscomputes_if(is_per_channel(stored), B::MICRO, "the kernel ignores all scales but one"),
        miscomputes_if(has_details(stored), B::ALL, "the kernel ignores blockwise scales"),
    ]
    .concat()
}

/// [`Affine::quantize`] for codes of up to 16 bits, in a form that vectorizes. NaN is zero.
fn quantizer(affine: Affine, codes: Codes) -> impl Fn(f32) -> i32 + Copy {
    let [min, max] = [codes.min, codes.max].map(|code| (code - affine.zero_point) as f32);
    move |x| {
        let steps = Range { min, max }.clamp(x / affine.scale);
        round_small(if steps.is_nan() { 0.0 } else { steps }).wrapping_add(affine.zero_point)
    }
}

fn quantize(site: &Site) -> Result<Kernel> {
    if !site.input(0)?.is_float() {
        return requantize(site);
    }
    let output = site.output(0)?;
    let dtype = output.dtype;
    let quantization = output.quantization.clone().unwrap_or_default();
    let codes = dtype.codes().filter(|codes| codes.max <= Codes::INT16.max);
    let codes = codes.ok_or_else(|| unsupported!("the output cannot be {dtype}"))?;
    let parameters = quantization.scales.iter().zip(&quantization.zero_points);
    let channels: Vec<_> = match is_per_channel(output) {
        true => {
            parameters.map(|(&scale, &zero)| Affine::new(scale, codes.clamp(zero as i32))).collect()
        }
        false => vec![site.output_affine(0)?],
    };
    let packed_bits = dtype.bits().filter(|&bits| bits < 8);
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let axis = quantization.axis;
        let run = match channels.len() {
            1 => input.len(),
            count if input.shape().get(axis) == Some(&count) => {
                element_count(&input.shape()[axis + 1..])
            }
            count => return Err(invalid!("{count} scales do not fit axis {axis} of {input:?}")),
        };
        let runs = input.values::<f32>()?.chunks(run.max(1)).zip(channels.iter().cycle());
        let mut output = pool.tensor(packed_bits.map_or(dtype, |_| T::INT8), input.shape())?;
        with_code_type!(output.dtype(), Code => {
            for ((values, &affine), results) in runs.zip(output.cast_mut().chunks_mut(run.max(1))) {
                let quantize = quantizer(affine, codes);
                lanes::map(values, results, #[inline(always)] move |x| quantize(x) as Code);
            }
        });
        let Some(bits) = packed_bits else { return Ok(output) };
        let mut packed = pool.tensor(dtype, input.shape())?;
        packing::pack(output.cast(), bits, packed.bytes_mut());
        Ok(packed)
    })
}

fn requantize(site: &Site) -> Result<Kernel> {
    let ends @ Ends { input, output, .. } = Ends::of(site)?;
    let rescale = ends.rescale(f64::from(input.scale) / f64::from(output.scale));
    if site.input(0)?.dtype != T::INT32 {
        return tabulated(site, &|x| rescale.apply(x));
    }
    let inner = in_place(move |codes: &mut [i32], _| {
        codes.iter_mut().for_each(|x| *x = rescale.apply(x.saturating_sub(input.zero_point)));
        Ok(())
    });
    Domain::Quantized.serve(site, FIRST, inner)
}

fn dequantize(site: &Site) -> Result<Kernel> {
    let input = site.input(0)?;
    if let Some(id) = site.node.input(0)
        && input.is_constant()
    {
        let real = site.graph.real_constant(id)?.into_shared();
        return single(move |_, _| Ok(real.clone()));
    }
    if let (T::INT8 | T::UINT8 | T::INT16, Some(affine)) = (input.dtype, input.affine()) {
        return with_code_type!(input.dtype, Code => single(move |inputs, pool| {
            let codes = inputs.get(0)?;
            let mut real = pool.tensor(T::FLOAT32, codes.shape())?;
            lanes::map(codes.values()?, real.cast_mut(), move |x: Code| affine.dequantize(x.into()));
            Ok(real)
        }));
    }
    ensure!(!has_details(input), "only a constant can have blockwise scales");
    // The kernel outlives the site, so it keeps a graph of just this value.
    let mut graph = Graph::default();
    let id = graph.add_value(input.clone());
    single(move |inputs, pool| graph.real(id, inputs.take(0, pool)?))
}

fn fake_quantize(site: &Site) -> Result<Kernel> {
    let FakeQuantOptions { min, max, num_bits, narrow_range } = site.options();
    ensure!(
        (2..=16).contains(&num_bits) && min < max,
        "it cannot spread {num_bits} bits from {min} to {max}"
    );
    // The range moves so that zero is one of the steps.
    let lowest = f32::from(narrow_range);
    let highest = ((1 << num_bits) - 1) as f32;
    let scale = (max - min) / (highest - lowest);
    let zero_point = (lowest - min / scale).round().clamp(lowest, highest);
    let range = Range { min: (lowest - zero_point) * scale, max: (highest - zero_point) * scale };
    floats(site, move |x| {
        ((range.clamp(x) - range.min) * (1.0 / scale)).round() * scale + range.min
    })
}
