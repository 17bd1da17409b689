//! The command line: parses arguments, runs one job, and turns its outcome into an exit status.

mod calibrate;
mod check;
mod console;
mod data;
mod inspect;
mod quantize;
mod run;

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, FromArgMatches, Subcommand};
use tflite_quantize::{ErrorKind, Result};

use console::{Console, ConsoleArgs};
use data::DataArgs;

/// How a job ended, if not with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done,
    /// A threshold was missed.
    Missed,
}

const DONE: u8 = 0;
const MISSED: u8 = 1;
const BAD_INPUT: u8 = 2;
/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

const EXAMPLES: &str = "\
Examples:
  quantize model.tflite -o small.tflite
  quantize model.tflite -o small.tflite --calibration samples.npz
  quantize model.tflite -o small.tflite --calibration photos/ --normalize imagenet
  quantize check model.tflite small.tflite --data test.npz --min-sqnr 20

Exit status: 0 done; 1 a threshold or budget was missed; 2 bad usage or bad input.";

#[derive(Subcommand)]
enum Command {
    /// Measure how a quantized model differs from its original, and gate on it
    Check(check::Args),
    /// Run a model on the reference kernels, and save its outputs
    Run(run::Args),
    /// Save calibration statistics, to quantize with later
    Calibrate(calibrate::Args),
    /// Show what is in a file, and where it can run
    Inspect(inspect::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// The main job has no subcommand, so its arguments sit beside the subcommands.
fn parser() -> clap::Command {
    let parser = quantize::Args::augment_args(clap::Command::new("quantize"));
    Command::augment_subcommands(ConsoleArgs::augment_args(parser))
        .version(env!("CARGO_PKG_VERSION"))
        .about("Quantize a TFLite/LiteRT model, and check that it still works")
        .long_about(None)
        .after_help(EXAMPLES)
        .max_term_width(100)
        .arg_required_else_help(true)
        .subcommand_negates_reqs(true)
        .subcommand_help_heading("Commands")
}

/// The parser would accept the main job's arguments before a subcommand, which ignores them.
fn refuse_mixed_jobs(matches: &ArgMatches) {
    let Some(name) = matches.subcommand_name() else { return };
    let given = |id: &clap::Id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine);
    if parser().get_arguments().any(|arg| !arg.is_global_set() && given(arg.get_id())) {
        let message = format!("`{name}` must come first: quantize {name} ...");
        parser().error(clap::error::ErrorKind::ArgumentConflict, message).exit();
    }
}

fn parsed<T: FromArgMatches>(matches: &ArgMatches) -> T {
    T::from_arg_matches(matches).unwrap_or_else(|error| error.exit())
}

fn dispatch(matches: &ArgMatches, console: &Console) -> Result<Status> {
    console.start()?;
    if matches.subcommand().is_none() {
        return quantize::run(parsed(matches), console);
    }
    match parsed(matches) {
        Command::Check(args) => check::run(args, console),
        Command::Run(args) => run::run(args, console),
        Command::Calibrate(args) => calibrate::run(args, console),
        Command::Inspect(args) => inspect::run(args, console),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut parser(), "quantize", &mut script);
            console.print(String::from_utf8_lossy(&script))?;
            Ok(Status::Done)
        }
    }
}

/// Runs a command line, which starts with the program's name, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let matches = parser().get_matches_from(arguments);
    refuse_mixed_jobs(&matches);
    let console = Console::new(parsed(&matches));
    match dispatch(&matches, &console) {
        Ok(Status::Done) => DONE,
        Ok(Status::Missed) => MISSED,
        Err(error) => {
            console.error(&error);
            match error.kind() {
                ErrorKind::BudgetMissed => MISSED,
                ErrorKind::Cancelled => INTERRUPTED,
                _ => BAD_INPUT,
            }
        }
    }
}

#[test]
fn the_parser_is_consistent() {
    parser().debug_assert();
}
