//! Scores an output's channels apart, as large ones can hide the loss of small ones.

use super::metrics::Deviation;
use super::scores::{ChannelScore, Channels, SmallChannels};
use super::slice::Slice;

const WORST_LISTED: usize = 5;
/// Channels this many times smaller than all the others are taken to be in another unit.
const UNIT_GAP: f32 = 10.0;
/// Small channels that are rarer than one in this many are just nearly dead features.
const RAREST_UNIT: usize = 32;

#[derive(Clone, Default)]
pub struct ByChannel {
    axis: usize,
    /// The elements from one channel to the next.
    stride: usize,
    deviations: Vec<Deviation>,
    ragged: bool,
}

impl ByChannel {
    /// Channels are on the last axis, or on the second if that is the shortest, as in NCHW.
    pub fn measure(shape: &[usize], reference: &[f32], candidate: &[f32]) -> Self {
        if reference.is_empty() || shape.is_empty() {
            return Self::default();
        }
        let axis = match shape {
            [_, second @ (2..), rest @ ..] if rest.iter().all(|axis| axis > second) => 1,
            _ => shape.len() - 1,
        };
        let run: usize = shape[axis + 1..].iter().product();
        let mut deviations = vec![Deviation::default(); shape[axis]];
        let period = run * shape[axis];
        for (wants, gots) in reference.chunks(period).zip(candidate.chunks(period)) {
            if run == 1 {
                let pairs = deviations.iter_mut().zip(wants.iter().zip(gots));
                pairs.for_each(|(channel, (&want, &got))| channel.push(want, got));
            } else {
                let runs = deviations.iter_mut().zip(wants.chunks(run).zip(gots.chunks(run)));
                runs.for_each(|(channel, (want, got))| *channel += Deviation::between(want, got));
            }
        }
        Self { axis, stride: run, deviations, ragged: false }
    }

    pub fn add(&mut self, sample: &Self) {
        if self.deviations.is_empty() {
            self.clone_from(sample);
        } else if !sample.deviations.is_empty() {
            self.ragged |=
                (self.axis, self.deviations.len()) != (sample.axis, sample.deviations.len());
            self.deviations.iter_mut().zip(&sample.deviations).for_each(|(all, &one)| *all += one);
        }
    }

    pub fn within(&self, indices: &[usize]) -> Deviation {
        indices.iter().filter_map(|&index| self.deviations.get(index)).copied().sum()
    }

    pub fn slice(&self, indices: &[usize]) -> Slice {
        Slice::new(self.deviations.len(), self.stride, indices.iter().copied())
    }

    /// The channels that have any signal. None if there are not several, alike in every sample.
    fn live(&self) -> Option<Vec<usize>> {
        let all = 0..self.deviations.len();
        (!self.ragged && all.len() > 1)
            .then(|| all.filter(|&index| self.deviations[index].signal > 0.0).collect())
    }

    /// The channels below the first wide gap in magnitude. An output within ±1 has one unit: its
    /// small channels are rare classes.
    pub fn small(&self) -> Option<SmallChannels> {
        let peak = |index: usize| self.deviations[index].peak;
        let mut by_peak = self.live()?;
        by_peak.sort_by(|&a, &b| peak(b).total_cmp(&peak(a)));
        let gap = by_peak.windows(2).position(|pair| peak(pair[0]) >= UNIT_GAP * peak(pair[1]))?;
        let mut indices = by_peak[gap + 1..].to_vec();
        indices.sort_unstable();
        let is_unit = peak(by_peak[0]) > 1.0 && indices.len() * RAREST_UNIT >= by_peak.len();
        is_unit.then(|| SmallChannels { sqnr_db: self.within(&indices).sqnr_db(), indices })
    }

    pub fn finish(&self) -> Option<Channels> {
        let score =
            |index: usize| ChannelScore { index, sqnr_db: self.deviations[index].sqnr_db() };
        let mut worst = Vec::from_iter(self.live()?.into_iter().map(score));
        worst.sort_by(|a, b| a.sqnr_db.total_cmp(&b.sqnr_db));
        worst.truncate(WORST_LISTED);
        Some(Channels { axis: self.axis, count: self.deviations.len(), worst, small: self.small() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_scores_show_beside_boxes_on_either_axis() {
        let lose = |values: &[f32]| values.iter().map(|x| x.floor()).collect::<Vec<_>>();
        let last = [300.0, 0.5, 200.0, 0.25, 100.0, 0.75];
        let first = [300.0, 200.0, 100.0, 0.5, 0.25, 0.75];
        for (shape, values) in [([1, 3, 2], last), ([1, 2, 3], first)] {
            let channels = ByChannel::measure(&shape, &values, &lose(&values)).finish().unwrap();
            let small = channels.small.unwrap();
            assert_eq!((small.indices, small.sqnr_db), (vec![1], 0.0));
        }
    }

    #[test]
    fn rare_classes_are_not_another_unit() {
        let channels = ByChannel::measure(&[1, 2], &[0.999, 0.001], &[1.0, 0.0]).finish().unwrap();
        assert!(channels.small.is_none());
        assert_eq!(channels.worst[0].index, 1);
    }
}
