//! What all samples showed of one value, channel by channel.

use serde::{Deserialize, Serialize};

use super::bins::Bins;
use super::histogram::Histogram;
use super::scan::{Scan, SoftmaxBounds};
use crate::model::numeric::Range;

/// The extremes of blocks of rows, over four octaves.
type Tail = Bins<32, 3>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The elements seen of each channel. Zero if only a range is known.
    pub rows: f64,
    /// The blocks that those rows came in.
    pub blocks: f64,
    /// Whether infinities, or fill values as large, were left out.
    pub unbounded: bool,
    #[serde(rename = "contest")]
    pub softmax_bounds: Option<SoftmaxBounds>,
    channels: Vec<Channel>,
    /// For each channel, its upper and its lower tail.
    tails: std::sync::Arc<Vec<[Tail; 2]>>,
    pub histogram: Option<Box<Histogram>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub min: f32,
    pub max: f32,
    sum: f64,
    squares: f64,
    nonzero: f64,
    /// What the channel was multiplied by since its tails were counted.
    #[serde(skip, default = "unit")]
    gain: f32,
}

fn unit() -> f32 {
    1.0
}

/// A channel's figures for each element.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    pub mean: f32,
    pub mean_square: f32,
    /// The share of elements that are not exactly zero.
    pub nonzero: f32,
    pub peak: f32,
}

impl Moments {
    /// What is assumed where nothing was seen.
    pub const UNKNOWN: Self = Self { mean: 0.0, mean_square: 1.0, nonzero: 1.0, peak: 1.0 };

    pub fn variance(self) -> f32 {
        (self.mean_square - self.mean * self.mean).max(0.0)
    }
}

impl Channel {
    const EMPTY: Self =
        Self { min: f32::MAX, max: f32::MIN, sum: 0.0, squares: 0.0, nonzero: 0.0, gain: 1.0 };

    fn merged(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
            nonzero: self.nonzero + other.nonzero,
            gain: self.gain,
        }
    }
}

impl Profile {
    pub fn of_range(Range { min, max }: Range) -> Self {
        let mut profile = Self::default();
        profile.fit(1);
        profile.channels[0] = Channel { min, max, ..Channel::EMPTY };
        profile
    }

    /// Makes room for `channels`. A last axis that changes its length is not one of channels.
    fn fit(&mut self, channels: usize) {
        if self.channels.is_empty() {
            self.channels = vec![Channel::EMPTY; channels];
            self.tails = vec![<[Tail; 2]>::default(); channels].into();
        } else if self.channels.len() != channels && self.channels.len() > 1 {
            let whole = std::mem::take(self);
            self.fit(1);
            self.merge(&whole);
        }
    }

