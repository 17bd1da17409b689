//! The range that an activation's codes should cover.

use crate::calibrate::{Histogram, Profile};
use crate::numeric::Range;
use crate::options::RangeMethod;

/// The least share of an extreme that a range keeps, in hundredths.
const LEAST_PERCENT: usize = 10;
/// Clipping errors repeat and add up where rounding errors cancel, so they count for more.
const CLIP_WEIGHT: f64 = 2.0;
const STEPS: f64 = 255.0;

/// The int8 range of a value, inside `domain`, beyond which its readers see no difference.
/// `importance` weighs each channel.
pub fn best(
    profile: &Profile,
    importance: &[f32],
    domain: Range,
    method: Option<RangeMethod>,
) -> Range {
    let extremes = profile.range().within(domain);
    match (method, &profile.histogram) {
        _ if extremes.width() == 0.0 || profile.blocks == 0.0 => extremes,
        (Some(RangeMethod::MinMax), _) => extremes,
        (Some(RangeMethod::Percentile(share)), Some(counts)) => percentile(counts, extremes, share),
        (Some(RangeMethod::Entropy), Some(counts)) => least_divergence(counts, extremes),
        _ => least_error(profile, importance, extremes),
    }
}

fn least_error(profile: &Profile, importance: &[f32], extremes: Range) -> Range {
    let channels = profile.channels().len();
    let weight = |channel: usize| f64::from(importance.get(channel).copied().unwrap_or(1.0));
    let moments = profile.moments(channels);
    let rounded: f64 =
        (0..channels).map(|c| weight(c) * f64::from(moments[c].nonzero) * profile.rows).sum();
    // Where a block's extreme is clipped, some of its neighbours are too.
    let clip_weight = CLIP_WEIGHT * (profile.rows / profile.blocks).cbrt();
    let [upper, lower] =
        [(true, extremes.max), (false, -extremes.min)].map(|(is_upper, extreme)| {
            if extreme <= 0.0 {
                return vec![(0.0, 0.0)];
            }
            let mut mass = [0.0; 101];
            for channel in 0..channels {
                for (magnitude, count) in profile.tail(channel, is_upper) {
                    let percent = (100.0 * magnitude / extreme).round().min(100.0) as usize;
                    mass[percent] += weight(channel) * f64::from(count);
                }
            }
            let unit = f64::from(extreme) / 100.0;
            let cost = |end: usize| {
                (end..=100).map(|at| mass[at] * ((at - end) as f64 * unit).powi(2)).sum::<f64>()
            };
            (LEAST_PERCENT..=100)
                .rev()
                .map(|end| (end as f64 * unit, clip_weight * cost(end)))
                .collect()
        });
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
    let (low, high) = (dropped(&mut counts.iter()), BINS - dropped(&mut counts.iter().rev()));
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
        let (all, kept): (f64, f64) = (clipped.iter().sum(), inside.iter().sum());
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
