//! Chooses a group's factors, from powers of its channels' ranges and of its readers' weights.

use ndarray::Array2;

use super::groups::Group;
use super::{Equalizer, channels};
use crate::model::ir::{NodeId, ValueId};
use crate::model::numeric::Range;
use crate::model::schema::ActivationFunctionType as Activation;
use crate::quantizer::calibrate::Profile;
use crate::runtime::kernels::lanes::{fold, larger};
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::ops::{Compute, Granularity, LayerView, WeightType};
use crate::support::error::Result;

const ACTIVATION_EXPONENTS: [f32; 5] = [0.0, 0.25, 0.5, 0.75, 1.0];
const WEIGHT_EXPONENTS: [f32; 3] = [0.0, 0.25, 0.5];
/// No channel is taken to be smaller than this share of the largest: it may be larger unseen.
const LEAST_SHARE: f32 = 1.0 / 32.0;
/// Weight errors repeat at every position, so they count for more than their variance.
const WEIGHT_ERROR_FACTOR: f32 = 4.0;
/// How far past its largest value a channel is taken to go.
const RELU6_HEADROOM: f32 = 1.5;

/// What decides the rounding error of one layer's weights.
struct Weights {
    /// The largest magnitude for each row and input channel of its group.
    peaks: Array2<f32>,
    view: LayerView,
    sensitivity: Vec<f32>,
    variances: Vec<f32>,
    steps: f32,
    has_one_scale: bool,
    reads: bool,
    writes: bool,
}

impl Equalizer<'_> {
    fn profile(&self, value: ValueId) -> &Profile {
        &self.statistics[&(self.id, value)]
    }

    /// What to divide the group's channels by, if that gains anything.
    pub fn factors(&self, group: &Group) -> Result<Option<Vec<f32>>> {
        let width =
            group.values.iter().map(|&value| channels(self.graph, value)).max().unwrap_or(0);
        let mut layers = [&group.readers[..], &group.writers[..]].concat();
        layers.sort();
        layers.dedup();
        let weights = layers.iter().filter_map(|&at| self.weights(at, group).transpose());
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let mut spans = vec![LEAST_SHARE; width];
        for &value in &group.values {
            raise_to_shares(&mut spans, &typical_peaks(self.profile(value)));
        }
        let mut loads = vec![LEAST_SHARE; width];
        for layer in weights.iter().filter(|layer| layer.reads && layer.view.groups == 1) {
            raise_to_shares(&mut loads, &layer.column_loads());
        }
        let reach = self.reach_of_relu6(group, width);
        let mut best = None;
        for alpha in ACTIVATION_EXPONENTS {
            for beta in WEIGHT_EXPONENTS {
                let factors = Vec::from_iter(
                    spans.iter().zip(&loads).map(|(a, w)| a.powf(alpha) / w.powf(beta)),
                );
                let factors = keeping_relu6(factors, &reach);
                let activations: f32 =
                    group.values.iter().map(|&value| self.rounding_error(value, &factors)).sum();
                let error =
                    activations + weights.iter().map(|layer| layer.error(&factors)).sum::<f32>();
                if best.as_ref().is_none_or(|&(least, _)| error < least) {
                    best = Some((error, (alpha + beta > 0.0).then_some(factors)));
                }
            }
        }
        Ok(best.and_then(|(_, factors)| factors))
    }

    /// For each channel, the share of the way to 6 that it may go in a RELU6 of the group.
    fn reach_of_relu6(&self, group: &Group, width: usize) -> Vec<f32> {
        let mut reach = vec![0.0; width];
        for at in
            group.writers.iter().filter(|&&at| self.graph[at].activation() == Activation::RELU6)
        {
            let channels = self.profile(self.layers[at].output).channels();
            reach.iter_mut().zip(channels).for_each(|(reach, c)| {
                *reach = larger(*reach, (RELU6_HEADROOM * c.max / 6.0).clamp(LEAST_SHARE, 1.0))
            });
        }
        reach
    }

    fn rounding_error(&self, value: ValueId, factors: &[f32]) -> f32 {
        let profile = self.profile(value);
        let sensitivity = self.sensitivity.of((self.id, value));
        let range = Range::of(
            profile.channels().iter().zip(factors).flat_map(|(c, r)| [c.min / r, c.max / r]),
        );
        let moments = profile.moments(profile.channels().len());
        let weight: f32 = sensitivity
            .iter()
            .zip(moments)
            .zip(factors)
            .map(|((g, m), r)| g * m.nonzero * r * r)
            .sum();
        let steps = if self.policy.compute() == Compute::Int16 { 32767.0 } else { 255.0 };
        (range.width() / steps).powi(2) * weight
    }

    /// None if the factors cannot change the layer's error, as its own scales absorb them.
    fn weights(&self, at: NodeId, group: &Group) -> Result<Option<Weights>> {
        let view = self.layers[&at];
        let node = &self.graph[at];
        let (dtype, granularity) = self.forms[&(self.id, at)]
            .form
            .weights
            .unwrap_or((WeightType::Int8, Granularity::Channel));
        let reads = group.readers.contains(&at);
        let writes = group.writers.contains(&at);
        let has_one_scale = granularity == Granularity::Tensor;
        let Some(input) = self.statistics.get(&(self.id, view.input)) else { return Ok(None) };
        if !has_one_scale && (!reads || view.depth == 1) {
            return Ok(None);
        }
        let tensor = self.graph[view.weights].tensor()?;
        let mut peaks = Array2::zeros((view.rows, view.depth));
        for (mut peaks, row) in peaks.rows_mut().into_iter().zip(view.matrix(&tensor)?.rows()) {
            row.exact_chunks(view.depth)
                .into_iter()
                .for_each(|tap| peaks.zip_mut_with(&tap, |p, w| *p = larger(*p, w.abs())));
        }
        Ok(Some(Weights {
            peaks,
            view,
            sensitivity: self.sensitivity.before_activation(
                (self.id, view.output),
                node,
                self.statistics,
                view.rows,
            ),
            variances: input.moments(view.input_channels()).iter().map(|m| m.variance()).collect(),
            // int4 scales clip, which makes their steps finer.
            steps: if dtype == WeightType::Int8 { 127.0 } else { 9.0 },
            has_one_scale,
            reads,
            writes,
        }))
    }
}

