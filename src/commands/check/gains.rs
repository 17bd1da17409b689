//! Recognises a tensor whose channels a quantizer has rescaled.
//!
//! Equalizing and smoothing multiply each channel by a factor that later weights undo. Such a
//! tensor differs widely from the reference's, and yet is not wrong.

/// Gains must explain all but this share of the difference, which they never do for rounding.
const MOST_UNEXPLAINED: f64 = 1.0 / 8.0;

/// A least-squares fit of one gain for each position on the last axis.
#[derive(Clone, Default)]
pub struct GainFit {
    channels: Vec<Products>,
    rows: usize,
}

#[derive(Clone, Copy, Default)]
struct Products {
    reference: f64,
    mixed: f64,
    candidate: f64,
}

impl Products {
    /// A channel that is lost or reversed is an error, whatever happened to the others.
    fn gain(&self) -> f64 {
        if self.mixed > 0.0 { self.mixed / self.reference } else { 1.0 }
    }

    fn noise(&self, gain: f64) -> f64 {
        self.candidate - 2.0 * gain * self.mixed + gain * gain * self.reference
    }
}

impl GainFit {
    pub fn add(&mut self, width: usize, reference: &[f32], candidate: &[f32]) {
        if self.channels.is_empty() {
            self.channels.resize(width, Products::default());
        }
        if width == 0 || width != self.channels.len() {
            return;
        }
        for (wants, gots) in reference.chunks(width).zip(candidate.chunks(width)) {
            for (sums, (&want, &got)) in self.channels.iter_mut().zip(wants.iter().zip(gots)) {
                let want = f64::from(want);
                let got = f64::from(got);
                sums.reference += want * want;
                sums.mixed += want * got;
                sums.candidate += got * got;
            }
            self.rows += 1;
        }
    }

    /// Whether there are too few rows to judge by: gains fit any single row.
    pub fn is_undecided(&self) -> bool {
        self.rows < 2
    }

    /// The factors from the reference's channels to the candidate's, if those were rescaled.
    pub fn gains(&self) -> Option<Vec<f32>> {
        let plain: f64 = self.channels.iter().map(|sums| sums.noise(1.0)).sum();
        let fitted: f64 = self.channels.iter().map(|sums| sums.noise(sums.gain())).sum();
        let freedom = 1.0 - 1.0 / self.rows as f64;
        (!self.is_undecided() && fitted.abs() < MOST_UNEXPLAINED * freedom * plain)
            .then(|| self.channels.iter().map(|sums| sums.gain() as f32).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gains(candidate: [f32; 6]) -> Option<Vec<f32>> {
        let mut fit = GainFit::default();
        fit.add(2, &[1.0, 2.0, -3.0, 4.0, 5.0, -6.0], &candidate);
        fit.gains()
    }

    #[test]
    fn rescaled_channels_are_recognised() {
        assert_eq!(gains([4.0, 1.0, -12.0, 2.0, 20.0, -3.0]), Some(vec![4.0, 0.5]));
    }

    #[test]
    fn noise_and_lost_channels_are_not_explained_away() {
        assert_eq!(gains([1.0, 2.0, -3.0, 4.0, 5.0, -6.0]), None);
        assert_eq!(gains([1.2, 1.9, -2.9, 4.2, 5.0, -5.9]), None);
        assert_eq!(gains([1.0, 0.0, -3.0, 0.0, 5.0, 0.0]), None);
    }
}
