//! What a few samples say about all the others, 9 times in 10.
//!
//! A few samples hold most of a quantized model's error, so a small set usually lacks them. Its mean
//! error is then too low, and so is its spread, which hides the fact. The bound on SQNR therefore
//! counts one sample that was not seen, and is worse than the worst that was.

use super::metrics::Deviation;
use crate::model::numeric::decibels;

/// Stands in for a bound that too few samples cannot give: decibels are held within ±99.
pub const NO_BOUND_DB: f64 = -99.0;
/// The share of bounds that may fail.
const RISK: f64 = 0.1;
/// Standard errors for that risk.
const Z: f64 = 1.28;
/// The same for a candidate that the samples helped to choose, as they then flatter it.
const Z_AFTER_SEARCH: f64 = 1.5;
/// The largest errors, from which the tail is extrapolated.
const TAIL_SAMPLES: usize = 8;
/// The unseen sample has at least this many times the worst error seen, as it may leave the ranges
/// where none of the others did.
const LEAST_GROWTH: f64 = 2.0;
const MOST_GROWTH: f64 = 4.0;

/// The signal and noise of one sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Energies {
    pub signal: f64,
    pub noise: f64,
}

impl From<Deviation> for Energies {
    fn from(Deviation { signal, noise, .. }: Deviation) -> Self {
        Self { signal, noise }
    }
}

/// The least SQNR to expect on other samples like these. None if they are too few to tell.
///
/// `close_call` is the noise that the worst logits would give if they were not saturated, or zero.
pub fn least_sqnr_db(samples: &[Energies], close_call: f64) -> Option<f64> {
    if samples.len() < 2 {
        return None;
    }
    let unseen = Energies {
        signal: total(samples).signal / samples.len() as f64,
        noise: beyond_the_worst(samples).max(close_call),
    };
    let samples = [samples, &[unseen]].concat();
    let Energies { signal, noise } = total(&samples);
    let margin = student(Z_AFTER_SEARCH, samples.len() - 1) * standard_error(&samples);
    Some(decibels(signal, noise * margin.exp()))
}

/// How far the measured SQNR may be off by the spread of the samples alone, in decibels.
pub fn sampling_margin_db(samples: &[Energies]) -> f64 {
    decibels(1.0 + Z * standard_error(samples), 1.0)
}

fn total(samples: &[Energies]) -> Energies {
    Energies {
        signal: samples.iter().map(|sample| sample.signal).sum(),
        noise: samples.iter().map(|sample| sample.noise).sum(),
    }
}

/// That of the logarithm of the ratio of the two sums, by the delta method.
fn standard_error(samples: &[Energies]) -> f64 {
    let all = total(samples);
    let count = samples.len() as f64;
    let influence = |one: &Energies| (one.noise / all.noise - one.signal / all.signal).powi(2);
    let variance = samples.iter().map(influence).sum::<f64>() * count / (count - 1.0);
    if variance.is_finite() { variance.sqrt() } else { 0.0 }
}

/// The next record in a Pareto tail, whose index is Hill's estimate.
fn beyond_the_worst(samples: &[Energies]) -> f64 {
    let mut noises = Vec::from_iter(samples.iter().map(|sample| sample.noise));
    noises.sort_by(|a, b| b.total_cmp(a));
    let tail = (noises.len() / 4).clamp(1, TAIL_SAMPLES);
    let excess: f64 = noises[..tail].iter().map(|noise| (noise / noises[tail]).ln()).sum();
    // Errors of zero give NaN, for which `min` takes the limit.
    let growth = (excess / tail as f64).exp().min(MOST_GROWTH);
    noises[0] * growth.max(LEAST_GROWTH)
}

/// The quantile of Student's t that matches the normal one `z`, by Fisher's expansion.
fn student(z: f64, freedom: usize) -> f64 {
    let freedom = freedom as f64;
    let first = (z.powi(3) + z) / 4.0;
    let second = (5.0 * z.powi(5) + 16.0 * z.powi(3) + 3.0 * z) / 96.0;
    z + first / freedom + second / freedom.powi(2)
}

/// The greatest rate that is compatible with `events` in `trials`: Clopper and Pearson's exact bound.
pub fn greatest_rate(events: usize, trials: usize) -> f64 {
    let mut low = events as f64 / trials as f64;
    let mut high = 1.0;
    for _ in 0..50 {
        let rate = (low + high) / 2.0;
        if chance_of_at_most(events, trials, rate) > RISK { low = rate } else { high = rate }
    }
    high
}

fn chance_of_at_most(events: usize, trials: usize, rate: f64) -> f64 {
    let log_factorial = |n: usize| libm::lgamma(n as f64 + 1.0);
    let chance = |k: usize| {
        let ways = log_factorial(trials) - log_factorial(k) - log_factorial(trials - k);
        (ways + k as f64 * rate.ln() + (trials - k) as f64 * (1.0 - rate).ln()).exp()
    };
    (0..=events).map(chance).sum()
}

/// The trials without any event that bring [`greatest_rate`] down to `rate`.
pub fn trials_to_show(rate: f64) -> usize {
    (RISK.ln() / (-rate).ln_1p()).ceil() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_holds_nine_times_in_ten_on_heavy_tails() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (count, sigma) in [(5, 0.3), (10, 1.0), (33, 1.0), (33, 1.5), (100, 2.0)] {
            let mut log_normal = || {
                let radius = (-2.0 * (1.0 - rng.f64()).ln()).sqrt();
                f64::exp(sigma * radius * (std::f64::consts::TAU * rng.f64()).cos())
            };
            let truth = decibels(1.0, f64::exp(sigma * sigma / 2.0));
            let mut gaps = Vec::new();
            for _ in 0..1000 {
                let samples = (0..count).map(|_| Energies { signal: 1.0, noise: log_normal() });
                gaps.push(truth - least_sqnr_db(&Vec::from_iter(samples), 0.0).unwrap());
            }
            gaps.sort_by(f64::total_cmp);
            assert!(gaps[100] >= 0.0, "{count} samples, sigma {sigma}: {}", gaps[100]);
            assert!(gaps[500] < 7.0, "{count} samples, sigma {sigma}: {}", gaps[500]);
        }
    }

    #[test]
    fn only_a_close_call_bounds_an_error_of_zero() {
        let exact = [Energies { signal: 1.0, noise: 0.0 }; 9];
        assert_eq!(least_sqnr_db(&exact, 0.0), Some(99.0));
        assert!(least_sqnr_db(&exact, 0.01).unwrap() < 30.0);
        assert_eq!(least_sqnr_db(&exact[..1], 0.0), None);
    }

    #[test]
    fn rates_are_those_of_the_beta_distribution() {
        assert!((greatest_rate(0, 12) - (1.0 - 0.1_f64.powf(1.0 / 12.0))).abs() < 1e-9);
        assert!((greatest_rate(1, 10) - 0.3368).abs() < 1e-4);
        assert_eq!(greatest_rate(5, 5), 1.0);
        let trials = trials_to_show(0.01);
        assert!(greatest_rate(0, trials) <= 0.01 && greatest_rate(0, trials - 1) > 0.01);
    }
}
