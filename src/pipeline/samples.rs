//! Divides the user's samples between calibrating and measuring, and makes some up if there are none.

use crate::calibrate::{Calibrator, Oddity, Screen, spread};
use crate::error::Result;
use crate::feed::Feed;
use crate::interpreter::Program;
use crate::ir::{Model, Value};
use crate::ops::Wiring;
use crate::progress::Progress;
use crate::target::Rounding;
use crate::tensor::Tensor;

/// With fewer samples, none can be spared from calibration.
const LEAST_TO_SPLIT: usize = 16;
/// Samples unlike the rest are outliers only while they are rarer than one in this many.
const RARITY: usize = 16;
const PROBES: usize = 8;
/// The side of the blocks of a probe's noise. Single pixels would average out in the first layers.
const PROBE_BLOCK: usize = 16;
/// Larger models are not probed: running them would take several times their size in memory.
const MOST_PROBED_WEIGHTS: usize = 24 << 20;

/// The samples of one entry.
pub struct Split {
    pub feed: Feed,
    pub calibration: Vec<usize>,
    pub held_back: Vec<usize>,
    pub screen: Screen,
}

impl Split {
    /// Holds back one sample in `ratio`, and at most `most`.
    pub fn new(model: &Model, feed: Feed, ratio: usize, most: usize) -> Result<Self> {
        let (len, screen) = (feed.len(), Screen::new(&feed)?);
        let count = (len / ratio).max(4).min(most);
        let held_back = match Program::new(model, Rounding::Reference).has_resources(feed.entry.graph) {
            _ if len < LEAST_TO_SPLIT => Vec::new(),
            // State runs from each sample to the next.
            true => (len - count..len).collect(),
            false => spread(len, count),
        };
        let calibration = (0..len).filter(|index| held_back.binary_search(index).is_err()).collect();
        Ok(Self { feed, calibration, held_back, screen })
    }

    /// The samples to measure on: all of them, if none were held back.
    pub fn measured(&self, notices: &mut Vec<String>) -> Result<Feed> {
        let mut usual = Vec::new();
        for &index in if self.held_back.is_empty() { &self.calibration } else { &self.held_back } {
            let oddity = self.screen.judge(&self.feed.sample(index)?);
            notices.extend(oddity.filter(|_| !self.held_back.is_empty()).map(|oddity| self.notice(index, oddity)));
            usual.extend((!matches!(oddity, Some(Oddity::Large(_)))).then_some(index));
        }
        Ok(self.feed.subset(&usual))
    }

    fn notice(&self, index: usize, oddity: Oddity) -> String {
        let sample = self.feed.describe(index);
        match oddity {
            Oddity::Large(times) => format!("{sample} reaches {times:.0} times as far as the others, and was left out; is it scaled like them?"),
            Oddity::Small(times) => format!("{sample} is {times:.0} times smaller than the others; is it scaled like them?"),
        }
    }
}

/// Runs the calibration samples of every split, of which those in `traced` are traced. Returns
/// what the user should know about samples that are unlike the rest.
pub fn calibrate(
    fresh: impl Fn() -> Calibrator,
    splits: &mut [Split],
    traced: &[&[usize]],
    progress: &dyn Progress,
) -> Result<(Calibrator, Vec<String>)> {
    const MOST_NAMED: usize = 5;
    'afresh: loop {
        let (mut calibrator, mut notices) = (fresh(), Vec::new());
        progress.begin("Calibrating", splits.iter().map(|split| split.calibration.len()).sum());
        for (at, split) in splits.iter_mut().enumerate() {
            let traced = traced.get(at).copied().unwrap_or_default();
            let oddities = calibrator.run(&split.feed, &split.calibration, traced, &split.screen, progress)?;
            let large = Vec::from_iter(oddities.iter().filter(|odd| matches!(odd.1, Oddity::Large(_))).map(|odd| odd.0));
            if large.len() > (split.feed.len() / RARITY).max(1) {
                split.screen = Screen::default();
                continue 'afresh;
            }
            split.calibration.retain(|index| large.binary_search(index).is_err());
            notices.extend(oddities.iter().take(MOST_NAMED).map(|&(index, oddity)| split.notice(index, oddity)));
            notices.extend((oddities.len() > MOST_NAMED).then(|| format!("{} more samples are scaled unlike the rest", oddities.len() - MOST_NAMED)));
        }
        return Ok((calibrator, notices));
    }
}

/// Noise for each entry whose inputs are all float, if the model is small enough to run.
pub fn synthetic(model: &Model) -> Result<Vec<Feed>> {
    let mut feeds = Vec::new();
    if Wiring::all(model).map(|(_, wiring)| wiring.weight_count()).sum::<usize>() > MOST_PROBED_WEIGHTS {
        return Ok(feeds);
    }
    for entry in model.entries() {
        let inputs = Vec::from_iter(entry.inputs.iter().map(|port| &model[entry.graph][port.value]));
        if !inputs.is_empty() && inputs.iter().all(|input| input.is_float() && input.len() <= MOST_PROBED_WEIGHTS) {
            let mut rng = fastrand::Rng::with_seed(0);
            let sample = |_| inputs.iter().map(|input| block_noise(input, &mut rng)).collect();
            feeds.push(Feed::from_samples(entry, (0..PROBES).map(sample).collect::<Result<_>>()?));
        }
    }
    Ok(feeds)
}

/// Uniform noise that is constant over blocks of the long axes of an image.
fn block_noise(input: &Value, rng: &mut fastrand::Rng) -> Result<Tensor> {
    let is_image = input.shape.len() == 4;
    let side = |len: usize| if is_image && len >= 4 * PROBE_BLOCK { PROBE_BLOCK } else { 1 };
    let coarse = Vec::from_iter(input.shape.iter().map(|&len| len.div_ceil(side(len))));
    let noise = ndarray::ArrayD::from_shape_simple_fn(coarse, || rng.f32());
    let fine = ndarray::ArrayD::from_shape_fn(&input.shape[..], |mut index| {
        input.shape.iter().enumerate().for_each(|(axis, &len)| index[axis] /= side(len));
        noise[index]
    });
    Tensor::from_array(fine.view())
}
