//! Made-up inputs that resemble what a model is likely to take, for jobs without samples.
//!
//! White noise misleads: photos have flat regions and edges, which excite other channels, and sound
//! has a few loud tones over a quiet floor, which is what a spectrum's rounding loses.

use std::f32::consts::TAU;

use fastrand::Rng;

use super::Feed;
use super::matching::EntryInputs;
use crate::data::Slot;
use crate::model::ir::{Entry, Model};
use crate::model::schema::TensorType;
use crate::model::tensor::{Tensor, element_count};
use crate::support::error::Result;

/// A single axis of at least this length holds a waveform.
const LEAST_WAVEFORM: usize = 2048;
const MOST_ELEMENTS: usize = 24 << 20;
const LEAVES: usize = 150;
const NOTES: usize = 6;
const HARMONICS: usize = 5;

/// `count` seeded samples. None unless all the entry's inputs are float, and of a sane size.
pub fn synthetic(model: &Model, entry: Entry, count: usize) -> Result<Option<Feed>> {
    let EntryInputs { entry, slots, .. } = EntryInputs::new(model, entry);
    let can_fill = |slot: &Slot| {
        slot.dtype == TensorType::FLOAT32 && element_count(&slot.shape) <= MOST_ELEMENTS
    };
    if slots.is_empty() || !slots.iter().all(can_fill) {
        return Ok(None);
    }
    let mut rng = Rng::with_seed(0);
    let sample = |_| slots.iter().map(|slot| probe(slot, &mut rng)).collect();
    Ok(Some(Feed::from_samples(entry, (0..count).map(sample).collect::<Result<_>>()?)))
}

fn probe(slot: &Slot, rng: &mut Rng) -> Result<Tensor> {
    let len = element_count(&slot.shape);
    let values = match slot.shape[..] {
        [1, height @ (8..), width @ (8..), channels @ (1 | 3)] => {
            let pixels = photo(height, width, rng);
            let level = |at: usize| normalized(slot, &pixels[at / channels], at % channels);
            (0..len).map(level).collect()
        }
        [1, 1 | 3, height @ (8..), width @ (8..)] => {
            let pixels = photo(height, width, rng);
            let level = |at: usize| normalized(slot, &pixels[at % pixels.len()], at / pixels.len());
            (0..len).map(level).collect()
        }
        _ if len >= LEAST_WAVEFORM && slot.shape.contains(&len) => sound(len, rng),
        _ => Vec::from_iter((0..len).map(|_| rng.f32())),
    };
    Tensor::new(&slot.shape, &values)
}

/// A channel of a pixel in 0..1, as the model's metadata wants it.
fn normalized(slot: &Slot, pixel: &[f32; 3], channel: usize) -> f32 {
    match &slot.normalization {
        Some(known) => (255.0 * pixel[channel] - known.mean[channel]) / known.std[channel],
        None => pixel[channel],
    }
}

/// Shaded discs of all sizes that cover each other. This "dead leaves" model has the spectrum and
/// the edges of natural images.
fn photo(height: usize, width: usize, rng: &mut Rng) -> Vec<[f32; 3]> {
    let mut pixels = vec![[rng.f32(); 3]; height * width];
    let side = height.max(width) as f32;
    for leaf in 0..LEAVES {
        // Each octave of sizes covers about the same area.
        let radius = 0.5 * side / (1.0 + leaf as f32).sqrt() * (0.3 + rng.f32());
        let centre_y = rng.f32() * height as f32;
        let centre_x = rng.f32() * width as f32;
        let grey = rng.f32();
        let colour = [(); 3].map(|()| grey + 0.4 * (rng.f32() - 0.5));
        let shading = 0.3 * (rng.f32() - 0.5) / radius;
        let grain = 0.1 * rng.f32();
        let around = |centre: f32, len: usize| {
            (centre - radius) as usize..len.min((centre + radius) as usize + 1)
        };
        for y in around(centre_y, height) {
            for x in around(centre_x, width) {
                let down = y as f32 - centre_y;
                let across = x as f32 - centre_x;
                if down * down + across * across <= radius * radius {
                    let light = shading * (down + across) + grain * (rng.f32() - 0.5);
                    pixels[y * width + x] = colour.map(|level| (level + light).clamp(0.0, 1.0));
                }
            }
        }
    }
    pixels
}

/// Gliding notes with harmonics, between pauses, over a faint rumble. It lies within ±1.
fn sound(len: usize, rng: &mut Rng) -> Vec<f32> {
    let mut wave = Vec::with_capacity(len);
    let mut rumble = 0.0;
    for _ in 0..len {
        rumble = 0.95 * rumble + 2e-3 * (rng.f32() - 0.5);
        wave.push(rumble);
    }
    for _ in 0..NOTES {
        let duration = rng.usize(len / 16..len / 3);
        let start = rng.usize(..len - duration);
        // In cycles for each sample, over four octaves.
        let pitch = 0.005 * libm::exp2f(4.0 * rng.f32());
        let glide = 0.4 * (rng.f32() - 0.5);
        let loudness = 0.3 * libm::exp2f(-4.0 * rng.f32());
        let mut phase = 0.0;
        for (at, sample) in wave[start..start + duration].iter_mut().enumerate() {
            let progress = at as f32 / duration as f32;
            phase = (phase + pitch * (1.0 + glide * progress)).fract();
            let harmonic = |number: usize| libm::sinf(TAU * phase * number as f32) / number as f32;
            let envelope = 4.0 * progress * (1.0 - progress);
            *sample += loudness * envelope * (1..=HARMONICS).map(harmonic).sum::<f32>();
        }
    }
    wave.into_iter().map(|sample| sample.clamp(-1.0, 1.0)).collect()
}
