//! Divides the user's samples between calibrating and measuring, and makes some up if there are none.

use crate::data::feed::Feed;
use crate::model::ir::{Model, Value};
use crate::model::tensor::Tensor;
use crate::quantizer::calibrate::spread;
use crate::runtime::interpreter::Program;
use crate::runtime::ops::LayerView;
use crate::runtime::target::Rounding;
use crate::support::error::Result;

/// With fewer samples, none can be spared from calibration.
const LEAST_TO_SPLIT: usize = 16;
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
}

impl Split {
    /// Holds back one sample in `ratio`, and at most `most`.
    pub fn new(model: &Model, feed: Feed, ratio: usize, most: usize) -> Self {
        let len = feed.len();
        let count = (len / ratio).max(4).min(most);
        let held_back =
            match Program::new(model, Rounding::Reference).has_resources(feed.entry.graph) {
                _ if len < LEAST_TO_SPLIT => Vec::new(),
                // State runs from each sample to the next.
                true => (len - count..len).collect(),
                false => spread(len, count),
            };
        let calibration =
            (0..len).filter(|index| held_back.binary_search(index).is_err()).collect();
        Self { feed, calibration, held_back }
    }

    /// The samples to measure on: all of them, if none were held back.
    pub fn measured(&self) -> Feed {
        if self.held_back.is_empty() {
            self.feed.clone()
        } else {
            self.feed.subset(&self.held_back)
        }
    }
}

/// Noise for each entry whose inputs are all float, if the model is small enough to run.
pub fn synthetic(model: &Model) -> Result<Vec<Feed>> {
    let mut feeds = Vec::new();
    if LayerView::all(model).map(|(_, view)| view.weight_count()).sum::<usize>()
        > MOST_PROBED_WEIGHTS
    {
        return Ok(feeds);
    }
    for entry in model.entries() {
        let inputs =
            Vec::from_iter(entry.inputs.iter().map(|port| &model[entry.graph][port.value]));
        if !inputs.is_empty()
            && inputs.iter().all(|input| input.is_float() && input.len() <= MOST_PROBED_WEIGHTS)
        {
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
