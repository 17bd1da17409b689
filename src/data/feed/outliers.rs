//! Finds samples that are scaled unlike the rest. One of them can stretch every range in a model.

use rayon::prelude::*;

use crate::data::Samples;
use crate::model::numeric::masks::is_fill;
use crate::runtime::kernels::lanes;

/// Samples of one kind may span far more than this, but they leave no gap so wide.
const GAP: f32 = 20.0;

pub struct Outliers {
    pub finding: String,
    /// The odd samples, if they are larger than the rest. Smaller ones stretch nothing.
    pub loud: Vec<usize>,
    /// Whether those are pictures in 0..255 among normalized ones, and so no real inputs.
    pub are_raw_pixels: bool,
}

#[derive(Clone, Copy)]
struct Peak {
    index: usize,
    magnitude: f32,
}

/// The odd ones among the samples at `indices`. A sample that cannot be read is left to the job,
/// which fails on it.
pub fn find(samples: &dyn Samples, indices: &[usize]) -> Option<Outliers> {
    let mut peaks: Vec<_> = indices.par_iter().filter_map(|&index| peak(samples, index)).collect();
    peaks.sort_by(|a, b| a.magnitude.total_cmp(&b.magnitude));
    let is_gap = |pair: &[Peak]| pair[1].magnitude >= GAP * pair[0].magnitude;
    let (small, large) = peaks.split_at(1 + peaks.windows(2).rposition(is_gap)?);
    let are_loud = large.len() <= small.len();
    let odd = if are_loud { large } else { small };
    let usual = if are_loud { small } else { large };
    let first = odd.iter().min_by_key(|peak| peak.index)?;
    let others = match odd.len() - 1 {
        0 => String::new(),
        more => format!(", as are {more} more"),
    };
    let finding = format!(
        "{} is scaled unlike the rest{others}: it reaches {}, and a typical sample {}",
        samples.describe(first.index),
        first.magnitude,
        usual[usual.len() / 2].magnitude
    );
    let loud = if are_loud { large.iter().map(|peak| peak.index).collect() } else { Vec::new() };
    let are_raw_pixels = are_loud && large.iter().all(|&peak| is_raw_picture(samples, peak));
    Some(Outliers { finding, loud, are_raw_pixels })
}

/// None for silence, and for masks that hold infinities.
fn peak(samples: &dyn Samples, index: usize) -> Option<Peak> {
    let magnitude = lanes::peak(&samples.read(index).ok()?.to_f32().ok()?);
    (magnitude.is_normal() && !is_fill(magnitude)).then_some(Peak { index, magnitude })
}

fn is_raw_picture(samples: &dyn Samples, peak: Peak) -> bool {
    let Ok(sample) = samples.read(peak.index) else { return false };
    let is_positive = sample.to_f32().is_ok_and(|values| values.iter().all(|&x| x >= 0.0));
    sample.shape().len() == 4 && is_positive && (128.0..=255.0).contains(&peak.magnitude)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tensor::Tensor;

    fn notice(peaks: &[f32]) -> Option<String> {
        let samples = peaks.iter().map(|&peak| Tensor::new(&[2], &[0.0, peak]).unwrap());
        find(&samples.collect::<Vec<_>>(), &Vec::from_iter(0..peaks.len()))
            .map(|found| found.finding)
    }

    #[test]
    fn the_minority_beyond_a_gap_is_named() {
        assert!(notice(&[1.0, -255.0, 0.9]).unwrap().starts_with("sample 1 "));
        assert!(notice(&[255.0, 250.0, 1.0]).unwrap().starts_with("sample 2 "));
        assert_eq!(notice(&[0.0, 0.01, 0.1, 1.0, 10.0]), None);
    }
}
