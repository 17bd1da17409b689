//! The operators that end an object detector.

use smallvec::smallvec;

use super::movement::generate::real;
use super::movement::{integer_tensor, length, scalar};
use super::{Descriptor, Inputs, Kernel, Operands, Outputs, Site, kernel};
use crate::model::numeric::Affine;
use crate::model::schema::{BuiltinOperator as Op, NumberMap, TensorType};
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::kernels::boxes::{Corners, Scored, suppress};
use crate::runtime::ops::class::Class;
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, invalid};

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::NON_MAX_SUPPRESSION_V4, non_max_suppression)
        .class(Class::CHOOSES)
        .data(Operands::At(&[0, 1])),
    Descriptor::new(Op::NON_MAX_SUPPRESSION_V5, non_max_suppression)
        .class(Class::CHOOSES)
        .data(Operands::At(&[0, 1])),
    Descriptor::new(Op::CUSTOM, post_process)
        .class(Class::CHOOSES)
        .custom("TFLite_Detection_PostProcess")
        .data(Operands::All)
        .float(Backends::CPU),
];

/// A float tensor that starts with `values`, and is zero after them.
fn padded(shape: &[usize], values: impl Iterator<Item = f32>, pool: &mut Pool) -> Result<Tensor> {
    let mut tensor = pool.zeros(TensorType::FLOAT32, shape)?;
    tensor.cast_mut().iter_mut().zip(values).for_each(|(x, value)| *x = value);
    Ok(tensor)
}

/// Version 5 has one more input, which lets scores decay, and returns the scores.
fn non_max_suppression(site: &Site) -> Result<Kernel> {
    let is_soft = site.node.code == Op::NON_MAX_SUPPRESSION_V5;
    kernel(move |inputs, pool| {
        let boxes = inputs.get(0)?;
        let scores = inputs.get(1)?;
        ensure!(boxes.shape() == [scores.len(), 4], "{boxes:?} are not the boxes of {scores:?}");
        let most = length(scalar(inputs.get(2)?)?)?;
        let most_overlap = real(inputs.get(3)?)?;
        let least_score = real(inputs.get(4)?)?;
        let sigma = if is_soft { real(inputs.get(5)?)? } else { 0.0 };
        let rate = if sigma > 0.0 { -0.5 / sigma } else { 0.0 };
        let upright = |&[a, b, c, d]: &Corners| [a.min(c), b.min(d), a.max(c), b.max(d)];
        let kept = suppress(
            &boxes.values()?.as_chunks().0.iter().map(upright).collect::<Vec<_>>(),
            scores.values()?.iter().copied(),
            most,
            |score| score > least_score,
            |overlap| (overlap < most_overlap).then(|| libm::expf(rate * overlap * overlap)),
        );
        let indices = kept.iter().map(|kept| kept.index as i64);
        let mut outputs: Outputs =
            smallvec![integer_tensor(TensorType::INT32, &[most], indices, pool)?];
        if is_soft {
            outputs.push(padded(&[most], kept.iter().map(|kept| kept.score), pool)?);
        }
        outputs.push(Tensor::new(&[], &[kept.len() as i32])?);
        Ok(outputs)
    })
}

/// The options of `TFLite_Detection_PostProcess`.
struct Detector {
    detections: usize,
    classes: usize,
    classes_per_detection: usize,
    /// With this, each class is suppressed apart from the others.
    detections_per_class: Option<usize>,
    least_score: f32,
    most_overlap: f32,
    /// What divides the encoded y, x, height and width.
    scales: [f64; 4],
}

#[derive(Clone, Copy)]
struct Detection {
    anchor: usize,
    class: usize,
    score: f32,
}

fn post_process(site: &Site) -> Result<Kernel> {
    let options = NumberMap::read(&site.node.custom_options)?;
    let number = |key| options.get(key).ok_or_else(|| invalid!("its option `{key}` is missing"));
    let count = |key| length(number(key)? as i64);
    let is_regular = number("use_regular_nms").is_ok_and(|flag| flag != 0.0);
    let detector = Detector {
        detections: count("max_detections")?,
        classes: count("num_classes")?,
        classes_per_detection: count("max_classes_per_detection")?,
        detections_per_class: is_regular.then(|| count("detections_per_class").unwrap_or(100)),
        least_score: number("nms_score_threshold")? as f32,
        most_overlap: number("nms_iou_threshold")? as f32,
        scales: [number("y_scale")?, number("x_scale")?, number("h_scale")?, number("w_scale")?],
    };
    ensure!(detector.classes.min(detector.classes_per_detection) > 0, "it detects no classes");
    let affines = [site.input(0)?.affine(), site.input(1)?.affine(), site.input(2)?.affine()];
    kernel(move |inputs, pool| detector.run(inputs, affines, pool))
}

