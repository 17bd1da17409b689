//! Tells near-duplicates, such as frames of one scene, from samples that show something new.
//!
//! Two tensors are near-duplicates if they differ far less from each other than each varies within
//! itself. Unrelated ones differ as much.

use crate::model::tensor::Tensor;

use crate::support::sampling::{spread, stratified};

/// The squared distance of near-duplicates, over that of unrelated tensors. Pictures get more room,
/// as a camera moves.
const NEAR: f32 = 0.02;
const NEAR_PICTURES: f32 = 0.1;
/// Fewer numbers fill their space, so that any sample has close neighbours. Only equal ones count.
const LEAST_ELEMENTS: usize = 16;
const MOST_ELEMENTS: usize = 1024;
const THUMBNAIL_SIDE: usize = 12;
/// The pixels along each side of a thumbnail's cell that are averaged.
const CELL_SIDE: usize = 4;

/// A few numbers that stand for a tensor.
pub struct Fingerprint {
    values: Vec<f32>,
    /// Half the squared distance within which another is a near-duplicate.
    tolerance: f32,
}

impl Fingerprint {
    pub fn of(tensor: &Tensor) -> Self {
        let Ok(values) = tensor.to_f32() else {
            // Strings and the like are alike only if they are equal.
            return Self::new(tensor.bytes().iter().map(|&byte| f32::from(byte)).collect(), 1, 0.0);
        };
        match *tensor.shape() {
            [1, height @ (32..), width @ (32..), channels @ 1..=4] => {
                let pixel = |y, x, channel| values[(y * width + x) * channels + channel];
                Self::new(thumbnail([height, width, channels], pixel), channels, NEAR_PICTURES)
            }
            [1, channels @ 1..=4, height @ (32..), width @ (32..)] => {
                let pixel = |y, x, channel| values[(channel * height + y) * width + x];
                Self::new(thumbnail([height, width, channels], pixel), channels, NEAR_PICTURES)
            }
            _ if values.len() < LEAST_ELEMENTS => Self::new(values.to_vec(), 1, 0.0),
            // Several rows of a few channels, whose offsets may be in any unit.
            [.., channels @ 1..LEAST_ELEMENTS] if values.len() >= 4 * channels => {
                let rows = stratified(values.len() / channels, MOST_ELEMENTS / channels, 0);
                let picked = rows.flat_map(|row| &values[row * channels..][..channels]);
                Self::new(picked.copied().collect(), channels, NEAR)
            }
            _ => Self::new(
                stratified(values.len(), MOST_ELEMENTS, 0).map(|at| values[at]).collect(),
                1,
                NEAR,
            ),
        }
    }

    /// `values` are rows of `channels`.
    fn new(mut values: Vec<f32>, channels: usize, near: f32) -> Self {
        for value in values.iter_mut().filter(|value| !value.is_finite()) {
            *value = 0.0;
        }
        let variation = |channel: usize| {
            let column = || values.iter().skip(channel).step_by(channels);
            let mean = column().sum::<f32>() / column().len() as f32;
            column().map(|x| (x - mean).powi(2)).sum::<f32>()
        };
        let tolerance = near * (0..channels).map(variation).sum::<f32>();
        Self { values, tolerance }
    }

    pub fn is_near(&self, other: &Self) -> bool {
        let mut left = self.tolerance + other.tolerance;
        let is_within = |(a, b): (&f32, &f32)| {
            left -= (a - b).powi(2);
            left >= 0.0
        };
        self.values.len() == other.values.len()
            && self.values.iter().zip(&other.values).all(is_within)
    }
}

fn thumbnail(
    [height, width, channels]: [usize; 3],
    pixel: impl Fn(usize, usize, usize) -> f32,
) -> Vec<f32> {
    let mut cells = vec![0.0; THUMBNAIL_SIDE * THUMBNAIL_SIDE * channels];
    let columns = spread(width, THUMBNAIL_SIDE * CELL_SIDE);
    for y in spread(height, THUMBNAIL_SIDE * CELL_SIDE) {
        for &x in &columns {
            let cell = y * THUMBNAIL_SIDE / height * THUMBNAIL_SIDE + x * THUMBNAIL_SIDE / width;
            for channel in 0..channels {
                cells[cell * channels + channel] += pixel(y, x, channel);
            }
        }
    }
    cells
}

#[test]
fn a_shifted_and_noisy_frame_is_a_near_duplicate() {
    let frame = |scene: f32, shift: usize| {
        let mut rng = fastrand::Rng::with_seed(shift as u64);
        let pixel = |at: usize| {
            let y = (at / 96) as f32;
            let x = (at % 96 + shift) as f32;
            (x / 11.0 + scene).sin() * (y / 17.0 * scene).cos() + 0.2 * rng.f32()
        };
        let pixels = Vec::from_iter((0..96 * 96).map(pixel));
        Fingerprint::of(&Tensor::new(&[1, 96, 96, 1], &pixels).unwrap())
    };
    assert!(frame(1.0, 0).is_near(&frame(1.0, 3)));
    assert!(!frame(1.0, 0).is_near(&frame(2.0, 0)));
}
