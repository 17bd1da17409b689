//! Chooses a group's factors, from powers of its channels' ranges and of its readers' weights.

use ndarray::{Array1, Array2, ArrayView1, s};

use super::groups::Group;
use super::{Equalizer, channels};
use crate::model::ir::{GraphId, NodeKey, ValueKey};
use crate::model::numeric::Range;
use crate::model::schema::ActivationFunctionType as Activation;
use crate::quantizer::calibrate::Profile;
use crate::runtime::kernels::lanes::{fold, larger};
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::ops::{Compute, Granularity, LayerView, WeightType};
use crate::support::error::Result;

const ACTIVATION_EXPONENTS: [f32; 5] = [0.0, 0.25, 0.5, 0.75, 1.0];
const WEIGHT_EXPONENTS: [f32; 3] = [0.0, 0.25, 0.5];
/// What decides the rounding error of one layer's weights.
struct WeightError {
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
    fn profile(&self, value: ValueKey) -> &Profile {
        &self.statistics[&value]
    }

    /// What to divide the group's channels by, if that gains anything.
    pub fn factors(&self, group: &Group) -> Result<Option<Vec<f32>>> {
        let width =
            group.values.iter().map(|&value| channels(self.model, value)).max().unwrap_or(0);
        let mut layers = [&group.readers[..], &group.writers[..]].concat();
        layers.sort();
        layers.dedup();
        let weights = layers.iter().filter_map(|&at| self.weights(at, group).transpose());
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let tuning = &self.policy.tuning;
        let spans = self.spans(group, width)?;
        let mut loads = vec![tuning.least_channel_share; width];
        for layer in weights.iter().filter(|layer| layer.reads && layer.view.groups == 1) {
            raise_to_shares(&mut loads, &layer.column_loads());
        }
        let reach = self.reach_of_relu6(group, width);
        let mut best = None;
        for alpha in ACTIVATION_EXPONENTS {
            for beta in WEIGHT_EXPONENTS {
                let factors = Vec::from_iter(
                    spans
                        .iter()
                        .zip(&loads)
                        .map(|(a, w)| libm::powf(*a, alpha) / libm::powf(*w, beta)),
                );
                let factors = keeping_relu6(factors, &reach);
                let activations: f32 =
                    group.values.iter().map(|&value| self.rounding_error(value, &factors)).sum();
                let of_weights: f32 = weights.iter().map(|layer| layer.error(&factors)).sum();
                let error = activations + tuning.weight_error_factor * of_weights;
                if best.as_ref().is_none_or(|&(least, _)| error < least) {
                    best = Some((error, (alpha + beta > 0.0).then_some(factors)));
                }
            }
        }
        Ok(best.and_then(|(_, factors)| factors))
    }

    /// Each channel's size as a share of the largest. One that the samples hardly excite is judged by
    /// its weights, as other inputs may do so.
    fn spans(&self, group: &Group, width: usize) -> Result<Vec<f32>> {
        let tuning = &self.policy.tuning;
        let mut spans = vec![tuning.least_channel_share; width];
        for &value in &group.values {
            raise_to_shares(&mut spans, &typical_peaks(self.profile(value)));
        }
        for key @ &(id, _) in &group.writers {
            let view = &self.layers[key];
            let seen = self.profile((id, view.output)).range();
            let peak = seen.max.max(-seen.min).max(f32::MIN_POSITIVE);
            for (span, deviation) in spans.iter_mut().zip(self.deviations(id, view)?) {
                *span = span.max((tuning.channel_reach * deviation / peak).min(1.0));
            }
        }
        Ok(spans)
    }

    /// The standard deviation of each row's sum, were the layer's inputs independent.
    fn deviations(&self, id: GraphId, view: &LayerView) -> Result<Vec<f32>> {
        let Some(input) = self.statistics.get(&(id, view.input)) else { return Ok(Vec::new()) };
        let variances =
            Array1::from_iter(input.moments(view.input_channels()).iter().map(|m| m.variance()));
        let tensor = self.model[id][view.weights].tensor()?;
        let squares = view.matrix(&tensor)?.mapv(|weight| weight * weight);
        let deviation = |(row, squares): (usize, ArrayView1<f32>)| {
            let variances = variances.slice(s![view.channels_of(row)]);
            squares
                .exact_chunks(view.depth)
                .into_iter()
                .map(|tap| tap.dot(&variances))
                .sum::<f32>()
                .sqrt()
        };
        Ok(squares.rows().into_iter().enumerate().map(deviation).collect())
    }

    /// For each channel, the share of the way to 6 that it may go in a RELU6 of the group.
    fn reach_of_relu6(&self, group: &Group, width: usize) -> Vec<f32> {
        let mut reach = vec![0.0; width];
        let tuning = &self.policy.tuning;
        for key @ &(id, at) in &group.writers {
            if self.model[id][at].activation() != Activation::RELU6 {
                continue;
            }
            for (reach, channel) in
                reach.iter_mut().zip(self.profile((id, self.layers[key].output)).channels())
            {
                let share = tuning.relu6_headroom * channel.max / 6.0;
                *reach = larger(*reach, share.clamp(tuning.least_channel_share, 1.0));
            }
        }
        reach
    }

    fn rounding_error(&self, value: ValueKey, factors: &[f32]) -> f32 {
        let profile = self.profile(value);
        let sensitivity = self.sensitivity.of(value);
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
        let steps = if self.policy.mode.compute() == Compute::Int16 { 32767.0 } else { 255.0 };
        (range.width() / steps).powi(2) * weight
    }

    /// None if the factors cannot change the layer's error, as its own scales absorb them.
    fn weights(&self, at @ (id, node): NodeKey, group: &Group) -> Result<Option<WeightError>> {
        let view = self.layers[&at];
        let graph = &self.model[id];
        let (dtype, granularity) =
            self.forms[&at].form.weights.unwrap_or((WeightType::Int8, Granularity::Channel));
        let reads = group.readers.contains(&at);
        let writes = group.writers.contains(&at);
        let has_one_scale = granularity == Granularity::Tensor;
        let Some(input) = self.statistics.get(&(id, view.input)) else { return Ok(None) };
        if !has_one_scale && (!reads || view.depth == 1) {
            return Ok(None);
        }
        let tensor = graph[view.weights].tensor()?;
        let mut peaks = Array2::zeros((view.rows, view.depth));
        for (mut peaks, row) in peaks.rows_mut().into_iter().zip(view.matrix(&tensor)?.rows()) {
            row.exact_chunks(view.depth)
                .into_iter()
                .for_each(|tap| peaks.zip_mut_with(&tap, |p, w| *p = larger(*p, w.abs())));
        }
        Ok(Some(WeightError {
            peaks,
            view,
            sensitivity: self.sensitivity.before_activation(
                (id, view.output),
                &graph[node],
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

impl WeightError {
    /// How near each input channel comes to setting the rows' scales.
    fn column_loads(&self) -> Vec<f32> {
        let mut loads = Array1::<f32>::zeros(self.view.depth);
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
        view.taps as f32 * (0..view.rows).map(error).sum::<f32>()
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
