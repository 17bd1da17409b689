//! WAV files as windows of a waveform.

use std::f64::consts::PI;
use std::io::{Cursor, Write};
use std::ops::RangeInclusive;

use bytes::Bytes;
use hound::{SampleFormat, WavReader, WavSpec};

use super::Slot;
use super::array::{Array, Spool};
use crate::model::schema::TensorType;
use crate::model::tensor::{Tensor, element_count};
use crate::support::error::{Error, Result, ensure, invalid};

/// The rates, in hertz, between which sound is resampled.
const RATES: RangeInclusive<u32> = 1_000..=768_000;
/// Zero crossings on each side of the resampling filter.
const LOBES: f64 = 16.0;

/// How one sample of an input holds sound.
#[derive(Clone, Copy)]
struct Window {
    /// None where the model takes any length.
    frames: Option<usize>,
    channels: usize,
    /// The axis that runs over time.
    axis: usize,
}

impl Window {
    fn of(slot: &Slot) -> Option<Self> {
        let axes = || 0..slot.shape.len();
        let long: Vec<_> = axes().filter(|&axis| slot.shape[axis] > 1).collect();
        let fixed = |axis, channels| Self { frames: Some(slot.shape[axis]), channels, axis };
        match long[..] {
            _ if slot.shape.contains(&0) => None,
            [] => Some(Self { frames: None, channels: 1, axis: *slot.open.last()? }),
            [axis] => Some(fixed(axis, 1)),
            [axis, last] if slot.shape[last] == 2 => Some(fixed(axis, 2)),
            _ => None,
        }
    }
}

fn damaged(error: hound::Error) -> Error {
    invalid!("the sound cannot be decoded: {error}; save it as PCM or float WAV")
}

/// Consecutive windows. A short file is padded with silence, and the rest of a long one is dropped.
pub fn read(file: Bytes, slot: &Slot) -> Result<Array> {
    let window = Window::of(slot).ok_or_else(|| {
        invalid!("{slot}, which is not a waveform; save the model's features as .npy files")
    })?;
    let size = file.len();
    let reader = WavReader::new(Cursor::new(file)).map_err(damaged)?;
    let WavSpec { sample_rate: from, channels, bits_per_sample, .. } = reader.spec();
    // A program that wrote to a pipe could not go back to fill in the length.
    let frame_bytes = usize::from(channels) * usize::from(bits_per_sample.div_ceil(8));
    let stored = (reader.duration() as usize).min(size / frame_bytes.max(1));
    ensure!(stored > 0, "it holds no sound");
    let to = slot.sample_rate.unwrap_or(from);
    ensure!(
        from == to || (RATES.contains(&from) && RATES.contains(&to)),
        "it cannot be resampled from {from} Hz to the model's {to} Hz"
    );
    let step = if from == to { 1.0 } else { f64::from(from) / f64::from(to) };
    let available = (stored as f64 / step).ceil() as usize;
    let frames = window.frames.unwrap_or(available);
    let mut shape = slot.shape.clone();
    shape[window.axis] = frames;
    shape.insert(0, (available / frames).max(1));
    // An input of plain integers takes 16-bit PCM.
    let is_pcm = !slot.is_real();
    let len = element_count(&shape);
    let mut array = Array::lazy(TensorType::FLOAT32, &shape, move || {
        let wave = decode(reader, window.channels)?;
        let wave = wave.cast::<f32>();
        let mut spool = Spool::default();
        for at in 0..len {
            let x = match from == to {
                true => wave.get(at).copied().unwrap_or(0.0),
                false => interpolate(wave, window.channels, at, step),
            };
            let x = if is_pcm { (x * 32768.0).round().min(32767.0) } else { x };
            spool.write_all(&x.to_ne_bytes())?;
        }
        spool.into_bytes()
    });
    array.notice = match slot.sample_rate {
        None => Some(format!("read at its own {from} Hz, as the model states no sample rate")),
        Some(_) => (from != to).then(|| format!("resampled from {from} Hz to the model's {to} Hz")),
    };
    Ok(array)
}

