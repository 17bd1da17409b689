//! The distribution of a whole tensor, for named range methods and for pictures.

use serde::{Deserialize, Serialize};

use super::bins::Bins;
use crate::model::numeric::Range;
use crate::model::numeric::masks::is_fill;

/// The elements that are counted of one tensor of one sample.
const SUBSAMPLE: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    positive: Bins<512, 5>,
    negative: Bins<512, 5>,
}

impl Histogram {
    /// Counts an even spread of the values. Zeros are left out, as every range holds them exactly.
    pub fn add(&mut self, values: &[f32], channels: usize) {
        // A stride that shares no factor with the channels visits all of them.
        let coprime = |stride: &usize| (2..=*stride).all(|d| stride % d + channels % d > 0);
        let stride = (values.len().div_ceil(SUBSAMPLE).max(1)..).take(64).find(coprime);
        for &x in values.iter().step_by(stride.unwrap_or(1)).filter(|&&x| !is_fill(x)) {
            if x < 0.0 { &mut self.negative } else { &mut self.positive }.add(x.abs());
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.positive.merge(&other.positive);
        self.negative.merge(&other.negative);
    }

    /// The counts in `len` equal bins over `range`. What lies outside goes to the ends.
    pub fn linear(&self, range: Range, len: usize) -> Vec<f64> {
        let mut counts = vec![0.0; len];
        let place = |x: f32| f64::from((x - range.min) / range.width()) * len as f64;
        let negative = self.negative.iter().map(|(low, high, count)| (-high, -low, count));
        for (low, high, count) in self.positive.iter().chain(negative) {
            let low = place(range.clamp(low));
            let high = place(range.clamp(high));
            let first = (low as usize).min(len - 1);
            let last = (high as usize).min(len - 1);
            for (bin, total) in counts.iter_mut().enumerate().take(last + 1).skip(first) {
                let overlap = high.min(bin as f64 + 1.0) - low.max(bin as f64);
                let share = if first == last { 1.0 } else { overlap / (high - low) };
                *total += share * f64::from(count);
            }
        }
        counts
    }
}