impl Detector {
    fn run(
        &self,
        inputs: &Inputs,
        affines: [Option<Affine>; 3],
        pool: &mut Pool,
    ) -> Result<Outputs> {
        let (code_len, labels) =
            match (inputs.get(0)?.shape(), inputs.get(1)?.shape(), inputs.get(2)?.shape()) {
                (&[1, count, code_len], &[1, rows, labels], &[anchors, 4])
                    if [rows, anchors] == [count; 2] && code_len >= 4 && labels >= self.classes =>
                {
                    (code_len, labels)
                }
                shapes => {
                    return Err(invalid!("its boxes, scores and anchors disagree: {shapes:?}"));
                }
            };
        let reals = |position: usize| -> Result<Vec<f32>> {
            let Affine { scale, zero_point } = affines[position].unwrap_or(Affine::new(1.0, 0));
            let codes = inputs.get(position)?.to_f32()?;
            Ok(codes.iter().map(|code| scale * (code - zero_point as f32)).collect())
        };
        let codes = reals(0)?;
        let scores = reals(1)?;
        let anchors = reals(2)?;
        let boxes = codes.chunks(code_len).zip(anchors.chunks(4));
        let boxes: Vec<_> = boxes.map(|(code, anchor)| self.decode(code, anchor)).collect();
        // A label before the classes is the background.
        let scores: Vec<_> =
            scores.chunks(labels).map(|row| &row[labels - self.classes..]).collect();

        let shape = [1, self.detections * self.classes_per_detection, 4];
        let mut corners = pool.zeros(TensorType::FLOAT32, &shape)?;
        let mut classes = pool.zeros(TensorType::FLOAT32, &shape[..2])?;
        let mut confidences = pool.zeros(TensorType::FLOAT32, &shape[..2])?;
        let mut report = |slot: usize, Detection { anchor, class, score }| {
            corners.cast_mut::<f32>().as_chunks_mut().0[slot] = boxes[anchor];
            classes.cast_mut()[slot] = class as f32;
            confidences.cast_mut()[slot] = score;
        };
        let found = match self.detections_per_class {
            Some(most) => self.by_class(&boxes, &scores, most, &mut report),
            None => self.by_box(&boxes, &scores, &mut report),
        };
        Ok(smallvec![corners, classes, confidences, Tensor::new(&[1], &[found as f32])?])
    }

    fn decode(&self, code: &[f32], anchor: &[f32]) -> Corners {
        let [[top, bottom], [left, right]] = [0, 1].map(|axis| {
            let scaled = |at: usize| f64::from(code[at]) / self.scales[at];
            let size = f64::from(anchor[axis + 2]);
            let centre = (scaled(axis) * size + f64::from(anchor[axis])) as f32;
            let half = (0.5 * libm::exp(scaled(axis + 2)) * size) as f32;
            [centre - half, centre + half]
        });
        [top, left, bottom, right]
    }

    fn best(
        &self,
        boxes: &[Corners],
        scores: impl Iterator<Item = f32>,
        most: usize,
    ) -> Vec<Scored> {
        let decay = |overlap| (overlap <= self.most_overlap).then_some(1.0);
        suppress(boxes, scores, most, |score| score >= self.least_score, decay)
    }

    /// Suppresses boxes by their best score, and reports the best classes of each that is left.
    fn by_box(
        &self,
        boxes: &[Corners],
        scores: &[&[f32]],
        report: &mut dyn FnMut(usize, Detection),
    ) -> usize {
        let highest = scores.iter().map(|row| row.iter().copied().fold(f32::MIN, f32::max));
        let kept = self.best(boxes, highest, self.detections);
        for (rank, &Scored { index: anchor, .. }) in kept.iter().enumerate() {
            let classes = scores[anchor].iter().enumerate();
            let mut found: Vec<_> =
                classes.map(|(class, &score)| Detection { anchor, class, score }).collect();
            keep_best(&mut found, self.classes_per_detection);
            (rank * self.classes_per_detection..).zip(found).for_each(|(slot, x)| report(slot, x));
        }
        kept.len()
    }

    /// Suppresses boxes within each class, and reports the best of all that are left.
    fn by_class(
        &self,
        boxes: &[Corners],
        scores: &[&[f32]],
        most: usize,
        report: &mut dyn FnMut(usize, Detection),
    ) -> usize {
        let mut found = Vec::new();
        for class in 0..scores.first().map_or(0, |row| row.len()) {
            let kept = self.best(boxes, scores.iter().map(|row| row[class]), most).into_iter();
            found.extend(kept.map(|Scored { index, score }| Detection {
                anchor: index,
                class,
                score,
            }));
            keep_best(&mut found, self.detections);
        }
        found.iter().enumerate().for_each(|(slot, &detection)| report(slot, detection));
        found.len()
    }
}

fn keep_best(detections: &mut Vec<Detection>, most: usize) {
    detections.sort_by(|a, b| b.score.total_cmp(&a.score));
    detections.truncate(most);
}