/// Interleaved frames within ±1. A file with other channels than those `wanted` is mixed down.
fn decode(reader: WavReader<Cursor<Bytes>>, wanted: usize) -> Result<Tensor> {
    let spec = reader.spec();
    let unit = 0.5_f32.powi(i32::from(spec.bits_per_sample) - 1);
    let samples: Box<dyn Iterator<Item = hound::Result<f32>>> = match spec.sample_format {
        SampleFormat::Float => Box::new(reader.into_samples()),
        SampleFormat::Int => Box::new(reader.into_samples::<i32>().map(|x| Ok(x? as f32 * unit))),
    };
    let mut spool = Spool::default();
    let mut frame = Vec::new();
    for sample in samples {
        match sample {
            Err(hound::Error::IoError(_)) => break,
            sample => frame.push(sample.map_err(damaged)?),
        }
        if frame.len() == usize::from(spec.channels) {
            if frame.len() != wanted {
                let mean = frame.drain(..).sum::<f32>() / f32::from(spec.channels);
                frame.resize(wanted, mean);
            }
            spool.write_all(bytemuck::cast_slice(&frame))?;
            frame.clear();
        }
    }
    let bytes = spool.into_bytes()?;
    Tensor::shared(TensorType::FLOAT32, &[bytes.len() / 4], &bytes)
}

/// Element `at` of the wave when it is read in steps of `step` frames, by a windowed sinc that
/// also removes what the slower rate cannot hold.
fn interpolate(wave: &[f32], channels: usize, at: usize, step: f64) -> f32 {
    let time = (at / channels) as f64 * step;
    let stretch = step.max(1.0);
    let first = time - LOBES * stretch;
    let end = time + LOBES * stretch;
    let taps = first.ceil() as usize..(end.ceil() as usize).min(wave.len() / channels);
    let term = |tap: usize| {
        let angle = PI * (tap as f64 - time) / stretch;
        let sinc = if angle == 0.0 { 1.0 } else { libm::sin(angle) / angle };
        let hann = 0.5 + 0.5 * libm::cos(angle / LOBES);
        f64::from(wave[tap * channels + at % channels]) * sinc * hann
    };
    (taps.map(term).sum::<f64>() / stretch) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wav(sample_rate: u32, channels: u16, samples: impl IntoIterator<Item = i16>) -> Bytes {
        let sample_format = SampleFormat::Int;
        let spec = WavSpec { channels, sample_rate, bits_per_sample: 16, sample_format };
        let mut file = Cursor::new(Vec::new());
        let mut writer = hound::WavWriter::new(&mut file, spec).unwrap();
        samples.into_iter().for_each(|x| writer.write_sample(x).unwrap());
        writer.finalize().unwrap();
        file.into_inner().into()
    }

    fn windows(file: &Bytes, shape: &[usize], sample_rate: Option<u32>) -> Result<Tensor> {
        read(file.clone(), &Slot { shape: shape.into(), sample_rate, ..Slot::default() })?.whole()
    }

    #[test]
    fn sound_is_mixed_cut_and_padded() {
        let file = wav(8000, 2, [16384, 0, -32768, 0, 8192, 8192]);
        let values = |shape| windows(&file, shape, None).unwrap().cast::<f32>().to_vec();
        assert_eq!(values(&[1, 2]), [0.25, -0.5]);
        assert_eq!(values(&[1, 4, 1]), [0.25, -0.5, 0.25, 0.0]);
        assert_eq!(values(&[1, 3, 2]), [0.5, 0.0, -1.0, 0.0, 0.25, 0.25]);
        assert!(windows(&file, &[1, 49, 10, 1], None).is_err());
    }

    #[test]
    fn resampling_keeps_a_low_tone_and_removes_a_high_one() {
        let tone = |hertz: f64, time: f64| 0.25 * (2.0 * PI * hertz * time).sin();
        let both = |time| (32768.0 * (tone(440.0, time) + tone(15_000.0, time))) as i16;
        let file = wav(44_100, 1, (0..4410).map(|i| both(f64::from(i) / 44_100.0)));
        let wave = windows(&file, &[1, 1600], Some(16_000)).unwrap();
        for (i, &x) in wave.cast::<f32>().iter().enumerate().take(1500).skip(100) {
            assert!((f64::from(x) - tone(440.0, i as f64 / 16_000.0)).abs() < 1e-3, "{i}");
        }
    }
}