    pub fn add(&mut self, scan: &Scan) {
        self.fit(scan.channels);
        let totals = &scan.totals;
        let len = self.channels.len();
        self.rows += (scan.rows * scan.channels / len) as f64;
        self.blocks += (scan.maxima.len() / len) as f64;
        self.unbounded |= scan.unbounded;
        SoftmaxBounds::merge(&mut self.softmax_bounds, scan.softmax_bounds);
        for (at, channel) in (0..scan.channels).zip((0..len).cycle()) {
            self.channels[channel] = self.channels[channel].merged(Channel {
                min: totals.min[at],
                max: totals.max[at],
                sum: totals.sum[at].into(),
                squares: totals.squares[at].into(),
                nonzero: totals.nonzero[at].into(),
                gain: 1.0,
            });
        }
        let tails = std::sync::Arc::make_mut(&mut self.tails);
        for (maxima, minima) in scan.maxima.chunks(len).zip(scan.minima.chunks(len)) {
            for ([upper, lower], (&max, &min)) in tails.iter_mut().zip(maxima.iter().zip(minima)) {
                upper.add(max);
                lower.add(-min);
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.fit(other.channels.len());
        let len = self.channels.len();
        let copies = (other.channels.len() / len) as f64;
        self.rows += other.rows * copies;
        self.blocks += other.blocks * copies;
        self.unbounded |= other.unbounded;
        SoftmaxBounds::merge(&mut self.softmax_bounds, other.softmax_bounds);
        let tails = std::sync::Arc::make_mut(&mut self.tails);
        for (at, channel) in (0..other.channels.len()).zip((0..len).cycle()) {
            self.channels[channel] = self.channels[channel].merged(other.channels[at]);
            tails[channel].iter_mut().zip(&other.tails[at]).for_each(|(a, b)| a.merge(b));
        }
        if let Some(histogram) = &other.histogram {
            self.histogram.get_or_insert_default().merge(histogram);
        }
    }

    /// Whether a stored profile could have come from samples.
    pub fn is_sound(&self) -> bool {
        let channel = |c: &Channel| {
            (-1e30..=c.max).contains(&c.min)
                && c.max <= 1e30
                && [c.sum.abs(), c.squares, c.nonzero].iter().all(|x| (0.0..1e60).contains(x))
        };
        !self.channels.is_empty()
            && self.channels.len() == self.tails.len()
            && self.channels.iter().all(channel)
            && [self.rows, self.blocks].iter().all(|&n| n == 0.0 || (1.0..1e30).contains(&n))
    }

    pub fn channels(&self) -> &[Channel] {
        &self.channels
    }

    /// The extremes, with zero.
    pub fn range(&self) -> Range {
        Range::of(self.channels.iter().flat_map(|channel| [channel.min, channel.max]))
    }

    /// The moments of `len` consecutive elements, which may be several rows or a part of one.
    pub fn moments(&self, len: usize) -> Vec<Moments> {
        let of = |channel: &Channel, count: f64| {
            let peak = channel.max.max(-channel.min);
            match count > 0.0 {
                true => Moments {
                    mean: (channel.sum / count) as f32,
                    mean_square: (channel.squares / count) as f32,
                    nonzero: (channel.nonzero / count) as f32,
                    peak,
                },
                false => Moments { peak, mean_square: peak * peak / 16.0, ..Moments::UNKNOWN },
            }
        };
        if len.is_multiple_of(self.channels.len()) {
            return self.channels.iter().map(|c| of(c, self.rows)).cycle().take(len).collect();
        }
        let whole = self.channels.iter().copied().fold(Channel::EMPTY, Channel::merged);
        vec![of(&whole, self.rows * self.channels.len() as f64); len]
    }

    /// The magnitude and count of the block extremes of a channel, above zero or below it.
    pub fn tail(&self, channel: usize, upper: bool) -> impl Iterator<Item = (f32, u32)> {
        let Channel { min, max, gain, .. } = self.channels[channel];
        let peak = if upper { max } else { -min };
        let bins = self.tails[channel][usize::from(!upper)].iter();
        bins.map(move |(low, high, count)| match high * gain > peak {
            true => (peak, count),
            false => ((low + high) / 2.0 * gain, count),
        })
    }

    /// Follows a value whose channels were multiplied by these positive factors.
    pub fn scale(&mut self, factors: &[f32]) {
        if factors.len() != self.channels.len() {
            // Only bounds are left of what was known.
            let Range { min, max } = self.range();
            let most = Range::of(factors.to_vec()).max;
            *self = Self::of_range(Range { min: min * most, max: max * most });
            return;
        }
        self.histogram = None;
        self.softmax_bounds = None;
        for (channel, &factor) in self.channels.iter_mut().zip(factors) {
            channel.min *= factor;
            channel.max *= factor;
            channel.sum *= f64::from(factor);
            channel.squares *= f64::from(factor).powi(2);
            channel.gain *= factor;
        }
    }

    /// What a channel was multiplied by since it was calibrated.
    pub fn gain(&self, channel: usize) -> f32 {
        self.channels[channel % self.channels.len()].gain
    }
}

#[cfg(test)]
impl Profile {
    /// The profile of a value that is a single number in each sample.
    pub fn of_samples(samples: impl Iterator<Item = f32>) -> Self {
        let mut profile = Self::default();
        for sample in samples {
            let mut scan = Scan::default();
            scan.add(&[1], &[sample]);
            profile.add(&scan);
            profile.histogram.get_or_insert_default().add(&[sample], 1);
        }
        profile
    }
}
