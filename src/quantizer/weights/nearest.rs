//! Rounds each weight to its nearest code, and corrects each bias for the mean error that is left.

use std::collections::HashMap;

use rayon::prelude::*;

use super::half_precision::halved;
use super::layer::pack;
use super::{Grid, Parameters, PlannedLayer, Rounded};
use crate::model::ir::{Model, Value};
use crate::model::tensor::Store;
use crate::quantizer::calibrate::{Moments, Statistics};
use crate::quantizer::plan::{Encodings, Forms, LEAST_STORED};
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::ops::{Granularity, LayerView, WeightType};
use crate::support::error::{Result, ensure};
use crate::support::progress::Progress;

/// The weights that one task rounds.
const BAND: usize = 1 << 17;
/// The bands that are in memory at a time.
const BANDS: usize = 64;

pub fn round_to_nearest(
    model: &Model,
    forms: &Forms,
    encodings: &Encodings,
    statistics: &Statistics,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Parameters> {
    let groups = PlannedLayer::by_weight(model, forms, encodings);
    progress.begin("Rounding", groups.len());
    let round = |users: &Vec<PlannedLayer>| {
        progress.step().and_then(|()| round_shared(users, statistics, store))
    };
    let rounded: Vec<_> = groups.par_iter().map(round).collect();
    let mut parameters = halve(model, forms, store)?;
    for group in rounded {
        parameters.extend(group?);
    }
    Ok(parameters)
}

fn round_shared(
    users: &[PlannedLayer],
    statistics: &Statistics,
    store: &Store,
) -> Result<Parameters> {
    let first = &users[0];
    let mut biases = users.iter().map(PlannedLayer::constant_bias).collect::<Result<Vec<_>>>()?;
    let mut least = vec![0.0_f32; first.view.rows];
    for (user, bias) in users.iter().zip(&biases) {
        ensure!(
            bias.iter().all(|b| b.is_finite()),
            "the bias for `{}` is not finite",
            user.source().name
        );
        least.iter_mut().zip(user.least_scales(bias)).for_each(|(all, one)| *all = all.max(one));
    }
    let moments = PlannedLayer::input_moments(users, statistics);
    let rounded = round(first, &emphasis(&first.view, moments), &least, store)?;
    let mut parameters = Parameters::new();
    for (user, bias) in users.iter().zip(&mut biases) {
        if user.takes_bias()
            && let Some(moments) = PlannedLayer::input_moments(&[*user], statistics)
        {
            correct_bias(user, &rounded, &moments, bias)?;
        }
        parameters.insert(user.key, user.parameters(&rounded, bias)?);
    }
    Ok(parameters)
}

/// How much the error in each column counts: by the variance of its input, as a bias takes the mean.
fn emphasis(view: &LayerView, moments: Option<Vec<Moments>>) -> Vec<f32> {
    let (Some(variances), 1) = (moments, view.groups) else { return vec![1.0; view.columns()] };
    let mean = variances.iter().map(|m| m.variance()).sum::<f32>() / variances.len() as f32;
    match mean.is_normal() {
        true => variances
            .iter()
            .map(|m| m.variance() / mean + 0.01)
            .cycle()
            .take(view.columns())
            .collect(),
        false => vec![1.0; view.columns()],
    }
}

fn round(layer: &PlannedLayer, emphasis: &[f32], least: &[f32], store: &Store) -> Result<Rounded> {
    let grid = layer.grid;
    let columns = layer.view.columns();
    let tensor = layer.source().tensor()?;
    let matrix = layer.view.matrix(&tensor)?;
    let weights = matrix.as_slice().expect("standard layout");
    let most_of = |floors: &[f32]| floors.iter().copied().fold(0.0, f32::max);
    let given = match (layer.trained_scales(), grid.granularity) {
        (Some(scale), Granularity::Tensor) => Some(vec![scale[0].max(most_of(least)); least.len()]),
        (Some(scales), _) => {
            Some(scales.iter().zip(least).map(|(scale, least)| scale.max(*least)).collect())
        }
        (None, Granularity::Tensor) => {
            Some(vec![grid.tensor_scale(weights, emphasis, most_of(least)); least.len()])
        }
        (None, _) => None,
    };
    // Bands of a multiple of four rows end on a byte. Other layouts are reordered whole.
    let rows =
        if layer.view.axis == 0 { BAND.div_ceil(columns).next_multiple_of(4) } else { least.len() };
    let band = |first: &usize| {
        let rows = *first..least.len().min(first + rows);
        let weights = &weights[rows.start * columns..rows.end * columns];
        let scales = match &given {
            Some(scales) => scales[rows].to_vec(),
            None => grid.scales(weights, emphasis, &least[rows]),
        };
        let codes = encode_band(grid, weights, columns, &scales);
        (scales, if layer.view.axis == 0 { pack(&codes, grid.dtype) } else { layer.pack(codes) })
    };
    let firsts = Vec::from_iter((0..least.len()).step_by(rows));
    let mut scales = Vec::new();
    let bands =
        firsts.chunks(BANDS).flat_map(|batch| batch.par_iter().map(band).collect::<Vec<_>>());
    let pieces = bands.map(|(band_scales, packed)| {
        scales.extend(band_scales);
        packed
    });
    let data = store.keep(grid.dtype.dtype().bytes_for(tensor.shape())?, pieces)?;
    ensure!(
        scales.iter().all(|scale| scale.is_finite()),
        "`{}` holds a NaN or an infinity",
        layer.source().name
    );
    Rounded::new(data, scales, grid, store)
}

fn encode_band(grid: Grid, weights: &[f32], columns: usize, scales: &[f32]) -> Vec<i8> {
    let run = grid.run(columns);
    let mut codes = vec![0; weights.len()];
    vectorized(
        #[inline(always)]
        || {
            for ((weights, codes), &scale) in
                weights.chunks(run).zip(codes.chunks_mut(run)).zip(scales)
            {
                grid.encode(weights, scale, codes);
            }
        },
    );
    codes
}

/// Adds to the bias what rounding takes from each row's output on average.
fn correct_bias(
    layer: &PlannedLayer,
    rounded: &Rounded,
    moments: &[Moments],
    bias: &mut [f32],
) -> Result<()> {
    let view = &layer.view;
    let shares = layer.tap_shares();
    let exact = layer.source().tensor()?;
    let real = layer.weights(rounded)?.real()?;
    let errors = &view.matrix(&exact)? - &view.matrix(&real)?;
    let means = ndarray::Array1::from_iter(moments.iter().map(|m| m.mean));
    for (row, (errors, bias)) in errors.rows().into_iter().zip(bias).enumerate() {
        let means = means.slice(ndarray::s![view.channels_of(row)]);
        let taps = errors.axis_chunks_iter(ndarray::Axis(0), view.depth).zip(&shares);
        *bias += taps.map(|(errors, share)| share * errors.dot(&means)).sum::<f32>();
    }
    Ok(())
}

/// The large constants of the nodes that store fp16, each converted once.
fn halve(model: &Model, forms: &Forms, store: &Store) -> Result<Parameters> {
    let mut uses = Vec::new();
    for (&key @ (id, at), choice) in forms {
        if !matches!(choice.form.weights, Some((WeightType::Fp16, _))) {
            continue;
        }
        let graph = &model[id];
        let node = &model[id][at];
        let weights = LayerView::of(graph, node).map(|view| view.layer.weights);
        for (position, input) in node.inputs.iter().enumerate() {
            let is_large = |value: &&Value| {
                value.is_constant() && value.is_float() && value.len() > LEAST_STORED
            };
            // XNNPACK wants the bias of a layer as a plain constant.
            if weights.is_none_or(|at| at == position)
                && let Some(value) = input.map(|input| &graph[input]).filter(is_large)
            {
                uses.push((key, position, value));
            }
        }
    }
    let identity = |value: &Value| (value.buffer_key(), value.shape.clone());
    let sources: HashMap<_, _> =
        uses.iter().rev().map(|&(.., value)| (identity(value), value)).collect();
    let halves =
        sources.into_par_iter().map(|(identity, value)| Ok((identity, halved(value, store)?)));
    let halves = halves.collect::<Result<HashMap<_, _>>>()?;
    let mut parameters = Parameters::new();
    for (key, position, value) in uses {
        if let Some(half) = &halves[&identity(value)] {
            parameters.entry(key).or_default().push((position, half.clone().into()));
        }
    }
    Ok(parameters)
}