impl Weights {
    /// How near each input channel comes to setting the rows' scales.
    fn column_loads(&self) -> Vec<f32> {
        let mut loads = ndarray::Array1::<f32>::zeros(self.view.depth);
        for row in self.peaks.rows() {
            let inverse = row.fold(f32::MIN_POSITIVE, |a, &b| larger(a, b)).recip();
            loads.zip_mut_with(&row, |load, peak| *load += (peak * inverse).powi(2));
        }
        loads.iter().map(|load| load.sqrt()).collect()
    }

    fn error(&self, factors: &[f32]) -> f32 {
        let view = &self.view;
        let ones = vec![1.0; self.view.rows.max(self.view.input_channels())];
        let [columns, rows] =
            [self.reads, self.writes].map(|applies| if applies { factors } else { &ones });
        let mut scaled = vec![0.0; view.depth];
        let mut steps = Vec::with_capacity(view.rows);
        vectorized(
            #[inline(always)]
            || {
                for (row, peaks) in
                    self.peaks.as_slice().expect("standard layout").chunks(view.depth).enumerate()
                {
                    let pairs = peaks.iter().zip(&columns[view.channels_of(row)]);
                    scaled
                        .iter_mut()
                        .zip(pairs)
                        .for_each(|(to, (peak, factor))| *to = peak * factor);
                    steps.push(fold(&scaled, 0.0, |x| x, larger) / rows[row] / self.steps);
                }
            },
        );
        if self.has_one_scale {
            let step = steps.iter().copied().fold(0.0, larger);
            steps.fill(step);
        }
        let variances =
            Vec::from_iter(self.variances.iter().zip(columns).map(|(v, r)| v / (r * r)));
        let energies =
            Vec::from_iter(variances.chunks(view.depth).map(|group| group.iter().sum::<f32>()));
        let error = |row: usize| {
            self.sensitivity[row]
                * (rows[row] * steps[row]).powi(2)
                * energies[view.channels_of(row).start / view.depth]
        };
        WEIGHT_ERROR_FACTOR * view.taps as f32 * (0..view.rows).map(error).sum::<f32>()
    }
}

/// RELU6 does not commute with scaling, so channels that may reach 6 stay as they are, and no other
/// is enlarged to reach it.
fn keeping_relu6(factors: Vec<f32>, reach: &[f32]) -> Vec<f32> {
    if reach.iter().all(|&share| share == 0.0) {
        return factors;
    }
    let mut clipped =
        Vec::from_iter(factors.iter().zip(reach).filter(|pair| *pair.1 == 1.0).map(|pair| *pair.0));
    clipped.sort_by(f32::total_cmp);
    let unit = clipped
        .get(clipped.len() / 2)
        .copied()
        .unwrap_or_else(|| factors.iter().copied().fold(0.0, larger));
    factors.iter().zip(reach).map(|(factor, &share)| (factor / unit).clamp(share, 1.0)).collect()
}

/// Each channel's 8-norm: near its peak, but steadier from sample to sample.
fn typical_peaks(profile: &Profile) -> Vec<f32> {
    let norm = |channel: usize| {
        let extremes = profile.tail(channel, true).chain(profile.tail(channel, false));
        extremes
            .map(|(magnitude, count)| f64::from(magnitude).powi(8) * f64::from(count))
            .sum::<f64>()
            .powf(0.125) as f32
    };
    (0..profile.channels().len()).map(norm).collect()
}

/// Raises each of `shares` to the matching size's share of the largest.
fn raise_to_shares(shares: &mut [f32], sizes: &[f32]) {
    let largest = sizes.iter().copied().fold(f32::MIN_POSITIVE, larger);
    shares.iter_mut().zip(sizes).for_each(|(share, size)| *share = larger(*share, size / largest));
}
