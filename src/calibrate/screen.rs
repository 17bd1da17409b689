//! Finds samples that are scaled unlike the rest, such as one image in 0..255 among -1..1.
//!
//! A single one would otherwise set every range of the model.

use rayon::prelude::*;

use super::spread;
use crate::error::Result;
use crate::feed::Feed;
use crate::kernels::lanes::{fold, larger};
use crate::kernels::simd::vectorized;
use crate::tensor::Tensor;

/// The samples that tell what is usual.
const PROBES: usize = 24;
const TOO_LARGE: f32 = 16.0;
const TOO_SMALL: f32 = 100.0;

/// For each input, the least and the greatest peak that is usual.
#[derive(Clone, Default)]
pub struct Screen(Vec<(f32, f32)>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Oddity {
    /// Its peak is this many times the usual one. It is left out.
    Large(f32),
    /// The usual peak is this many times its own. It does no harm.
    Small(f32),
}

impl Screen {
    pub fn new(feed: &Feed) -> Result<Self> {
        let picks = spread(feed.len(), PROBES);
        if picks.len() < 4 {
            return Ok(Self::default());
        }
        let peaks = picks.par_iter().map(|&index| Ok(feed.sample(index)?.iter().map(peak).collect()));
        let peaks: Vec<Result<Vec<f32>>> = peaks.collect();
        let peaks: Vec<Vec<f32>> = peaks.into_iter().collect::<Result<_>>()?;
        let odd = (picks.len() / 8).clamp(1, 2);
        let usual = |input: usize| {
            let mut sorted = Vec::from_iter(peaks.iter().map(|sample| sample[input]));
            sorted.sort_by(f32::total_cmp);
            (sorted[odd], sorted[sorted.len() - 1 - odd])
        };
        Ok(Self((0..peaks[0].len()).map(usual).collect()))
    }

    pub fn judge(&self, inputs: &[Tensor]) -> Option<Oddity> {
        let peaks = Vec::from_iter(self.0.iter().zip(inputs).map(|(&usual, x)| (usual, peak(x))));
        let large = peaks.iter().find(|((_, most), peak)| *most > 0.0 && *peak > TOO_LARGE * most);
        let small = peaks.iter().find(|((least, _), peak)| *peak > 0.0 && peak * TOO_SMALL < *least);
        large
            .map(|((_, most), peak)| Oddity::Large(peak / most))
            .or(small.map(|((least, _), peak)| Oddity::Small(least / peak)))
    }
}

/// The largest magnitude of a float tensor, apart from masks; zero for other types.
fn peak(tensor: &Tensor) -> f32 {
    let values: &[f32] = tensor.values().unwrap_or_default();
    vectorized(
        #[inline(always)]
        || fold(values, 0.0, |x| if x > -1e9 { x.abs() } else { 0.0 }, larger),
    )
}
