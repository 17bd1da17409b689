//! The range that an activation's codes should cover.

use crate::model::numeric::Range;
use crate::quantizer::calibrate::{Histogram, Profile};
use crate::quantizer::request::RangeMethod;
use crate::quantizer::tuning::Tuning;

/// The least share of an extreme that a range keeps, in hundredths.
const LEAST_PERCENT: usize = 10;

const STEPS: f64 = 255.0;
/// The largest values, from which the tail beyond them is extrapolated.
const TAIL_VALUES: f64 = 8.0;

/// How ranges are set, given how far the samples can be trusted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RangeRule {
    /// A method that the user named.
    pub method: Option<RangeMethod>,
    /// Whether a range may leave out values that were seen.
    pub clips: bool,
    /// A factor on the room that is left beyond the extremes.
    pub room: f64,
    /// The distinct samples.
    pub distinct: f64,
    /// The samples for each one that is distinct.
    pub redundancy: f64,
    /// Whether the samples are so few that other rules are worth a try.
    pub is_in_doubt: bool,
}

impl RangeRule {
    pub const TRUSTING: Self = Self {
        method: None,
        clips: true,
        room: 1.0,
        distinct: f64::INFINITY,
        redundancy: 1.0,
        is_in_doubt: false,
    };
    pub const EXTREMES: Self =
        Self { method: Some(RangeMethod::MinMax), clips: false, ..Self::TRUSTING };

    /// The rule for samples that are known to fall short of real inputs.
    pub fn wary(self, tuning: &Tuning) -> Self {
        Self { clips: false, room: tuning.wary_factor, ..self }
    }

    /// The int8 range of a value, inside `domain`, beyond which its readers see no difference.
    /// `sensitivity` weighs each channel.
    pub fn range(
        self,
        profile: &Profile,
        sensitivity: &[f32],
        domain: Range,
        tuning: &Tuning,
    ) -> Range {
        let extremes = profile.range().within(domain);
        if extremes.width() == 0.0 || profile.blocks == 0.0 {
            return extremes;
        }
        match (self.method, &profile.histogram) {
            (Some(RangeMethod::MinMax), _) => extremes,
            (Some(RangeMethod::Percentile(share)), Some(counts)) => {
                percentile(counts, extremes, share)
            }
            (Some(RangeMethod::Entropy), Some(counts)) => least_divergence(counts, extremes),
            _ => self.least_error(profile, sensitivity, extremes, tuning).within(domain),
        }
    }

    /// The range with the least estimated sum of rounding and clipping error.
    fn least_error(
        self,
        profile: &Profile,
        sensitivity: &[f32],
        extremes: Range,
        tuning: &Tuning,
    ) -> Range {
        let moments = profile.moments(profile.channels().len());
        let weights = Vec::from_iter(
            (0..moments.len()).map(|c| sensitivity.get(c).map_or(1.0, |&g| f64::from(g))),
        );
        let rounded: f64 =
            weights.iter().zip(moments).map(|(g, m)| g * f64::from(m.nonzero) * profile.rows).sum();
        let upper = self.clipping_costs(profile, &weights, true, extremes.max, tuning);
        let lower = self.clipping_costs(profile, &weights, false, -extremes.min, tuning);
        let mut best = extremes;
        let mut least_cost = f64::INFINITY;
        for &(max, upper_cost) in &upper {
            for &(min, lower_cost) in &lower {
                let cost = upper_cost + lower_cost + rounded * ((max + min) / STEPS).powi(2) / 12.0;
                if cost < least_cost {
                    least_cost = cost;
                    best = Range { min: -min as f32, max: max as f32 };
                }
            }
        }
        best
    }

