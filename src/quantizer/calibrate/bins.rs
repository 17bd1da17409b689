//! Counts of magnitudes on a logarithmic scale, over a window that ends at the largest one seen.
//!
//! The bins are the leading bits of a float. They do not depend on the data, so counts merge
//! exactly and in any order.

use serde::{Deserialize, Serialize};

/// `LEN` bins, of which each octave has `2^PRECISION`. The last one takes all that is smaller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<u32>", into = "Vec<u32>")]
pub struct Bins<const LEN: usize, const PRECISION: u32> {
    top: u32,
    /// From the top down.
    counts: [u32; LEN],
}

impl<const LEN: usize, const PRECISION: u32> Default for Bins<LEN, PRECISION> {
    fn default() -> Self {
        Self { top: 0, counts: [0; LEN] }
    }
}

impl<const LEN: usize, const PRECISION: u32> Bins<LEN, PRECISION> {
    const SHIFT: u32 = f32::MANTISSA_DIGITS - 1 - PRECISION;

    /// Counts a magnitude, unless it is zero or less.
    #[inline]
    pub fn add(&mut self, magnitude: f32) {
        if magnitude > 0.0 {
            self.add_to(magnitude.to_bits() >> Self::SHIFT, 1);
        }
    }

    #[inline]
    fn add_to(&mut self, bin: u32, count: u32) {
        if bin > self.top {
            self.raise(bin);
        }
        let slot = &mut self.counts[((self.top - bin) as usize).min(LEN - 1)];
        *slot = slot.saturating_add(count);
    }

    #[cold]
    fn raise(&mut self, top: u32) {
        let old = std::mem::replace(self, Self { top, ..Self::default() });
        self.merge(&old);
    }

    pub fn merge(&mut self, other: &Self) {
        other.occupied().for_each(|(bin, count)| self.add_to(bin, count));
    }

    fn occupied(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..=self.top).rev().zip(self.counts).filter(|&(_, count)| count > 0)
    }

    /// The lower edge, upper edge and count of each occupied bin, from the top down.
    pub fn iter(&self) -> impl Iterator<Item = (f32, f32, u32)> {
        let edge = |bin: u32| f32::from_bits(bin << Self::SHIFT);
        self.occupied().map(move |(bin, count)| match (self.top - bin) as usize == LEN - 1 {
            true => (0.0, edge(bin + 1), count),
            false => (edge(bin), edge(bin + 1), count),
        })
    }
}

/// The top bin, then the counts without their trailing zeros.
impl<const LEN: usize, const PRECISION: u32> From<Bins<LEN, PRECISION>> for Vec<u32> {
    fn from(bins: Bins<LEN, PRECISION>) -> Self {
        let used = bins.counts.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        [&[bins.top], &bins.counts[..used]].concat()
    }
}

impl<const LEN: usize, const PRECISION: u32> TryFrom<Vec<u32>> for Bins<LEN, PRECISION> {
    type Error = &'static str;

    fn try_from(stored: Vec<u32>) -> Result<Self, Self::Error> {
        match stored.split_first() {
            Some((&top, counts))
                if counts.len() <= LEN && top < f32::MAX.to_bits() >> Self::SHIFT =>
            {
                let mut bins = Self { top, ..Self::default() };
                bins.counts[..counts.len()].copy_from_slice(counts);
                Ok(bins)
            }
            _ => Err("a histogram is out of bounds"),
        }
    }
}

#[test]
fn shards_merge_to_the_counts_of_the_whole() {
    let mut rng = fastrand::Rng::with_seed(2);
    let values = Vec::from_iter((0..500).map(|_| (rng.f32() * 9.0).exp()));
    let count = |values: &[f32]| {
        let mut bins = Bins::<32, 3>::default();
        values.iter().for_each(|&x| bins.add(x));
        bins
    };
    let mut merged = Bins::default();
    values.chunks(7).rev().for_each(|shard| merged.merge(&count(shard)));
    assert_eq!(merged, count(&values));
    assert_eq!(merged.iter().map(|bin| bin.2).sum::<u32>(), 500);
}
