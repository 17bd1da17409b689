//! Measures of how far one tensor is from another. Each is taken per sample and then added up.
//!
//! Sums are in `f64`, over a fixed number of lanes, so they are the same on every CPU.

use std::iter::Sum;
use std::ops::AddAssign;

use super::slice::Slice;

use crate::model::numeric::decibels;
use crate::runtime::kernels::simd::vectorized;

const LANES: usize = 8;
/// Quantized probabilities are often zero, which would make any divergence infinite.
const LEAST_PROBABILITY: f64 = 1e-6;

/// The sums behind SQNR, cosine similarity and the largest error.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Deviation {
    /// The energy of the reference.
    pub signal: f64,
    /// The energy of the difference.
    pub noise: f64,
    /// The energy of the candidate.
    pub energy: f64,
    pub largest_error: f32,
    /// The largest magnitude in the reference.
    pub peak: f32,
}

impl Deviation {
    /// An infinity counts for nothing where both sides have the same. Otherwise it is an infinite
    /// error, as any NaN is.
    pub fn between(reference: &[f32], candidate: &[f32]) -> Self {
        let fast = vectorized(
            #[inline(always)]
            || Self::of_finite(reference, candidate),
        );
        if fast.noise.is_finite() {
            return fast;
        }
        let mut total = Self::default();
        reference.iter().zip(candidate).for_each(|(&want, &got)| total.push(want, got));
        total
    }

    #[inline(always)]
    fn of_finite(reference: &[f32], candidate: &[f32]) -> Self {
        let (wants, want_rest) = reference.as_chunks::<LANES>();
        let (gots, got_rest) = candidate.as_chunks::<LANES>();
        let [mut signal, mut noise, mut energy] = [[0.0_f64; LANES]; 3];
        let [mut error, mut peak] = [[0.0_f32; LANES]; 2];
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        for (wants, gots) in wants.iter().zip(gots) {
            for lane in 0..LANES {
                let want = f64::from(wants[lane]);
                let got = f64::from(gots[lane]);
                signal[lane] += want * want;
                noise[lane] += (want - got) * (want - got);
                energy[lane] += got * got;
                error[lane] = larger(error[lane], (wants[lane] - gots[lane]).abs());
                peak[lane] = larger(peak[lane], wants[lane].abs());
            }
        }
        let mut total = Self {
            signal: signal.iter().sum(),
            noise: noise.iter().sum(),
            energy: energy.iter().sum(),
            largest_error: error.into_iter().fold(0.0, larger),
            peak: peak.into_iter().fold(0.0, larger),
        };
        want_rest.iter().zip(got_rest).for_each(|(&want, &got)| total.push(want, got));
        total
    }

    #[inline(always)]
    pub fn push(&mut self, want: f32, got: f32) {
        if want.is_finite() && got.is_finite() {
            let w = f64::from(want);
            let g = f64::from(got);
            *self += Self {
                signal: w * w,
                noise: (w - g) * (w - g),
                energy: g * g,
                largest_error: (want - got).abs(),
                peak: want.abs(),
            };
        } else if want != got {
            self.noise = f64::INFINITY;
            self.largest_error = f32::INFINITY;
        }
    }

    pub fn sqnr_db(&self) -> f64 {
        decibels(self.signal, self.noise)
    }

    pub fn cosine(&self) -> f64 {
        let dot = (self.signal + self.energy - self.noise) / 2.0;
        let cosine = dot / (self.signal * self.energy).sqrt();
        if self.noise == 0.0 {
            1.0
        } else if cosine.is_finite() {
            cosine.clamp(-1.0, 1.0)
        } else {
            0.0
        }
    }
}

impl AddAssign for Deviation {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.signal += other.signal;
        self.noise += other.noise;
        self.energy += other.energy;
        self.largest_error = self.largest_error.max(other.largest_error);
        self.peak = self.peak.max(other.peak);
    }
}

impl Sum for Deviation {
    fn sum<I: Iterator<Item = Self>>(deviations: I) -> Self {
        let mut total = Self::default();
        for deviation in deviations {
            total += deviation;
        }
        total
    }
}

/// The mean of a tensor over samples, to tell what varies between them from what a constant gives.
#[derive(Clone, Debug, Default)]
pub struct SampleMean {
    sums: Vec<f64>,
    samples: usize,
    ragged: bool,
}

impl SampleMean {
    pub fn push(&mut self, values: &[f32]) {
        if self.samples == 0 {
            self.sums = vec![0.0; values.len()];
        }
        self.samples += 1;
        self.ragged |= values.len() != self.sums.len();
        vectorized(
            #[inline(always)]
            || self.sums.iter_mut().zip(values).for_each(|(sum, &x)| *sum += f64::from(x)),
        );
    }

    pub fn is_empty(&self) -> bool {
        self.samples == 0
    }

    /// What is left of `energy`, that of all the samples or of a slice of them, without their mean.
    /// None if the samples differ in shape, or do not differ at all.
    pub fn centred(&self, energy: f64, slice: Option<&Slice>) -> Option<f64> {
        let squares = |sums: &[f64]| {
            sums.iter().map(|sum| sum * sum).filter(|square| square.is_finite()).sum::<f64>()
        };
        let of_mean = match slice {
            Some(slice) => slice.runs(self.sums.len()).map(|run| squares(&self.sums[run])).sum(),
            None => squares(&self.sums),
        };
        let rest = energy - of_mean / self.samples as f64;
        (!self.ragged && self.samples > 1 && rest > 1e-12 * energy).then_some(rest)
    }
}