    /// The magnitudes at which one side of a range could end, with the error of clipping there. The
    /// extreme comes first, so that it wins a tie.
    fn clipping_costs(
        self,
        profile: &Profile,
        weights: &[f64],
        is_upper: bool,
        extreme: f32,
        tuning: &Tuning,
    ) -> Vec<(f64, f64)> {
        if extreme <= 0.0 {
            return vec![(0.0, 0.0)];
        }
        let tail = Tail::of(profile, weights, is_upper, extreme);
        let unseen = tail.beyond(TAIL_VALUES * self.redundancy);
        let unseen_weight = tuning.unseen_weight * self.room * self.redundancy;
        // Where a block's extreme is clipped, some of its neighbours are too.
        let weight = tuning.clip_weight * (profile.rows / profile.blocks).cbrt();
        let unit = f64::from(extreme) / 100.0;
        let cost = |end: usize| {
            weight * unit * unit * (tail.error(end) + unseen_weight * unseen.error(end))
        };
        let least = if self.clips { LEAST_PERCENT } else { 100 };
        let most = 100.0 + 100.0 * tuning.most_room * self.distinct.powf(-tuning.room_decay);
        let ends = (least..=100).rev().chain((102..=most as usize).step_by(2));
        ends.map(|end| (end as f64 * unit, cost(end))).collect()
    }
}

/// The extremes of blocks on one side of zero, by hundredths of the greatest.
struct Tail {
    counts: [f64; 101],
    /// The counts, weighed by their channels' sensitivity.
    mass: [f64; 101],
}

/// The next record: beyond the extreme by an exponential amount, as the largest values seen are
/// beyond each other. Values that crowd against a limit so get no room.
struct Unseen {
    /// The mean excess, in hundredths of the extreme.
    scale: f64,
    weight: f64,
}

impl Tail {
    fn of(profile: &Profile, weights: &[f64], is_upper: bool, extreme: f32) -> Self {
        let mut tail = Self { counts: [0.0; 101], mass: [0.0; 101] };
        for (channel, weight) in weights.iter().enumerate() {
            for (magnitude, count) in profile.tail(channel, is_upper) {
                let at = (100.0 * magnitude / extreme).round().min(100.0) as usize;
                tail.counts[at] += f64::from(count);
                tail.mass[at] += weight * f64::from(count);
            }
        }
        tail
    }

    /// The squared error of clipping at `end`.
    fn error(&self, end: usize) -> f64 {
        (end..=100).map(|at| self.mass[at] * ((at - end) as f64).powi(2)).sum()
    }

    /// Extrapolates from the `largest` values.
    fn beyond(&self, largest: f64) -> Unseen {
        let mut count = 0.0;
        let mut mass = 0.0;
        let mut excess = 0.0;
        for at in (1..=100).rev() {
            count += self.counts[at];
            mass += self.mass[at];
            if count > largest {
                break;
            }
            excess += count;
        }
        Unseen { scale: excess / count.clamp(1.0, largest), weight: mass / count.max(1.0) }
    }
}

impl Unseen {
    /// The expected squared error of clipping at `end`.
    fn error(&self, end: usize) -> f64 {
        let short = 100.0 - end as f64;
        let mean_square = if short >= 0.0 {
            (short + self.scale).powi(2) + self.scale.powi(2)
        } else {
            2.0 * self.scale.powi(2) * (short / self.scale).exp()
        };
        self.weight * mean_square
    }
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
        RangeRule { method, ..RangeRule::TRUSTING }
            .range(profile, &[], Range::ALL, &Tuning::default())
            .max
    }

    #[test]
    fn only_an_outlier_among_many_samples_is_clipped() {
        let with_outlier = |rows: usize| {
            Profile::of_samples((0..rows).map(|row| if row == 0 { 4.0 } else { 1.0 }))
        };
        assert!(end(&with_outlier(30), None) >= 4.0);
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
        let domain = Range { min: 0.0, max: 2.0 };
        assert!(
            RangeRule::TRUSTING.range(&profile(30), &[], domain, &Tuning::default()).max <= 2.0
        );
    }

    #[test]
    fn a_long_tail_gets_room_and_a_limit_gets_none() {
        let rule = RangeRule { distinct: 5.0, ..RangeRule::TRUSTING };
        let end = |profile: &Profile| rule.range(profile, &[], Range::ALL, &Tuning::default()).max;
        let tailed = profile(30);
        assert!(end(&tailed) > 1.2 * tailed.range().max);
        let saturated = Profile::of_samples((0..90).map(|row| (row as f32 / 60.0).min(1.0)));
        assert_eq!(end(&saturated), 1.0);
    }
}
