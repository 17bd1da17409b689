//! Scores an output's channels apart, as large ones can hide the loss of small ones.

use super::metrics::Deviation;
use super::scores::{ChannelScore, Channels, SmallChannels};

const WORST_LISTED: usize = 5;
/// Channels this many times smaller than all the others are taken to be in another unit.
const UNIT_GAP: f32 = 10.0;
/// Small channels that are rarer than one in this many are just nearly dead features.
const RAREST_UNIT: usize = 32;

#[derive(Default)]
pub struct ByChannel {
    axis: usize,
    deviations: Vec<Deviation>,
    ragged: bool,
}

impl ByChannel {
    /// Channels are on the last axis, or on the second if that is the shortest, as in NCHW.
    pub fn measure(shape: &[usize], reference: &[f32], candidate: &[f32]) -> Self {
        let axis = match shape {
            _ if reference.is_empty() => return Self::default(),
            [] => return Self::default(),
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
        Self { axis, deviations, ragged: false }
    }

    pub fn add(&mut self, sample: Self) {
        if self.deviations.is_empty() {
            *self = sample;
        } else if !sample.deviations.is_empty() {
            self.ragged |=
                (self.axis, self.deviations.len()) != (sample.axis, sample.deviations.len());
            self.deviations.iter_mut().zip(sample.deviations).for_each(|(all, one)| *all += one);
        }
    }

    pub fn finish(&self) -> Option<Channels> {
        if self.ragged || self.deviations.len() < 2 {
            return None;
        }
        let mut live: Vec<_> =
            self.deviations.iter().copied().enumerate().filter(|(_, d)| d.signal > 0.0).collect();
        live.sort_by(|(_, a), (_, b)| b.peak.total_cmp(&a.peak));
        let small = small_channels(&live);
        live.sort_by(|(_, a), (_, b)| a.sqnr_db().total_cmp(&b.sqnr_db()));
        let score = |&(index, d): &(usize, Deviation)| ChannelScore { index, sqnr_db: d.sqnr_db() };
        let worst = live.iter().take(WORST_LISTED).map(score).collect();
        Some(Channels { axis: self.axis, count: self.deviations.len(), worst, small })
    }
}

/// The channels below the first wide gap in magnitude, given all from the largest down. An output
/// within ±1 has one unit: its small channels are rare classes.
fn small_channels(by_peak: &[(usize, Deviation)]) -> Option<SmallChannels> {
    let gap = by_peak.windows(2).position(|pair| pair[0].1.peak >= UNIT_GAP * pair[1].1.peak)?;
    let small = &by_peak[gap + 1..];
    (by_peak[0].1.peak > 1.0 && small.len() * RAREST_UNIT >= by_peak.len()).then(|| {
        let mut total = Deviation::default();
        small.iter().for_each(|&(_, deviation)| total += deviation);
        let mut indices: Vec<_> = small.iter().map(|&(index, _)| index).collect();
        indices.sort_unstable();
        SmallChannels { indices, sqnr_db: total.sqnr_db() }
    })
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