/// A running mean.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    sum: f64,
    count: usize,
}

impl Mean {
    pub fn push(&mut self, value: impl Into<f64>) {
        *self += Self { sum: value.into(), count: 1 };
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }

    pub fn percent(self) -> Option<f64> {
        (self.count > 0).then(|| 100.0 * self.sum / self.count as f64)
    }
}

impl AddAssign for Mean {
    fn add_assign(&mut self, other: Self) {
        self.sum = self.sum + other.sum;
        self.count = self.count + other.count;
    }
}

fn maximum(row: &[f32]) -> f32 {
    vectorized(
        #[inline(always)]
        || row.iter().copied().fold(f32::NEG_INFINITY, f32::max),
    )
}

/// The position of the first largest value.
pub fn argmax(row: &[f32]) -> usize {
    let largest = maximum(row);
    row.iter().position(|&x| x == largest).unwrap_or_default()
}

/// The positions of the largest value and of the next, if there are two.
pub fn best_two(row: &[f32]) -> Option<[usize; 2]> {
    let best = argmax(row);
    let second =
        (0..row.len()).filter(|&at| at != best).max_by(|&a, &b| row[a].total_cmp(&row[b]))?;
    Some([best, second])
}

/// The squared error of a row of `width` probabilities whose best two are close, given the error in
/// the gap between their logits.
pub fn close_call_noise(gap_error: f64, width: usize) -> f64 {
    /// The mean squared slope of a sigmoid over probabilities from 0 to 1.
    const SQUARED_SLOPE: f64 = 1.0 / 30.0;
    let moved = width.min(2) as f64;
    moved * (SQUARED_SLOPE * gap_error * gap_error).min(0.25)
}

pub fn is_distribution(row: &[f32]) -> bool {
    row.len() > 1 && row.iter().all(|&p| p >= 0.0) && (row.iter().sum::<f32>() - 1.0).abs() < 0.02
}

/// The KL divergence, in nats, of two rows of probabilities.
pub fn divergence(reference: &[f32], candidate: &[f32]) -> f64 {
    let floored = |p: &f32| f64::from(*p).max(LEAST_PROBABILITY);
    let [p_sum, q_sum] = [reference, candidate].map(|row| row.iter().map(floored).sum::<f64>());
    let pairs = reference.iter().map(floored).zip(candidate.iter().map(floored));
    pairs.map(|(p, q)| p * (p / q).ln()).sum::<f64>() / p_sum + (q_sum / p_sum).ln()
}

/// The KL divergence of the softmaxes of two rows, and the logarithm of each one's denominator.
pub fn logit_divergence(reference: &[f32], candidate: &[f32]) -> (f64, [f64; 2]) {
    let p_top = maximum(reference);
    let q_top = maximum(candidate);
    let mut p_sum = 0.0;
    let mut q_sum = 0.0;
    let mut gap = 0.0;
    for (&want, &got) in reference.iter().zip(candidate) {
        let p = f64::from((want - p_top).exp());
        p_sum += p;
        q_sum += f64::from((got - q_top).exp());
        if p > 0.0 {
            gap += p * f64::from(want - got);
        }
    }
    let logs = [f64::from(p_top) + f64::ln(p_sum), f64::from(q_top) + f64::ln(q_sum)];
    (gap / p_sum - logs[0] + logs[1], logs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenth_off_is_twenty_decibels() {
        let reference: Vec<f32> = (0..37).map(|i| i as f32 - 20.0).collect();
        let candidate: Vec<f32> = reference.iter().map(|x| 0.9 * x).collect();
        let deviation = Deviation::between(&reference, &candidate);
        assert!((deviation.sqnr_db() - 20.0).abs() < 1e-4);
        assert!((deviation.cosine() - 1.0).abs() < 1e-9);
        assert_eq!((deviation.largest_error, deviation.peak), (2.0, 20.0));
    }

    #[test]
    fn only_unmatched_infinities_are_errors() {
        let mut reference = [1.0; 9];
        reference[2] = f32::NEG_INFINITY;
        assert_eq!(Deviation::between(&reference, &reference).sqnr_db(), 99.0);
        assert_eq!(Deviation::between(&reference, &[1.0; 9]).sqnr_db(), -99.0);
        assert_eq!(Deviation::between(&[1.0; 9], &[f32::NAN; 9]).sqnr_db(), -99.0);
        assert_eq!(Deviation::between(&[f32::NAN; 9], &[f32::NAN; 9]).sqnr_db(), -99.0);
    }

    #[test]
    fn the_mean_over_samples_is_removed() {
        let mut mean = SampleMean::default();
        [[9.0, 1.0], [11.0, 1.0]].iter().for_each(|sample| mean.push(sample));
        assert_eq!(mean.centred(81.0 + 121.0 + 2.0, None), Some(2.0));
    }

    #[test]
    fn divergences_agree_with_the_definition() {
        let p = [0.5_f32, 0.5];
        let q = [0.25_f32, 0.75];
        let expected = 0.5 * 2.0_f64.ln() + 0.5 * (2.0_f64 / 3.0).ln();
        assert!((divergence(&p, &q) - expected).abs() < 1e-6);
        let (kl, logs) = logit_divergence(&p.map(|p| p.ln() + 3.0), &q.map(f32::ln));
        assert!((kl - expected).abs() < 1e-6 && (logs[0] - 3.0).abs() < 1e-6);
    }
}
