//! The command line as users call it, on the digits model.

mod bundle;
mod check;
mod data;
mod inspect;
mod manual;
mod output;
mod quantize;
mod report;
mod statistics;
mod stored;

use std::path::{Path, PathBuf};
use std::process::Command;

use assert_cmd::assert::{Assert, OutputAssertExt};
use serde_json::Value;
use tempfile::TempDir;

/// A folder to work in, with the files of `models/digits`.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        let digits = Path::new(env!("CARGO_MANIFEST_DIR")).join("models/digits");
        for name in ["model.tflite", "calibration.npz", "test.npz", "labels.npy"] {
            std::fs::copy(digits.join(name), desk.path(name)).unwrap();
        }
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// Writes the model as `name`, with every `old` replaced by `new`, which is as long.
    fn edit_model(&self, name: &str, old: &[u8], new: &[u8]) {
        let mut model = self.read("model.tflite");
        let places: Vec<_> = (0..model.len()).filter(|&at| model[at..].starts_with(old)).collect();
        assert!(!places.is_empty());
        places.into_iter().for_each(|at| model[at..at + old.len()].copy_from_slice(new));
        self.write(name, model);
    }

    /// Writes the model as `name`, with a stretch of its largest layer's weights set to zero.
    fn damage_model(&self, name: &str) {
        let mut model = self.read("model.tflite");
        let is_weight = |word: &[u8; 4]| (1e-7..10.0).contains(&f32::from_le_bytes(*word).abs());
        let runs = model.as_chunks_mut().0.split_mut(|word| !is_weight(word));
        let longest = runs.max_by_key(|run| run.len()).unwrap();
        let half = longest.len() / 2;
        longest[half..].fill([0; 4]);
        self.write(name, model);
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_quantize"));
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    fn run(&self, arguments: &str) -> Assert {
        self.command(arguments).assert()
    }

    fn json(&self, arguments: &str) -> Value {
        let done = self.run(&format!("{arguments} --json")).success();
        serde_json::from_slice(&done.get_output().stdout).unwrap()
    }

    /// Asserts the exit status, and that the command prints `words` on either stream.
    #[track_caller]
    fn says(&self, arguments: &str, status: i32, words: &str) {
        let done = self.run(arguments).code(status);
        let printed = [&done.get_output().stdout[..], &done.get_output().stderr].concat();
        let printed = String::from_utf8_lossy(&printed);
        assert!(printed.contains(words), "no `{words}` in:\n{printed}");
    }
}
