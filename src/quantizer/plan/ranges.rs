//! The range that an activation's codes should cover.

use crate::commands::options::RangeMethod;
use crate::model::numeric::Range;
use crate::quantizer::calibrate::{Histogram, Profile};

/// The least share of an extreme that a range keeps, in hundredths.
const LEAST_PERCENT: usize = 10;
/// What a clipped value's error counts for, against that of rounding.
const CLIP_WEIGHT: f64 = 0.5;
const STEPS: f64 = 255.0;

/// The int8 range of a value, inside `domain`, beyond which its readers see no difference.
/// `sensitivity` weighs each channel.
pub fn best(
    profile: &Profile,
    sensitivity: &[f32],
    domain: Range,
    method: Option<RangeMethod>,
) -> Range {
    let extremes = profile.range().within(domain);
    match (method, &profile.histogram) {
        _ if extremes.width() == 0.0 || profile.blocks == 0.0 => extremes,
        (Some(RangeMethod::MinMax), _) => extremes,
        (Some(RangeMethod::Percentile(share)), Some(counts)) => percentile(counts, extremes, share),
        (Some(RangeMethod::Entropy), Some(counts)) => least_divergence(counts, extremes),
        _ => least_error(profile, sensitivity, extremes),
    }
}

fn least_error(profile: &Profile, sensitivity: &[f32], extremes: Range) -> Range {
    let moments = profile.moments(profile.channels().len());
    let weights = Vec::from_iter(
        (0..moments.len()).map(|c| sensitivity.get(c).map_or(1.0, |&g| f64::from(g))),
    );
    let rounded: f64 =
        weights.iter().zip(moments).map(|(g, m)| g * f64::from(m.nonzero) * profile.rows).sum();
    let upper = clipping_costs(profile, &weights, true, extremes.max);
    let lower = clipping_costs(profile, &weights, false, -extremes.min);
    let mut best = (f64::INFINITY, extremes);
    for &(max, upper_cost) in &upper {
        for &(min, lower_cost) in &lower {
            let cost = upper_cost + lower_cost + rounded * ((max + min) / STEPS).powi(2) / 12.0;
            if cost < best.0 {
                best = (cost, Range { min: -min as f32, max: max as f32 });
            }
        }
    }
    best.1
}

/// The magnitudes at which one side of a range could end, falling, with the error of clipping there.
fn clipping_costs(
    profile: &Profile,
    weights: &[f64],
    is_upper: bool,
    extreme: f32,
) -> Vec<(f64, f64)> {
    if extreme <= 0.0 {
        return vec![(0.0, 0.0)];
    }
    let mut mass = [0.0; 101];
    for (channel, weight) in weights.iter().enumerate() {
        for (magnitude, count) in profile.tail(channel, is_upper) {
            mass[(100.0 * magnitude / extreme).round().min(100.0) as usize] +=
                weight * f64::from(count);
        }
    }
    // Where a block's extreme is clipped, some of its neighbours are too.
    let weight = CLIP_WEIGHT * (profile.rows / profile.blocks).cbrt();
    let unit = f64::from(extreme) / 100.0;
    let cost = |end: usize| {
        (end..=100).map(|at| mass[at] * ((at - end) as f64 * unit).powi(2)).sum::<f64>()
    };
    (LEAST_PERCENT..=100).rev().map(|end| (end as f64 * unit, weight * cost(end))).collect()
}

const BINS: usize = 2048;

fn edge(extremes: Range, bin: usize) -> f32 {
    extremes.min + extremes.width() * bin as f32 / BINS as f32
}

fn percentile(histogram: &Histogram, extremes: Range, share: f64) -> Range {
    let counts = histogram.linear(extremes, BINS);
    let spare = counts.iter().sum::<f64>() * (1.0 - share / 100.0);
    let dropped = |counts: &mut dyn Iterator<Item = &f64>| {
        let totals = counts.scan(0.0, |total, count| {
            *total += count;
            Some(*total)
        });
        totals.take_while(|&total| total < spare).count()
    };
    let low = dropped(&mut counts.iter());
    let high = BINS - dropped(&mut counts.iter().rev());
    Range { min: edge(extremes, low), max: edge(extremes, high) }.union(Range::ZERO)
}

/// Shrinks both ends together, to where merging bins into codes changes the distribution least.
fn least_divergence(histogram: &Histogram, extremes: Range) -> Range {
    let counts = histogram.linear(extremes, BINS);
    let zero = (-extremes.min / extremes.width() * BINS as f32) as usize;
    let window = |percent: usize| zero - zero * percent / 100..zero + (BINS - zero) * percent / 100;
    let divergence = |percent: usize| {
        let window = window(percent);
        let inside = &counts[window.clone()];
        let mut clipped = inside.to_vec();
        clipped[0] += counts[..window.start].iter().sum::<f64>();
        clipped[inside.len() - 1] += counts[window.end..].iter().sum::<f64>();
        let all: f64 = clipped.iter().sum();
        let kept: f64 = inside.iter().sum();
        let code = |code: usize| {
            let bins = code * inside.len() / 256..(code + 1) * inside.len() / 256;
            let occupied = clipped[bins.clone()].iter().filter(|&&count| count > 0.0);
            let level = inside[bins].iter().sum::<f64>() / occupied.clone().count() as f64;
            occupied.map(|&p| p / all * (p / all / (level / kept).max(1e-12)).ln()).sum::<f64>()
        };
        (0..256).map(code).sum::<f64>()
    };
    let scored = (13..=100).rev().map(|percent| (divergence(percent), percent));
    let best = window(scored.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(100, |best| best.1));
    Range { min: edge(extremes, best.start), max: edge(extremes, best.end) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rows of one channel with an exponential distribution of mean 1.
    fn profile(rows: usize) -> Profile {
        let mut rng = fastrand::Rng::with_seed(5);
        Profile::of_samples((0..rows).map(|_| -(1.0 - rng.f32()).ln()))
    }

    fn end(profile: &Profile, method: Option<RangeMethod>) -> f32 {
        best(profile, &[], Range::ALL, method).max
    }

    #[test]
    fn only_an_outlier_among_many_samples_is_clipped() {
        let with_outlier = |rows: usize| {
            Profile::of_samples((0..rows).map(|row| if row == 0 { 4.0 } else { 1.0 }))
        };
        assert_eq!(end(&with_outlier(30), None), 4.0);
        assert!(end(&with_outlier(400_000), None) < 3.0);
    }

    #[test]
    fn named_methods_do_what_they_say() {
        let profile = profile(50_000);
        assert_eq!(end(&profile, Some(RangeMethod::MinMax)), profile.range().max);
        assert!((end(&profile, Some(RangeMethod::Percentile(99.0))) - 100_f32.ln()).abs() < 0.15);
        assert!(
            (4.0..profile.range().max * 1.001).contains(&end(&profile, Some(RangeMethod::Entropy)))
        );
    }

    #[test]
    fn a_range_stays_inside_its_domain() {
        assert!(best(&profile(30), &[], Range { min: 0.0, max: 2.0 }, None).max <= 2.0);
    }
}
