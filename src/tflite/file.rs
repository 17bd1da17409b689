//! A model file, as every job takes it.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::model::{ir, schema, tensor};
use crate::support::error::{Context, Error, Result, invalid};
use crate::tflite;
use crate::tflite::Bundle;

/// The bytes of a `.tflite` file or a `.litertlm` bundle. Clones share them.
#[derive(Clone)]
pub struct ModelFile {
    bytes: Bytes,
    path: Option<PathBuf>,
    section: Option<String>,
}

/// Which of a bundle's models was imported.
#[derive(Default)]
pub(crate) struct Choice {
    pub name: Option<String>,
    /// Set if there were several, and the user named none.
    pub notice: Option<String>,
}

impl ModelFile {
    /// Maps a file into memory. Its contents are verified when a job reads them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { bytes: tensor::map_file(path)?, path: Some(path.to_owned()), section: None })
    }

    /// A model that is already in memory.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Self {
        Self { bytes: bytes.into(), path: None, section: None }
    }

    /// Says which model of a bundle to run, check or inspect: by its type, such as
    /// `tf_lite_embedder`, or by the position of its section. The default is the largest.
    pub fn section(self, section: Option<String>) -> Self {
        Self { section, ..self }
    }

    pub(crate) fn or_section(&self, section: Option<String>) -> Self {
        self.clone().section(self.section.clone().or(section))
    }

    /// The whole file.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Where the file was opened from.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub(crate) fn import(&self) -> Result<ir::Model> {
        match foreign(&self.bytes) {
            Some(what) => Err(invalid!("not a TFLite model: {what}")),
            None => tflite::import(&self.bytes),
        }
        .map_err(|error| self.blame(error))
    }

    /// The model to run or describe, which may be one of a bundle's, and which that is.
    pub(crate) fn import_chosen(&self) -> Result<(ir::Model, Choice)> {
        if !Bundle::is_one(&self.bytes) {
            return Ok((self.import()?, Choice::default()));
        }
        let choose = || {
            let sections = Bundle::parse(&self.bytes)?.sections.into_iter().enumerate();
            let models: Vec<_> = sections
                .filter(|(_, section)| section.is_model)
                .map(|(at, s)| (at.to_string(), s.model_type.unwrap_or(at.to_string()), s.bytes))
                .collect();
            let all = models.iter().map(|(_, name, _)| &**name).collect::<Vec<_>>().join(", ");
            let chosen = match &self.section {
                Some(wanted) => models.iter().find(|(at, name, _)| [at, name].contains(&wanted)),
                None => models.iter().max_by_key(|(.., bytes)| bytes.len()),
            };
            let (_, name, bytes) =
                chosen.ok_or_else(|| invalid!("the bundle has no such model; it has [{all}]"))?;
            let notice = format!("this is the bundle's model {name}; --section takes any of {all}");
            let model = tflite::import(bytes).at(|| name)?;
            let notice = (self.section.is_none() && models.len() > 1).then_some(notice);
            Ok((model, Choice { name: Some(name.clone()), notice }))
        };
        choose().map_err(|error| self.blame(error))
    }

    /// Names this file in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        match &self.path {
            Some(path) => error.at(path.display()),
            None => error,
        }
    }
}

impl std::fmt::Debug for ModelFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ModelFile({:?}, {} bytes)", self.path, self.bytes.len())
    }
}

/// What a file is instead of a model, if it is of a kind that users mistake for one.
fn foreign(bytes: &[u8]) -> Option<&'static str> {
    let head = &bytes[..bytes.len().min(256)];
    let starts = |magic: &[u8]| head.starts_with(magic);
    let holds = |text: &[u8]| head.windows(text.len()).any(|window| window == text);
    Some(match head {
        _ if head.get(4..8) == Some(schema::IDENTIFIER.as_bytes()) => return None,
        [] => "the file is empty",
        _ if starts(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the model with `git lfs pull`"
        }
        _ if starts(b"\x89HDF") || (starts(b"PK") && holds(b"keras_version")) => {
            "it is a Keras model; convert it with tf.lite.TFLiteConverter first"
        }
        _ if starts(b"\x93NUMPY") || (starts(b"PK") && holds(b".npy")) => {
            "it holds NumPy arrays; are the model and the data swapped?"
        }
        _ if starts(b"\x80\x02") || (starts(b"PK") && holds(b"data.pkl")) => {
            "it is a PyTorch checkpoint; convert it with litert-torch first"
        }
        _ if starts(b"PK") => "it is a zip archive; extract the .tflite file from it",
        _ if starts(b"\x1f\x8b") => "it is compressed with gzip; unpack it first",
        _ if starts(b"GGUF") => "it is a GGUF file",
        _ if starts(b"LITERTLM") => "it is a .litertlm bundle of several models",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it holds safetensors weights, without a graph",
        [0x08, 1, 0x12, ..] => {
            "it is a TensorFlow SavedModel; convert it with tf.lite.TFLiteConverter first"
        }
        [0x08, 2..32, 0x12 | 0x3a, ..] => "it looks like ONNX; convert it to .tflite first",
        _ if head.trim_ascii_start().starts_with(b"<") => {
            "it is a web page, perhaps from a download that failed"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_files_are_named() {
        let cases: [(&[u8], &str); 6] = [
            (b"", "empty"),
            (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
            (b"\x89HDF\r\n", "Keras"),
            (b"PK\x03\x04", "zip"),
            (b"\x08\x07\x12\x07pytorch", "ONNX"),
            (b"something else", "TFL3"),
        ];
        for (bytes, expected) in cases {
            let message = ModelFile::from_bytes(bytes).import().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
