//! The mutation test. `docs/limits.md` says how to run it at length.
//!
//! A panic is not the only way to die, so mutants run in a child process with a cap on its memory.
//! It names each mutant before trying it, and is started again after one that stops it.

use std::env;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::mutate::Original;
use crate::testing::oracle;

/// Which mutants to try, as `FIRST..END`.
const MUTANTS: &str = "QUANTIZE_MUTANTS";
/// The files to mutate, separated as in `PATH`. By default, the models of the oracle tests.
const ORIGINALS: &str = "QUANTIZE_ORIGINALS";
const IS_CHILD: &str = "QUANTIZE_MUTATION_CHILD";

const QUICK_SLICE: Range<u64> = 0..3000;
const MEMORY_CAP_KIB: usize = 1 << 20;
/// For one mutant. Sound models take milliseconds, so a busy machine does not reach it.
const PATIENCE: Duration = Duration::from_secs(30);

const TRYING: &str = "trying mutant ";
const RAN: &str = "it ran";

#[test]
fn mutants_are_run_or_refused() {
    let mutants = env::var(MUTANTS).map_or(QUICK_SLICE, |text| {
        let (first, end) = text.split_once("..").expect("a range such as 0..100000");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let originals = originals();
    if env::var_os(IS_CHILD).is_some() {
        let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        return one_thread.install(|| try_each(&originals, mutants));
    }
    let mut rest = mutants.clone();
    let mut ran = 0;
    let mut findings = 0;
    while let Some((index, symptom)) = supervise(rest.clone(), &mut ran) {
        let (name, bytes) = mutant(&originals, index);
        let path = env::temp_dir().join(format!("mutant-{index}.tflite"));
        std::fs::write(&path, bytes).unwrap();
        println!("mutant {index} of {name}, saved as {}: {symptom}", path.display());
        rest.start = index + 1;
        findings += 1;
    }
    println!("of the mutants {mutants:?}, {ran} ran and {findings} were neither run nor refused");
    assert_eq!(findings, 0);
}

fn originals() -> Vec<Original> {
    let read = |path: &Path| {
        Original::new(path.display().to_string(), std::fs::read(path).unwrap().into())
    };
    match env::var_os(ORIGINALS) {
        Some(paths) => env::split_paths(&paths).map(|path| read(&path)).collect(),
        None => oracle::models().map(|(name, file)| Original::new(name, file)).collect(),
    }
}

fn mutant(originals: &[Original], index: u64) -> (&str, Vec<u8>) {
    let mut random = fastrand::Rng::with_seed(index);
    let original = &originals[random.usize(..originals.len())];
    (&original.name, original.mutant(&mut random))
}

fn try_each(originals: &[Original], mutants: Range<u64>) {
    for index in mutants {
        eprintln!("{TRYING}{index}");
        if super::model(&mutant(originals, index).1).is_ok() {
            eprintln!("{RAN}");
        }
    }
}

/// Tries `mutants` in a child, up to the first that stops it. Returns that one, and what happened.
fn supervise(mutants: Range<u64>, ran: &mut usize) -> Option<(u64, String)> {
    let mut child = capped(&env::current_exe().unwrap())
        .args([
            "--exact",
            "testing::hardening::campaign::mutants_are_run_or_refused",
            "--nocapture",
        ])
        .env(MUTANTS, format!("{mutants:?}"))
        .env(IS_CHILD, "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let log = BufReader::new(child.stderr.take().unwrap());
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || log.lines().map_while(Result::ok).try_for_each(|l| sender.send(l)));
    let mut current = None;
    let mut symptom = String::new();
    loop {
        match lines.recv_timeout(PATIENCE) {
            Ok(line) if line == RAN => *ran += 1,
            Ok(line) => match line.strip_prefix(TRYING) {
                Some(index) => current = index.parse().ok(),
                None => symptom.extend([&line, "\n"]),
            },
            Err(RecvTimeoutError::Timeout) => {
                symptom.push_str("it hung\n");
                child.kill().unwrap();
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let status = child.wait().unwrap();
    assert!(current.is_some() || mutants.is_empty(), "the child tried nothing: {symptom}");
    if status.success() {
        return None;
    }
    current.map(|index| (index, format!("{symptom}{status}")))
}

fn capped(program: &Path) -> Command {
    if !cfg!(target_os = "linux") {
        return Command::new(program);
    }
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!(r#"ulimit -d {MEMORY_CAP_KIB} && exec "$0" "$@""#)).arg(program);
    shell
}
