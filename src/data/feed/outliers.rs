//! Finds samples that were scaled unlike the rest. One of them can stretch every range in a model.

use rayon::prelude::*;

use crate::data::Samples;
use crate::runtime::kernels::lanes;

/// Samples of one kind may span far more than this, but they leave no gap so wide.
const GAP: f32 = 20.0;

pub struct Misscaled {
    pub notice: String,
    /// The odd samples, if they are larger than the rest. Smaller ones stretch nothing.
    pub large: Vec<usize>,
}

/// The odd ones among the samples at `indices`. A sample that cannot be read is left to the job,
/// which fails on it.
pub fn misscaled(samples: &dyn Samples, indices: Vec<usize>) -> Option<Misscaled> {
    let measure = |index| Some((peak(&samples.read(index).ok()?.to_f32().ok()?)?, index));
    let mut peaks: Vec<_> = indices.into_par_iter().filter_map(measure).collect();
    peaks.sort_by(|a, b| a.0.total_cmp(&b.0));
    let split = 1 + peaks.windows(2).rposition(|pair| pair[1].0 >= GAP * pair[0].0)?;
    let (small, large) = peaks.split_at(split);
    let (odd, usual) = if large.len() <= small.len() { (large, small) } else { (small, large) };
    let &(peak, index) = odd.iter().min_by_key(|(_, index)| index)?;
    let others = match odd.len() - 1 {
        0 => String::new(),
        more => format!(", as are {more} more"),
    };
    let notice = format!(
        "{} is scaled unlike the rest{others}: it reaches {peak}, and a typical sample {}",
        samples.describe(index),
        usual[usual.len() / 2].0
    );
    let large = odd.iter().filter(|_| large.len() <= small.len()).map(|odd| odd.1).collect();
    Some(Misscaled { notice, large })
}

/// The largest magnitude. None for silence, and for masks that hold infinities.
fn peak(values: &[f32]) -> Option<f32> {
    Some(lanes::peak(values)).filter(|peak| peak.is_normal())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tensor::Tensor;

    fn notice(peaks: &[f32]) -> Option<String> {
        let samples = peaks.iter().map(|&peak| Tensor::new(&[2], &[0.0, peak]).unwrap());
        misscaled(&samples.collect::<Vec<_>>(), (0..peaks.len()).collect())
            .map(|found| found.notice)
    }

    #[test]
    fn the_minority_beyond_a_gap_is_named() {
        assert!(notice(&[1.0, -255.0, 0.9]).unwrap().starts_with("sample 1 "));
        assert!(notice(&[255.0, 250.0, 1.0]).unwrap().starts_with("sample 2 "));
        assert_eq!(notice(&[0.0, 0.01, 0.1, 1.0, 10.0]), None);
    }
}
