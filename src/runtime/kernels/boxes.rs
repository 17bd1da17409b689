//! Non-max suppression: keeping the best of each group of overlapping boxes.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

/// `[top, left, bottom, right]`.
pub type Corners = [f32; 4];

/// The area that two boxes share, over that which they cover. Empty boxes share none.
pub fn overlap(a: Corners, b: Corners) -> f32 {
    let area =
        |[top, left, bottom, right]: Corners| (bottom - top).max(0.0) * (right - left).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

/// A box by its number. A higher score ranks higher, and then a lower number.
#[derive(Clone, Copy, PartialEq)]
pub struct Scored {
    pub index: usize,
    pub score: f32,
}

impl Eq for Scored {}

impl Ord for Scored {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.index.cmp(&self.index))
    }
}

impl PartialOrd for Scored {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Keeps up to `most` boxes, best first, from those whose score `passes`. Each box that is kept
/// multiplies the score of every other by `decay` of their overlap, or removes it if that is none.
pub fn suppress(
    boxes: &[Corners],
    scores: impl Iterator<Item = f32>,
    most: usize,
    passes: impl Fn(f32) -> bool,
    decay: impl Fn(f32) -> Option<f32>,
) -> Vec<Scored> {
    // With each candidate goes the number of kept boxes that its score already allows for.
    let candidates = (0..boxes.len()).zip(scores).filter(|&(_, score)| passes(score));
    let mut queue: BinaryHeap<_> =
        candidates.map(|(index, score)| (Scored { index, score }, 0)).collect();
    let mut kept = Vec::<Scored>::new();
    while kept.len() < most
        && let Some((best @ Scored { index, .. }, met)) = queue.pop()
    {
        let decayed = kept[met..].iter().rev().try_fold(best.score, |score, other| {
            let score = score * decay(overlap(boxes[index], boxes[other.index]))?;
            passes(score).then_some(score)
        });
        match decayed {
            Some(score) if score == best.score => kept.push(best),
            Some(score) => queue.push((Scored { index, score }, kept.len())),
            None => {}
        }
    }
    kept
}
