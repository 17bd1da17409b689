//! Accuracy against labels, and whether those are the reference's classes at all.

use std::ops::AddAssign;

use super::bounds;
use super::scores::Accuracy;

/// The share of the way from chance to perfection that the reference must get, for labels to fit.
const LEAST_SKILL: f64 = 0.1;

/// Counts of labelled samples, for one output.
#[derive(Clone, Copy, Debug, Default)]
pub struct LabelTally {
    samples: usize,
    classes: usize,
    /// Those whose label is none of the classes.
    strangers: usize,
    reference_right: usize,
    candidate_right: usize,
    /// Those that only the reference gets right.
    lost: usize,
    /// Those whose label is one above, and one below, the reference's choice.
    above: usize,
    below: usize,
}

/// The labelled samples that it takes to show a drop of at most `points`, if none is lost.
pub fn samples_to_show_drop(points: f64) -> usize {
    bounds::trials_to_show(points / 100.0)
}

/// Those of some named outputs that the labels fit, or else why they fit none.
pub fn fitting_labels<'a>(
    outputs: impl Iterator<Item = (&'a str, LabelTally)>,
) -> Result<Vec<(&'a str, LabelTally)>, String> {
    let labelled = outputs.filter(|(_, labels)| labels.samples > 0);
    let (fitting, misfits): (Vec<_>, Vec<_>) =
        labelled.partition(|(_, labels)| labels.misfit().is_none());
    if !fitting.is_empty() {
        return Ok(fitting);
    }
    let nearest = misfits
        .iter()
        .max_by_key(|(_, labels)| labels.reference_right.max(labels.above).max(labels.below));
    match nearest.and_then(|(name, labels)| Some((name, labels.misfit()?))) {
        Some((name, misfit)) => Err(format!("for `{name}`, {misfit}")),
        None => Err("no output has the labels' classes".to_owned()),
    }
}

impl LabelTally {
    /// `picks` are the reference's and the candidate's choice among `classes`.
    pub fn new([want, got]: [usize; 2], classes: usize, label: usize) -> Self {
        Self {
            samples: 1,
            classes,
            strangers: usize::from(label >= classes),
            reference_right: usize::from(want == label),
            candidate_right: usize::from(got == label),
            lost: usize::from(want == label && got != label),
            above: usize::from(label.checked_sub(1) == Some(want)),
            below: usize::from(want.checked_sub(1) == Some(label)),
        }
    }

    fn percent(&self, count: usize) -> f64 {
        100.0 * count as f64 / self.samples as f64
    }

    /// None unless every label is one of the classes.
    pub fn accuracy(&self) -> Option<Accuracy> {
        (self.samples > 0 && self.strangers == 0).then(|| Accuracy {
            reference: self.percent(self.reference_right),
            candidate: self.percent(self.candidate_right),
        })
    }

    /// The most points that may be lost on other samples. Gains are luck, and are not counted.
    pub fn greatest_drop(&self) -> f64 {
        100.0 * bounds::greatest_rate(self.lost, self.samples)
    }

    /// Why the labels cannot be this output's, if so. No loss would show against such labels.
    fn misfit(&self) -> Option<String> {
        let right = self.percent(self.reference_right);
        let chance = 100.0 / self.classes as f64;
        let least = chance + LEAST_SKILL * (100.0 - chance);
        for (shifted, step) in [(self.above, "less"), (self.below, "plus")] {
            if shifted > self.reference_right && self.percent(shifted) >= least {
                return Some(format!(
                    "the labels are off by one: the original agrees with {right:.0}% of them, and \
                     with {:.0}% of them {step} one",
                    self.percent(shifted)
                ));
            }
        }
        if self.strangers > 0 {
            return Some(format!("some labels are not among its {} classes", self.classes));
        }
        (right < least).then(|| {
            format!(
                "the original agrees with only {right:.0}% of the labels; check their numbering \
                 and the preprocessing"
            )
        })
    }
}

impl AddAssign for LabelTally {
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.classes = self.classes.max(other.classes);
        self.strangers += other.strangers;
        self.reference_right += other.reference_right;
        self.candidate_right += other.candidate_right;
        self.lost += other.lost;
        self.above += other.above;
        self.below += other.below;
    }
}

#[test]
fn labels_must_fit_the_reference() {
    let misfit = |label: fn(usize) -> usize| {
        let mut tally = LabelTally::default();
        (0..100).for_each(|at| tally += LabelTally::new([at % 10; 2], 10, label(at)));
        tally.misfit()
    };
    assert_eq!(misfit(|at| at % 10), None);
    assert!(misfit(|at| at % 10 + 1).unwrap().contains("100% of them less one"));
    assert!(misfit(|at| (at + 9) % 10).unwrap().contains("90% of them plus one"));
    assert!(misfit(|at| at / 10).unwrap().contains("only 10%"));
    assert!(misfit(|at| at).unwrap().contains("not among its 10 classes"));
}
